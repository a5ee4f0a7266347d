// Pan, zoom, search and selection for a drawn graph. Saved outputs, reports and the widget all use it.
// `host` supplies the rest: select(id), open(id), reveal(id), color(name), and optionally back() and dim(...).
// Markup arrives escaped from Python; names are only ever set as text.

function element(name, className = "", properties = {}, ...children) {
  const made = Object.assign(document.createElement(name), { className }, properties);
  made.append(...children);
  return made;
}

function button(text, title, onclick) {
  return element("button", "", { type: "button", title, onclick }, text);
}

const LEGIBLE = 0.7; // the least scale at which a picture opens whole

class Viewer {
  constructor(host, height) {
    this.host = host;
    this.index = [];
    this.selected = null;
    this.view = { x: 0, y: 0, scale: 1 };
    this.canvas = element("div", "nk-canvas", { tabIndex: 0, innerHTML: '<svg class="nk-graph"></svg>' });
    this.world = this.canvas.firstChild;
    this.back = Object.assign(
      button("‹ Back", "Leave this group", () => host.back()),
      { hidden: true },
    );
    this.where = element("span", "nk-where");
    this.search = element("input", "", {
      type: "search",
      placeholder: "Find a node",
      ariaLabel: "Find a node",
    });
    this.colors = element("select", "", {
      title: "Colour by",
      onchange: () => host.color(this.colors.value),
    });
    this.hits = element("div", "nk-hits", { hidden: true });
    this.details = element("div", "nk-details", { hidden: true });
    this.legend = element("div", "nk-legend");
    this.bar = element(
      "div",
      "nk-bar",
      {},
      this.back,
      this.where,
      this.search,
      this.colors,
      button("−", "Zoom out", () => this.zoom(1 / 1.3)),
      button("+", "Zoom in", () => this.zoom(1.3)),
      button("Fit", "Show the whole graph", () => this.fit()),
      button("Full", "Full screen", () =>
        document.fullscreenElement ? document.exitFullscreen() : this.root.requestFullscreen(),
      ),
    );
    const stage = element("div", "nk-stage", {}, this.canvas, this.details, this.hits);
    this.root = element("div", "nk-viewer", {}, this.bar, stage, this.legend);
    this.root.style.setProperty("--nk-height", `${height}px`);
    this.root.onfullscreenchange = () => this.start();
    this.listen();
  }

  // Showing

  show(page, keepView = false) {
    this.page = page;
    this.world.innerHTML = page.svg;
    this.world.setAttribute("viewBox", `0 0 ${page.width} ${page.height}`);
    this.world.style.width = `${page.width}px`;
    this.where.textContent = this.where.title = page.title;
    this.placed &&= keepView;
    this.fitted = false;
    this.light();
    this.resized();
  }

  paint(coats, color, choices) {
    for (const [i, coat] of this.world.querySelectorAll(".nk-coat").entries())
      coat.innerHTML = coats.boxes[i] ?? "";
    this.legend.innerHTML = coats.legend;
    this.colors.replaceChildren(...choices.map((name) => new Option(name, name, false, name === color)));
  }

  describe(html, ...buttons) {
    this.details.hidden = !html;
    this.details.innerHTML = html ?? "";
    this.details.prepend(
      button("×", "Close", () => this.host.select(null)),
      ...buttons,
    );
    this.resized();
  }

