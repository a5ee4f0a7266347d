// The list of rules: a switch for each, how often it fired, and arrows to reorder it.

function render({ model, el }) {
  const make = (name, properties, ...children) => {
    const made = Object.assign(document.createElement(name), properties);
    made.append(...children);
    return made;
  };
  const every = make("input", { type: "checkbox", onchange: show });
  const list = make("div", { className: "nk-rule-list" });

  function show() {
    const rules = model.get("rules").filter((rule) => every.checked || rule.notable);
    const arrow = (text, title, rule, other) =>
      make("button", { title, disabled: !other?.on || !rule.on, onclick: () => model.send({ name: rule.name, past: other.name }) }, text);
    const rows = rules.map((rule, i) => {
      const box = make("input", { type: "checkbox", checked: rule.on, onchange: () => model.send({ name: rule.name, on: box.checked }) });
      return make(
        "div", { title: rule.description },
        make("label", {}, box, rule.name),
        make("span", { className: "nk-dim" }, rule.fired || ""),
        arrow("▲", "Run earlier", rule, rules[i - 1]),
        arrow("▼", "Run later", rule, rules[i + 1]),
      );
    });
    const { scrollTop } = list;
    list.replaceChildren(...(rows.length ? rows : ["No rule changes this graph."]));
    list.scrollTop = scrollTop;
  }

  model.on("change:rules", show);
  model.on("msg:custom", show);
  el.append(make("div", { className: "nk" }, list, make("label", { className: "nk-switch nk-dim" }, every, "list the idle rules too")));
  show();
}

export default { render };
