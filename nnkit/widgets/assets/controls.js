// Reports what is done to the controls that form.py writes, and puts them back when the kernel refuses.

function reading(control, panel) {
  if (control.type === "checkbox") return control.checked;
  if (control.type !== "button") return control.value;
  return Object.fromEntries([...panel.querySelectorAll("[name]")].map(({ name, value }) => [name, value]));
}

export function followControls(panel, send) {
  const report = (control) => send("control", [control.dataset.control, reading(control, panel)]);
  const on = (type, selector, react) =>
    panel.addEventListener(type, (event) => event.target.matches(selector) && react(event.target, event));
  on("click", "button[data-control]", report);
  on("input", "[type=range]", (slider) => {
    if (slider.nextSibling) slider.nextSibling.value = slider.value;
    report(slider);
  });
  on("input", "[type=number]", (box) => Object.assign(box, { isBeingTyped: true }));
  on("change", "[data-control]:not([type=range])", (control) => {
    control.isBeingTyped = false;
    report(control);
  });
  on("keydown", "[data-enter]", (box, { key }) => {
    if (key === "Enter") panel.querySelector(`[data-control="${box.dataset.enter}"]`).click();
  });
}

export function resetControls(panel) {
  for (const control of panel.querySelectorAll("input[data-control]")) {
    if (control.isBeingTyped || control.matches("[type=range]:active")) continue;
    if (control.type === "checkbox") control.checked = control.defaultChecked;
    else if (control.value !== control.defaultValue) control.value = control.defaultValue;
  }
  for (const option of panel.querySelectorAll("select[data-control] option[selected]:not(:checked)"))
    option.selected = true;
}

// A notebook takes plain keys for commands of its own. It still gets those that save, and that run cells.
export function keepPlainKeys(root) {
  root.addEventListener("keydown", (event) => {
    const runsCell = event.key === "Enter" && (event.shiftKey || event.altKey);
    if (!event.ctrlKey && !event.metaKey && !runsCell) event.stopPropagation();
  });
}
