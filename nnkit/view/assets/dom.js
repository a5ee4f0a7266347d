// Markup arrives escaped from Python. Here, names are only ever set as text.

export function element(name, className = "", properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), { className }, properties);
  made.append(...children);
  return made;
}

export function button(text, title, onclick) {
  return element("button", "", { type: "button", title, onclick }, text);
}

// The viewer follows a click on this to the part with that id.
export function linkTo(id, text) {
  const link = element("a", "", { tabIndex: 0, title: text }, text);
  link.dataset.go = id;
  return link;
}

// `target` is asked at the click, when the button has its place on the page.
export function fullScreenButton(target) {
  const toggle = () =>
    target().matches(":fullscreen") ? document.exitFullscreen() : target().requestFullscreen();
  return Object.assign(button("Full", "Full screen", toggle), { hidden: !document.fullscreenEnabled });
}
