// Gives a small drawn graph among text, such as a rewrite's "before", pan and zoom of its own.

import { Camera } from "./camera.js";
import { element, fullScreenButton } from "./dom.js";
import { followPointers, followWheel } from "./gestures.js";

const TALLEST_FIGURE = 360; // pixels

async function enliven(frame) {
  const image = frame.querySelector("img");
  frame.className = "";
  await image.decode();
  const size = { width: image.naturalWidth, height: image.naturalHeight };
  const camera = new Camera(Object.assign(image, { draggable: false }));
  const tools = element(
    "div",
    "nk-tools",
    {},
    ...camera.zoomButtons(),
    fullScreenButton(() => frame),
  );
  frame.className = "nk-viewer nk-inset";
  const scale = Math.max(0.75, Math.min(1, (frame.clientWidth - 30) / size.width));
  frame.style.setProperty("--nk-height", `${Math.min(size.height * scale + 30, TALLEST_FIGURE)}px`);
  frame.append(element("div", "nk-bar", {}, tools), element("div", "nk-stage", {}, camera.canvas));
  frame.addEventListener("fullscreenchange", (event) => {
    event.stopPropagation();
    camera.start();
  });
  followPointers(camera);
  followWheel(camera);
  camera.look(size);
}

export function enlivenFigures(within) {
  for (const frame of within.querySelectorAll(".nk-zoom")) enliven(frame);
}
