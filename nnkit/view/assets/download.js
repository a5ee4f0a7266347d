// Saving the picture that is on show, with its legend, in light colours whatever the theme.

import { element } from "./dom.js";
import graphStyles from "./graph.css" with { type: "text" };

const BORDER = 14;
const LEGEND_ROW = 20;
const LONGEST_SIDE = 16000; // pixels; browsers refuse a canvas that is much larger

function svgElement(name, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

function groupAt(x, y, ...children) {
  return svgElement("g", { transform: `translate(${x} ${y})` }, ...children);
}

function legendWrappedTo(legend, width) {
  let [x, y] = [0, 0];
  const entries = [...legend.children].map((entry) => {
    if (x && x + entry.offsetWidth > width) [x, y] = [0, y + LEGEND_ROW];
    const squares = [...entry.querySelectorAll("rect")].map((square) => square.cloneNode());
    const text = svgElement("text", { class: "nk-key", x: 17 * squares.length, y: 11 }, entry.textContent);
    const group = groupAt(x, y, ...squares, text);
    x += entry.offsetWidth + 12;
    return group;
  });
  return { entries, height: entries.length ? y + LEGEND_ROW + 8 : 0 };
}

function standAlone({ world, page, legend }) {
  const inner = Math.max(page.width, 340, ...[...legend.children].map((entry) => entry.offsetWidth));
  const key = legendWrappedTo(legend, inner);
  const [width, height] = [inner + 2 * BORDER, page.height + key.height + 2 * BORDER];
  const picture = groupAt((inner - page.width) / 2, key.height, ...world.cloneNode(true).children);
  const svg = svgElement(
    "svg",
    { class: "nk-graph", viewBox: `0 0 ${width} ${height}`, width, height },
    svgElement("style", {}, graphStyles),
    svgElement("rect", { class: "nk-paper", width, height }),
    groupAt(BORDER, BORDER, ...key.entries, picture),
  );
  return new XMLSerializer().serializeToString(svg);
}

async function asPng(svg) {
  const image = element("img", "", { src: `data:image/svg+xml,${encodeURIComponent(svg)}` });
  await image.decode();
  const { naturalWidth: width, naturalHeight: height } = image;
  const scale = Math.min(2, LONGEST_SIDE / Math.max(width, height));
  const sheet = element("canvas", "", { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
  sheet.getContext("2d").drawImage(image, 0, 0, sheet.width, sheet.height);
  return new Promise((resolve) => sheet.toBlob(resolve));
}

export async function downloadPicture(viewer, format) {
  const svg = standAlone(viewer);
  const file = format === "png" ? await asPng(svg) : new Blob([svg], { type: "image/svg+xml" });
  const name = viewer.index[viewer.page.root][4].replace(/[^\p{L}\p{N}._-]+/gu, "_") || "graph";
  const href = URL.createObjectURL(file);
  element("a", "", { href, download: `${name}.${format}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
