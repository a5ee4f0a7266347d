// What the keyboard does to a viewer, and which keys stay the notebook's.

import { ZOOM_STEP } from "./camera.js";
import { element } from "./dom.js";

const PAN = 80; // pixels

// Each row is also a line of the help.
const KEYS = [
  ["↓ ↑", "follow an arrow", { ArrowDown: (v) => follow(v, 1), ArrowUp: (v) => follow(v, -1) }],
  [
    "→ ←",
    "the next box, or the one before",
    { ArrowRight: (v) => walk(v, 1), ArrowLeft: (v) => walk(v, -1) },
  ],
  ["Enter", "open the group", { Enter: (v) => v.open(v.selected) }],
  ["Backspace", "leave the group", { Backspace: (v) => v.leave() }],
  ["Esc", "close the details, then leave", { Escape: (v) => (v.details.hidden ? v.leave() : v.close()) }],
  ["/", "find; Enter, ↓ and ↑ step through the hits", { "/": (v) => v.search.focus() }],
  ["n N", "the next hit, or the one before", { n: (v) => v.search.step(1), N: (v) => v.search.step(-1) }],
  [
    "Shift+arrows",
    "pan",
    { ...pan("Up", 0, 1), ...pan("Down", 0, -1), ...pan("Left", 1, 0), ...pan("Right", -1, 0) },
  ],
  [
    "+ -",
    "zoom",
    { "+": (v) => v.zoom(ZOOM_STEP), "=": (v) => v.zoom(ZOOM_STEP), "-": (v) => v.zoom(1 / ZOOM_STEP) },
  ],
  ["f", "fit", { f: (v) => v.fit() }],
  ["i", "the model's properties", { i: (v) => v.describe(v.about) }],
  ["?", "this list", { "?": (v) => v.describe(keysHelp()) }],
];
const ACTIONS = Object.assign({}, ...KEYS.map(([, , actions]) => actions));

function pan(direction, across, down) {
  return { [`Shift+Arrow${direction}`]: (viewer) => viewer.pan(across * PAN, down * PAN) };
}

export function keysHelp() {
  const cell = (...content) => element("td", "", {}, ...content);
  const rows = KEYS.map(([keys, does]) =>
    element("tr", "", {}, cell(element("code", "", {}, keys)), cell(does)),
  );
  return `<h4>Keys</h4>${element("table", "nk-table", {}, ...rows).outerHTML}`;
}

export function followKeys(viewer) {
  const { root, canvas } = viewer;
  root.addEventListener("keydown", (event) => {
    const { key, target } = event;
    const isTyping = target.matches("input, select");
    const isCommand = event.ctrlKey || event.metaKey || (key === "Enter" && (event.shiftKey || event.altKey));
    if (isCommand && (!isTyping || key === "s")) return; // the notebook saves, and runs cells
    event.stopPropagation(); // or a notebook would take plain letters for commands of its own
    if (isCommand && key === "Enter") {
      // A notebook runs no cell from inside a text box, so it hears this from the picture.
      event.preventDefault();
      canvas.focus({ preventScroll: true });
      canvas.dispatchEvent(new KeyboardEvent("keydown", event));
    }
    if (isCommand || isTyping || event.altKey) return;
    if (target.matches("a") && key === "Enter") target.click();
    const belongsToControl = target !== canvas && target !== root && /^(Arrow|Enter)/.test(key);
    const action = ACTIONS[event.shiftKey && key.startsWith("Arrow") ? `Shift+${key}` : key];
    if (!action || belongsToControl) return;
    event.preventDefault();
    action(viewer);
  });
}

// The boxes from top to bottom, and left to right, each with its middle.
function boxesInOrder(viewer) {
  const placed = [...viewer.world.querySelectorAll(".nk-box:not(.nk-port)")].map((box) => {
    const [{ e: x, f: y }, body] = [box.transform.baseVal[0].matrix, box.querySelector(".nk-body")];
    const { id, from } = box.dataset;
    return {
      box,
      id,
      from: from.split(" "),
      x: x + body.width.baseVal.value / 2,
      y: y + body.height.baseVal.value / 2,
    };
  });
  return placed.sort((a, b) => (Math.abs(a.y - b.y) > 2 ? a.y - b.y : a.x - b.x));
}

// `choose(boxes, at)` names the box to go to. With no box selected, it is the first one in view.
function travel(viewer, choose) {
  const boxes = boxesInOrder(viewer);
  const at = boxes.findIndex(({ id }) => id === String(viewer.selected));
  const next = at < 0 ? (boxes.find(({ box }) => viewer.area(box).top >= 0) ?? boxes[0]) : choose(boxes, at);
  if (!next) return;
  viewer.host.select(Number(next.id));
  viewer.bringIntoView(next.box);
}

function walk(viewer, by) {
  travel(viewer, (boxes, at) => boxes[at + by]);
}

// To the nearest box that reads the selected one, or with `by` negative, that it reads.
function follow(viewer, by) {
  travel(viewer, (boxes, at) => {
    const here = boxes[at];
    const joined = boxes.filter((other) =>
      by > 0 ? other.from.includes(here.id) : here.from.includes(other.id),
    );
    const away = (other) => Math.hypot(other.x - here.x, 4 * (other.y - here.y));
    return joined.sort((a, b) => away(a) - away(b))[0];
  });
}
