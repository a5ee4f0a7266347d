// The bar that takes a player from one scene to another.

import { button, element } from "./dom.js";

const PRESENTER_KEYS = { ArrowLeft: -1, PageUp: -1, ArrowRight: 1, PageDown: 1 };

// For scenes that follow each other. A step has the number that it has in its history.
export function stepBar(player, scenes, start) {
  const titles = scenes.map(({ number, step }) => (number === null ? step : `${number}. ${step}`));
  const menu = element("select", "", { title: "Step" }, ...titles.map((title, i) => new Option(title, i)));
  const slider = element("input", "", { type: "range", max: scenes.length - 1, title: "Steps in order" });
  const go = (at) => {
    if (!scenes[at]) return;
    menu.value = at;
    slider.value = at;
    player.play(scenes[at]);
  };
  const by = (steps) => go(menu.selectedIndex + steps);
  menu.value = start;
  slider.value = start;
  menu.addEventListener("change", () => go(menu.selectedIndex));
  slider.addEventListener("input", () => go(slider.valueAsNumber));
  player.caption.addEventListener("click", ({ target }) => {
    const row = target.closest("[data-step]");
    if (row) go(scenes.findIndex(({ number }) => number === Number(row.dataset.step)));
  });
  followRemote(player.root, by);
  const arrows = [button("‹", "Previous step", () => by(-1)), button("›", "Next step", () => by(1))];
  return element("div", "nk-bar nk-steps", {}, ...arrows, menu, slider);
}

// Only a report has steps, and it has the page to itself. Inside the viewer, the arrow keys are the viewer's.
function followRemote(root, by) {
  const press = (event) => {
    const { top, bottom } = root.getBoundingClientRect();
    const inView = top < innerHeight / 2 && bottom > innerHeight / 3;
    const taken = event.key.startsWith("Arrow") ? ".nk-viewer, input, select" : "input, select";
    if (!PRESENTER_KEYS[event.key] || !inView || event.altKey || event.target.closest(taken)) return;
    event.preventDefault();
    by(PRESENTER_KEYS[event.key]);
  };
  addEventListener("keydown", press, true);
}

// For scenes that show one model in several ways. The selection carries over, by name.
export function tabBar(player, scenes, start) {
  const mark = (at) => {
    for (const [i, tab] of tabs.entries()) tab.setAttribute("aria-pressed", i === at);
  };
  const go = (at) => {
    const [name, kind] = player.scene.index[player.described] ?? [];
    const isSame = ([otherName, otherKind]) =>
      otherName === name && (otherKind === "group") === (kind === "group");
    mark(at);
    player.play(scenes[at]);
    const id = scenes[at].index.findIndex(isSame);
    if (id > 0) player.reveal(id);
  };
  const tabs = scenes.map((scene, at) => button(scene.step, "", () => go(at)));
  mark(start);
  return element("div", "nk-bar nk-steps", {}, ...tabs);
}
