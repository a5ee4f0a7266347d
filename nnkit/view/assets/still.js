// Brings the saved outputs on a page to life: each starts as a plain image, with its scenes packed beside it.

import { enlivenFigures } from "./figures.js";
import { Player } from "./player.js";
import { stepBar, tabBar } from "./steps.js";

const ROOM_FOR_PROPERTIES = 900; // pixels

function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// The page of a model file opens ready for keys, and on the model's properties.
function introduce(viewer) {
  viewer.canvas.focus({ preventScroll: true });
  if (innerWidth < ROOM_FOR_PROPERTIES) return;
  viewer.describe(viewer.about);
  viewer.start();
}

async function awaken(still) {
  const { scenes: packed, height, start, tabs } = still.dataset;
  delete still.dataset.scenes; // so that the script of the next output leaves this one alone
  const scenes = await unpack(packed);
  const player = new Player(scenes, Number(height));
  const hasTabs = tabs !== undefined;
  if (scenes.length > 1) player.root.prepend((hasTabs ? tabBar : stepBar)(player, scenes, Number(start)));
  still.replaceWith(player.root);
  player.play(scenes[start]);
  if (hasTabs) introduce(player.viewer);
}

for (const still of document.querySelectorAll(".nk-still[data-scenes]")) awaken(still);
enlivenFigures(document);
