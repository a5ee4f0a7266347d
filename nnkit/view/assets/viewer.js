// A drawn graph with its bar, details and legend. Saved outputs, reports and the workbench all use it.
// `host` supplies the rest: select(id), open(id), reveal(id), color(name), and optionally back() and dim(...).
// `index` has, for each id, the part's [name, kind, other names, parent, label or stand-in].

import { Camera } from "./camera.js";
import { dimAt } from "./dims.js";
import { button, element, fullScreenButton, linkTo } from "./dom.js";
import { downloadPicture } from "./download.js";
import { followClicks, followPointers, followWheel } from "./gestures.js";
import { followKeys, keysHelp } from "./keys.js";
import { Search } from "./search.js";

export class Viewer extends Camera {
  constructor(host, height) {
    super(element("div", "", { innerHTML: '<svg class="nk-graph"></svg>' }).firstChild);
    this.host = host;
    this.index = [];
    this.selected = null;
    this.search = new Search(this);
    this.details = element("div", "nk-details", { hidden: true });
    this.legend = element("div", "nk-legend");
    this.bar = this.buildBar();
    const stage = element("div", "nk-stage", {}, this.canvas, this.details, this.search.list);
    // Any click inside keeps the focus inside, where a notebook does not take the keys for commands.
    this.root = element("div", "nk-viewer", { tabIndex: -1 }, this.bar, stage, this.legend);
    this.root.style.setProperty("--nk-height", `${height}px`);
    this.root.addEventListener("click", (event) => this.followLink(event.target.closest("[data-go]")));
    this.root.addEventListener("fullscreenchange", () => this.start());
    this.canvas.setAttribute("aria-label", "The graph. Press ? for its keys.");
    followPointers(this);
    followWheel(this);
    followKeys(this);
    followClicks(
      stage,
      this.canvas,
      (event) => this.click(event),
      () => this.open(this.clicked),
    );
  }

  buildBar() {
    this.back = Object.assign(
      button("‹ Back", "Leave this group", () => this.leave()),
      { hidden: true },
    );
    this.where = element("span", "nk-where");
    this.colors = element("select", "", {
      title: "Colour by",
      onchange: () => this.host.color(this.colors.value),
    });
    const choices = [
      button("Model properties", "i", () => this.describe(this.about)),
      button("Save as SVG", "", () => downloadPicture(this, "svg")),
      button("Save as PNG", "", () => downloadPicture(this, "png")),
      button("Keys", "?", () => this.describe(keysHelp())),
    ];
    const list = element(
      "div",
      "",
      { onclick: () => this.canvas.focus({ preventScroll: true }) },
      ...choices,
    );
    const menu = element("details", "nk-menu", {}, element("summary", "", { title: "More" }, "⋯"), list);
    menu.addEventListener("focusout", (event) => {
      menu.open &&= menu.contains(event.relatedTarget);
    });
    list.addEventListener("mousedown", (event) => event.preventDefault());
    const full = fullScreenButton(() => this.root.closest(".nk-player") ?? this.root);
    const { input, count } = this.search;
    const tools = element(
      "div",
      "nk-tools",
      {},
      input,
      count,
      this.colors,
      ...this.zoomButtons(),
      full,
      menu,
    );
    return element("div", "nk-bar", {}, element("div", "nk-place", {}, this.back, this.where), tools);
  }

  // Showing

  show(page, keepView = false) {
    this.page = page;
    this.about = page.about ?? this.about;
    this.world.innerHTML = page.svg;
    this.world.setAttribute("viewBox", `0 0 ${page.width} ${page.height}`);
    const crumbs = this.ancestors(page.root).flatMap((id) => [linkTo(id, this.index[id][4]), "›"]);
    this.refill(this.where, ...crumbs, element("span", "", { title: page.title }, page.title));
    this.light();
    this.look(page, keepView);
  }

