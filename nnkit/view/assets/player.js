// Hosts a viewer without a kernel. A folded group opens as a page of its own, laid out in advance.

import { LEGIBLE } from "./camera.js";
import { button, element } from "./dom.js";
import { enlivenFigures } from "./figures.js";
import { Viewer } from "./viewer.js";

export class Player {
  constructor(scenes, height) {
    const tallest = Math.max(...scenes.flatMap((scene) => scene.pages.map((page) => page.height)));
    this.viewer = new Viewer(this, Math.min(height, Math.max(360, tallest + 100)));
    this.caption = element("div", "nk-caption");
    this.root = element("div", "nk-player", {}, this.viewer.root, this.caption);
    this.root.addEventListener("fullscreenchange", () => this.viewer.start());
  }

  play(scene) {
    this.scene = scene;
    this.viewer.index = scene.index;
    this.caption.innerHTML = scene.caption ?? "";
    enlivenFigures(this.caption);
    this.coloring = scene.color;
    this.views = new Map();
    this.viewer.page = null;
    [this.first] = scene.pages;
    this.turnTo(this.first);
    // The same picture in columns takes its place if that shows all of it, and larger.
    const [tall, wide] = [this.first, scene.wide].map((page) => page && this.viewer.scaleToFit(page));
    if (tall < 0.85 && wide > Math.max(tall * 1.1, LEGIBLE)) {
      this.first = scene.wide;
      this.turnTo(this.first);
    }
  }

  // A page comes back as it was left.
  turnTo(page) {
    const { viewer } = this;
    if (page === viewer.page) return;
    this.select(null);
    this.views.set(viewer.page, viewer.fitted ? null : viewer.view);
    viewer.back.hidden = page === this.first;
    viewer.show(page);
    this.color(this.coloring);
    const view = this.views.get(page);
    if (view) viewer.move(view.x, view.y, view.scale);
  }

  pageOf(id) {
    return [this.first, ...this.scene.pages].find((page) => page.root === id);
  }

  pageAround(id) {
    return (
      this.viewer
        .ancestors(id)
        .map((group) => this.pageOf(group))
        .findLast(Boolean) ?? this.first
    );
  }

  color(name) {
    const { coats } = this.viewer.page;
    this.coloring = name;
    this.viewer.paint(coats[name], name, Object.keys(coats));
  }

  // `shown` is the box that stands for the part, where the part has none of its own.
  select(id, shown = id) {
    this.described = id;
    this.viewer.select(shown);
    if (id === null) return this.viewer.describe(null);
    const canOpen = this.pageOf(id) && this.pageOf(id) !== this.viewer.page;
    const buttons = canOpen ? [button("Open", "Or double-click it", () => this.open(id))] : [];
    this.viewer.describe(this.scene.details[id] ?? this.briefly(id), ...buttons);
    const remark = this.remarkOn(id, shown);
    if (remark) this.viewer.details.querySelector("h4 + div").after(element("p", "nk-remark", {}, remark));
  }

  briefly(id) {
    const [name, kind, others] = this.scene.index[id];
    const lines = [name, ...others].map((text) => element("div", "nk-dim", {}, text));
    return element("div", "", {}, element("h4", "", {}, kind), ...lines).innerHTML;
  }

  remarkOn(id, shown) {
    const [name, kind, , , standIn] = this.scene.index[id];
    if (kind !== "group" && standIn !== null)
      return "This only computes sizes. draw(shape_ops=True) shows it.";
    const isLeftOut = this.viewer.drawn(shown)?.matches(".nk-group") && !this.pageOf(shown);
    if (!isLeftOut && shown !== null) return "";
    const what = id === shown ? "The inside" : "This part";
    return `${what} is not in this picture. See it with draw(inside=${JSON.stringify(name)}).`;
  }

  open(id) {
    if (this.pageOf(id)) this.turnTo(this.pageOf(id));
    else this.reveal(id);
  }

  back() {
    const { root } = this.viewer.page;
    if (this.viewer.page === this.first) return;
    this.turnTo(this.pageAround(root));
    this.viewer.select(root);
    this.viewer.keepInView(this.viewer.drawn(root));
  }

  reveal(id) {
    const { viewer } = this;
    const [, kind, , , standIn] = this.scene.index[id];
    const target = kind === "group" ? id : (standIn ?? id);
    if (!viewer.drawn(target)) this.turnTo(this.pageAround(target));
    // A group that holds nearly everything has no frame, and its first box stands for it.
    const inside = [...this.scene.index.keys()].filter((other) => viewer.ancestors(other).includes(target));
    const isDrawn = (other) => viewer.drawn(other);
    const shown = isDrawn(target)
      ? target
      : (inside.find(isDrawn) ?? viewer.ancestors(target).findLast(isDrawn));
    this.select(id, shown ?? null);
    viewer.bringIntoView(viewer.drawn(shown));
  }
}