  drawn(id) {
    return this.world.querySelector(`[data-id="${id}"]:not(.nk-port)`);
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

  // Moving

  resized() {
    const width = this.canvas.clientWidth;
    if (!width || !this.page) return;
    if (!this.placed) this.start();
    else if (this.fitted) this.fit();
    else this.move(this.view.x + (width - this.width) / 2, this.view.y);
    this.width = width;
    this.placed = true;
  }

  // Large enough to read: the whole graph if it fits, and else its first mark or its top.
  start() {
    if (this.fit() >= LEGIBLE) return;
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const scale = Math.max(0.75, Math.min(0.84 * this.largest(), (width - 24) / this.page.width));
    this.move((width - this.page.width * scale) / 2, 14, scale);
    if (this.page.width * scale > width) {
      const areas = [...this.world.querySelectorAll(".nk-box")]
        .map((box) => this.area(box))
        .filter((area) => area.y < height);
      const middle = areas.reduce((sum, area) => sum + area.x + area.width / 2, 0) / areas.length;
      this.move(this.view.x + width / 2 - middle, 14);
    }
    this.bringIntoView(this.marked());
  }

  marked() {
    return this.world.querySelector(`.nk-box[data-id="${this.page?.focus}"]`);
  }

  area(shape) {
    const inner = shape.getBoundingClientRect();
    const outer = this.canvas.getBoundingClientRect();
    return new DOMRect(inner.x - outer.x, inner.y - outer.y, inner.width, inner.height);
  }

  bringIntoView(shape) {
    if (!shape) return;
    if (this.view.scale < 0.6) this.zoom(1 / this.view.scale);
    const { left, right, top, bottom } = this.area(shape);
    const shift = (low, high, room) =>
      low >= 0 && high <= room ? 0 : Math.max((room - low - high) / 2, 14 - low);
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const lowest = Math.min(14, height - 14 - this.page.height * this.view.scale); // no blank below the graph
    const down = shift(top, bottom, height);
    this.move(
      this.view.x + shift(left, right, width),
      down ? Math.min(14, Math.max(lowest, this.view.y + down)) : this.view.y,
    );
  }

  // On a whole screen, text may grow, to be read from the back of a room.
  largest() {
    return Math.max(1.1, this.canvas.clientHeight / 600);
  }

  scaleToFit({ width, height }) {
    return Math.min(
      this.largest(),
      (this.canvas.clientWidth - 24) / width,
      (this.canvas.clientHeight - 24) / height,
    );
  }

  fit() {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const scale = this.scaleToFit(this.page);
    this.move((width - this.page.width * scale) / 2, (height - this.page.height * scale) / 2, scale);
    this.fitted = true;
    return scale;
  }

  zoom(factor, x = this.canvas.clientWidth / 2, y = this.canvas.clientHeight / 2) {
    const { view } = this;
    const scale = Math.min(4, Math.max(0.005, view.scale * factor));
    this.move(x - ((x - view.x) * scale) / view.scale, y - ((y - view.y) * scale) / view.scale, scale);
  }

  move(x, y, scale = this.view.scale) {
    this.view = { x, y, scale };
    this.fitted = false;
    this.world.style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  }

  // Input

  listen() {
    const { canvas } = this;
    new ResizeObserver(() => this.resized()).observe(canvas);
    let dragged = 0;
    canvas.onpointerdown = () => (dragged = 0);
    canvas.onpointermove = (event) => {
      if (event.buttons !== 1 || !(event.movementX || event.movementY)) return;
      dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
      if (dragged > 4) canvas.setPointerCapture(event.pointerId);
      this.move(this.view.x + event.movementX, this.view.y + event.movementY);
    };
    canvas.onclick = (event) => dragged <= 4 && this.click(event);
    // The wheel scrolls the notebook until the picture has been clicked.
    canvas.addEventListener(
      "wheel",
      (event) => {
        const zooming = event.ctrlKey || event.metaKey;
        if (!zooming && document.activeElement !== canvas) return;
        event.preventDefault();
        const { x, y } = canvas.getBoundingClientRect();
        if (zooming)
          this.zoom(
            Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 120),
            event.clientX - x,
            event.clientY - y,
          );
        else this.move(this.view.x - event.deltaX, this.view.y - event.deltaY);
      },
      { passive: false },
    );
    canvas.onkeydown = (event) => {
      const pan = (x, y) => () => this.move(this.view.x + x, this.view.y + y);
      const action = {
        ArrowUp: pan(0, 80),
        ArrowDown: pan(0, -80),
        ArrowLeft: pan(80, 0),
        ArrowRight: pan(-80, 0),
        "+": () => this.zoom(1.3),
        "-": () => this.zoom(1 / 1.3),
        f: () => this.fit(),
        "/": () => this.search.focus(),
      }[event.key];
      if (!action || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      event.stopPropagation();
      action();
    };
    canvas.dataset.lmSuppressShortcuts = "true";
    this.search.oninput = this.search.onfocus = () => this.find();
    this.search.onblur = () => (this.hits.hidden = true);
    this.search.onkeydown = (event) => event.key === "Enter" && this.hits.firstChild?.onmousedown?.();
  }

  click(event) {
    // The first click may open the details and shift the picture, so the second counts for the same box.
    if (event.detail === 2) return this.index[this.clicked]?.[1] === "group" && this.host.open(this.clicked);
    const edge = event.target.closest(".nk-edge");
    const id = edge ? edge.dataset.ends.split(" ")[0] : event.target.closest("[data-id]")?.dataset.id;
    const insideFrame = event.target.matches(".nk-frame rect");
    this.clicked = id === undefined || edge ? null : Number(id);
    if (edge && event.target.matches("text") && this.host.dim) return this.clickDim(edge, event);
    this.host.select(id === undefined || insideFrame ? null : Number(id));
  }

  // Which axis of a label such as f32[batch, min(seq, 512)] was hit.
  clickDim(edge, { target, clientX, clientY }) {
    const point = new DOMPoint(clientX, clientY).matrixTransform(target.getScreenCTM().inverse());
    let before = target.textContent.slice(0, Math.max(target.getCharNumAtPosition(point), 0));
    while (/\([^()]*\)/.test(before)) before = before.replace(/\([^()]*\)/, "");
    const axis = before.replace(/(?<=\[.*)\(.*/, "").split(",").length - 1;
    this.host.dim(Number(edge.dataset.edge), [...edge.querySelectorAll("text")].indexOf(target), axis);
  }

  find() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const found = [];
    this.index.forEach(([name, kind, more], id) => {
      const text = `${kind} ${name} ${more}`.toLowerCase();
      if (id && words.length && words.every((word) => text.includes(word))) found.push({ id, name, kind });
    });
    const exact = ({ name, kind }) => 2 * (name === this.search.value) + (kind === this.search.value);
    const rows = found
      .sort((a, b) => exact(b) - exact(a))
      .slice(0, 50)
      .map(({ id, name, kind }) => {
        const onmousedown = () => {
          this.hits.hidden = true;
          this.host.reveal(id);
        };
        return element("div", "", { onmousedown }, element("b", "", {}, kind), name);
      });
    const rest =
      found.length > 50 ? `and ${found.length - 50} more` : found.length ? "" : "Nothing has that name.";
    this.hits.replaceChildren(...rows, ...(rest ? [element("div", "nk-dim", {}, rest)] : []));
    this.hits.hidden = !words.length;
  }
}