  paint(coats, color, choices) {
    for (const [i, coat] of this.world.querySelectorAll(".nk-coat").entries())
      coat.innerHTML = coats.boxes[i] ?? "";
    this.legend.innerHTML = coats.legend;
    this.colors.replaceChildren(...choices.map((name) => new Option(name, name, false, name === color)));
  }

  describe(html, ...buttons) {
    const head = element(
      "div",
      "nk-actions",
      {},
      ...buttons,
      button("×", "Close", () => this.close()),
    );
    const isSame = html === this.described;
    const { scrollTop } = this.details;
    this.described = html;
    this.refill(this.details, head, element("div", "", { innerHTML: html ?? "" }));
    this.details.hidden = !html;
    this.details.scrollTop = isSame ? scrollTop : 0;
    this.resized();
  }

  // If the focus went with the old content, the next key would be the notebook's.
  refill(part, ...content) {
    if (part.matches(":focus-within")) this.canvas.focus({ preventScroll: true });
    part.replaceChildren(...content);
  }

  select(id) {
    this.selected = id;
    this.light();
  }

  light() {
    const id = String(this.selected);
    const sources = this.drawn(id)?.dataset.from?.split(" ") ?? [];
    for (const shape of this.world.children) {
      const { id: own, from = "", ends = "" } = shape.dataset;
      shape.classList.toggle("nk-selected", own === id);
      shape.classList.toggle("nk-near", sources.includes(own) || `${from} ${ends}`.split(" ").includes(id));
    }
  }

  // Finding

  drawn(id) {
    return this.world.querySelector(`[data-id="${id}"]:not(.nk-port)`);
  }

  marked() {
    return this.world.querySelector(`.nk-box[data-id="${this.page?.focus}"]`);
  }

  // The groups around a part, outermost first.
  ancestors(id) {
    const parent = this.index[id]?.[3] ?? null;
    return parent === null ? [] : [...this.ancestors(parent), parent];
  }

  // Moving

  // A picture that is too wide opens on the boxes at its top, and any picture on its first mark.
  start() {
    super.start();
    if (this.fitted) return;
    const { width, height } = this.room;
    if (this.page.width * this.view.scale > width) {
      const areas = [...this.world.querySelectorAll(".nk-box")].map((box) => this.area(box));
      const middles = areas.filter((area) => area.y < height).map((area) => area.x + area.width / 2);
      this.pan(width / 2 - middles.sort((a, b) => a - b)[middles.length >> 1] || 0, 0);
    }
    this.bringIntoView(this.marked());
  }

  giveWay() {
    super.giveWay();
    const shape = this.drawn(this.selected);
    if (shape?.matches(".nk-box")) this.keepInView(shape);
  }

  // Acting

  click(event) {
    const { target } = event;
    const edge = target.closest(".nk-edge");
    const id = edge ? edge.dataset.ends.split(" ")[0] : target.closest("[data-id]")?.dataset.id;
    this.clicked = id === undefined || edge ? null : Number(id);
    if (edge && target.matches("text") && this.host.dim) this.host.dim(...dimAt(event));
    else this.host.select(id === undefined || target.matches(".nk-frame rect") ? null : Number(id));
  }

  followLink(link) {
    if (!link) return;
    const id = Number(link.dataset.go);
    if (link.parentElement === this.where && this.host.back) this.host.open(id);
    else this.host.reveal(id);
  }

  // A port leads out of the picture, to the node at its other end.
  open(id) {
    if (this.index[id]?.[1] === "group") this.host.open(id);
    else if (this.index[id] && !this.drawn(id)) this.host.reveal(id);
  }

  // A host without pages unfolds groups in place, so there the frame around the selection is folded.
  leave() {
    this.canvas.focus({ preventScroll: true });
    if (this.host.back) return this.host.back();
    const around = [...this.ancestors(this.selected), this.selected];
    const frame = around.findLast((id) => this.drawn(id)?.matches(".nk-frame"));
    if (frame === undefined) return;
    this.host.select(frame);
    this.host.open(frame);
  }

  close() {
    this.describe(null);
    this.host.select(null);
  }
}
