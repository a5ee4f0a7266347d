// Brings the saved outputs on a page to life: each starts as a plain image, with its scenes packed beside it.

import { enlivenFigures } from "./figures.js";
import { Player } from "./player.js";
import { stepBar, tabBar } from "./steps.js";

const ROOM_FOR_PROPERTIES = 900; // pixels

function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function awaken(still) {
  const { scenes: packed, height, start, tabs } = still.dataset;
  delete still.dataset.scenes; // so that the script of the next output leaves this one alone
  const scenes = await unpack(packed);
  const player = new Player(scenes, Number(height));
  const hasTabs = tabs !== undefined;
  if (scenes.length > 1) player.root.prepend((hasTabs ? tabBar : stepBar)(player, scenes, Number(start)));
  still.replaceWith(player.root);
  // The page of a model file opens on the model's properties, and ready for keys.
  player.play(scenes[start], hasTabs && innerWidth >= ROOM_FOR_PROPERTIES);
  if (hasTabs) player.viewer.canvas.focus({ preventScroll: true });
}

for (const still of document.querySelectorAll(".nk-still[data-scenes]")) awaken(still);
enlivenFigures(document);
