// A window onto a picture: where the picture lies in it, and how large.

import { button, element } from "./dom.js";

export const LEGIBLE = 0.7; // the least scale at which a picture opens whole
export const ZOOM_STEP = 1.3;
const MARGIN = 14;

function between(low, number, high) {
  return Math.max(low, Math.min(high, number));
}

// How far a span must move to lie inside the room. If it must, it goes to the middle.
function shiftInto(low, high, room) {
  return low >= 0 && high <= room ? 0 : Math.max((room - low - high) / 2, MARGIN - low);
}

// A picture that is larger than the room covers it, and a smaller one stays inside, give or take `slack`.
// One that is out of bounds already may come back, but go no further.
function confine(wanted, now, length, room, slack) {
  const ends = [MARGIN, room - length - MARGIN];
  return between(Math.min(Math.min(...ends) - slack, now), wanted, Math.max(Math.max(...ends) + slack, now));
}

export class Camera {
  constructor(world) {
    this.world = world;
    this.canvas = element("div", "nk-canvas", { tabIndex: 0 }, world);
    this.size = null;
    this.view = { x: 0, y: 0, scale: 1 };
    new ResizeObserver(() => this.resized()).observe(this.canvas);
  }

  get room() {
    return { width: this.canvas.clientWidth, height: this.canvas.clientHeight };
  }

  zoomButtons() {
    return [
      button("−", "Zoom out", () => this.zoom(1 / ZOOM_STEP)),
      button("+", "Zoom in", () => this.zoom(ZOOM_STEP)),
      button("Fit", "Show the whole graph", () => this.fit()),
    ];
  }

  look({ width, height }, keepView = false) {
    this.size = { width, height };
    this.world.style.width = `${width}px`;
    this.placed &&= keepView;
    this.fitted = false;
    this.resized();
  }

  // The picture moves as little as it can, so that what is under the pointer stays there.
  resized() {
    const [last, room] = [this.lastRoom, this.room];
    if (!room.width || !this.size) return;
    this.lastRoom = room;
    if (!this.placed) {
      this.placed = true;
      this.start();
    } else if (room.width > last.width || room.height > last.height) {
      if (this.fitted) this.fit();
    } else if (room.width < last.width || room.height < last.height) {
      this.giveWay();
    }
  }

  giveWay() {
    const { x, y, scale } = this.view;
    const beyond = x + this.size.width * scale + MARGIN - this.room.width;
    const isCut = beyond > MARGIN || y + this.size.height * scale > this.room.height;
    if (this.fitted && isCut && this.scaleToFit(this.size) >= Math.min(LEGIBLE, 0.7 * scale)) this.fit();
    else if (isCut) this.move(x - between(0, beyond, x - MARGIN), y);
  }

  // Large enough to read: the whole picture if it fits, and else its top.
  start() {
    if (this.fit() >= LEGIBLE) return;
    const { width } = this.room;
    const scale = between(0.75, (width - 2 * MARGIN) / this.size.width, 0.84 * this.largest());
    this.move((width - this.size.width * scale) / 2, MARGIN, scale);
  }

  area(shape) {
    const [inner, outer] = [shape.getBoundingClientRect(), this.canvas.getBoundingClientRect()];
    return new DOMRect(inner.x - outer.x, inner.y - outer.y, inner.width, inner.height);
  }

  bringIntoView(shape) {
    if (!shape) return;
    if (this.view.scale < 0.6) this.zoom(1 / this.view.scale);
    this.keepInView(shape);
  }

  keepInView(shape) {
    const { left, right, top, bottom } = this.area(shape);
    const [across, down] = [
      shiftInto(left, right, this.room.width),
      shiftInto(top, bottom, this.room.height),
    ];
    if (across || down) this.pan(across, down);
  }

  // On a whole screen, text may grow, to be read from the back of a room.
  largest() {
    return Math.max(1.1, this.room.height / 600);
  }

  scaleToFit({ width, height }) {
    const { room } = this;
    return Math.min(this.largest(), (room.width - 2 * MARGIN) / width, (room.height - 2 * MARGIN) / height);
  }

  fit() {
    const { room, size } = this;
    const scale = this.scaleToFit(size);
    this.move((room.width - size.width * scale) / 2, (room.height - size.height * scale) / 2, scale);
    this.fitted = true;
    return scale;
  }

  // `slack` is the share of the room by which the picture may pass its bounds. Says whether it moved.
  pan(across, down, slack = 0) {
    const { room, size, view } = this;
    const [width, height] = [size.width * view.scale, size.height * view.scale];
    const x = confine(view.x + across, view.x, width, room.width, slack * Math.min(width, room.width));
    const y = confine(view.y + down, view.y, height, room.height, slack * Math.min(height, room.height));
    this.move(x, y);
    return x !== view.x || y !== view.y;
  }

  // Around a point, or around the nearest that is on the picture.
  zoom(factor, x = this.room.width / 2, y = this.room.height / 2) {
    const { size, view } = this;
    const scale = between(Math.min(this.scaleToFit(size) / 2, view.scale), view.scale * factor, 4);
    const around = (point, start, length) => {
      const fixed = between(start, point, start + length * view.scale);
      return fixed - ((fixed - start) * scale) / view.scale;
    };
    this.move(around(x, view.x, size.width), around(y, view.y, size.height), scale);
  }

  move(x, y, scale = this.view.scale) {
    this.view = { x, y, scale };
    this.fitted = false;
    this.world.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }
}
