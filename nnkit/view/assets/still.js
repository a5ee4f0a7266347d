// Brings saved outputs to life without a kernel. A folded group opens as a page of its own, laid out in advance.

class Player {
  constructor(still, scenes) {
    const tallest = Math.max(...scenes.flatMap((scene) => scene.pages.map((page) => page.height)));
    this.viewer = new Viewer(this, Math.min(Number(still.dataset.height), Math.max(300, tallest + 100)));
    this.caption = element("div", "nk-caption");
    const start = Number(still.dataset.start);
    const steps = scenes.length > 1 ? [this.stepBar(scenes, start)] : [];
    still.replaceWith(element("div", "nk-player", {}, ...steps, this.viewer.root, this.caption));
    this.play(scenes[start]);
  }

  stepBar(scenes, start) {
    const slider = element("input", "", {
      type: "range",
      min: 0,
      max: scenes.length - 1,
      value: start,
      ariaLabel: "Step",
    });
    const menu = element(
      "select",
      "",
      { title: "Step" },
      ...scenes.map((scene, i) => new Option(`${i}. ${scene.step}`, i, false, i === start)),
    );
    const go = (step) => {
      slider.value = step;
      menu.value = slider.value;
      this.play(scenes[slider.value]);
    };
    slider.oninput = menu.onchange = (event) => go(event.target.value);
    const by = (steps) => () => go(Number(slider.value) + steps);
    // Only a report has steps, and it has the page to itself. A presenter's remote sends these keys.
    addEventListener("keydown", (event) => {
      const steps = { ArrowLeft: -1, PageUp: -1, ArrowRight: 1, PageDown: 1 }[event.key];
      const { top, bottom } = this.viewer.root.getBoundingClientRect();
      const inView = top < innerHeight / 2 && bottom > innerHeight / 3;
      if (
        !inView ||
        event.altKey ||
        event.target.matches("input, select") ||
        !scenes[Number(slider.value) + steps]
      )
        return;
      event.preventDefault();
      by(steps)();
    });
    return element(
      "div",
      "nk-bar nk-steps",
      {},
      button("‹", "Previous step", by(-1)),
      button("›", "Next step", by(1)),
      menu,
      slider,
    );
  }

  play(scene) {
    this.scene = scene;
    this.viewer.index = scene.index;
    this.caption.innerHTML = scene.caption ?? "";
    this.coloring = scene.color;
    this.trail = [];
    this.turnTo(scene.pages[0]);
    // The same picture in columns takes its place if that shows all of it, and larger.
    const [tall, wide] = [scene.pages[0], scene.wide].map((page) => page && this.viewer.scaleToFit(page));
    if (tall < 0.85 && wide > Math.max(tall * 1.1, LEGIBLE)) this.turnTo(scene.wide);
  }

  turnTo(page, view) {
    this.select(null);
    this.viewer.back.hidden = !this.trail.length;
    this.viewer.show(page);
    this.color(this.coloring);
    if (view) this.viewer.move(view.x, view.y, view.scale);
  }

  pageOf(id) {
    return this.scene.pages.find((page) => page.root === id && page !== this.viewer.page);
  }

  color(name) {
    const { coats } = this.viewer.page;
    this.coloring = name;
    this.viewer.paint(coats[name], name, Object.keys(coats));
  }

  select(id) {
    this.viewer.select(id);
    const folded = this.viewer.drawn(id)?.matches(".nk-group");
    this.viewer.describe(
      this.scene.details[id],
      ...(this.pageOf(id) ? [button("Open", "Look inside", () => this.open(id))] : []),
    );
    if (folded && !this.pageOf(id)) {
      const call = `draw(inside=${JSON.stringify(this.scene.index[id][0])})`;
      this.viewer.details.append(
        element("p", "nk-dim", {}, `To keep this output small, the inside is left out. See it with ${call}.`),
      );
    }
  }

  open(id) {
    const page = this.pageOf(id);
    if (!page) return;
    this.select(null);
    this.trail.push([this.viewer.page, this.viewer.view]);
    this.turnTo(page);
  }

  back() {
    this.turnTo(...this.trail.pop());
  }

  reveal(id) {
    const path = [];
    for (let at = id; at !== null; at = this.scene.index[at][3]) path.unshift(at);
    while (this.trail.length) this.back();
    for (const group of path.slice(0, -1)) if (this.viewer.drawn(group)) this.open(group);
    const nearest = path.findLast((at) => this.viewer.drawn(at)) ?? null;
    this.select(nearest);
    this.viewer.bringIntoView(this.viewer.drawn(nearest));
  }
}

for (const still of document.querySelectorAll(".nk-still[data-scenes]")) {
  const bytes = Uint8Array.from(atob(still.dataset.scenes), (character) => character.charCodeAt(0));
  delete still.dataset.scenes;
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  new Response(unpacked).json().then((scenes) => new Player(still, scenes));
}
