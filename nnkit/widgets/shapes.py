"""Shapes: a slider for each symbol, what the sizes cost, which are illegal, and why a dim is what it is."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import ipywidgets as w

from nnkit.errors import InputError
from nnkit.ir import Value
from nnkit.ir.cost import Summary
from nnkit.ir.why import Story
from nnkit.shapes import Size
from nnkit.shapes.legal import broken, check_sizes
from nnkit.view.graphs import problems_html, story_overlay, story_text
from nnkit.view.labels import amount, at_sizes, clip
from nnkit.view.markup import Markup, code, join, table, tag
from nnkit.view.overlay import Overlay
from nnkit.view.results import as_html
from nnkit.widgets.panel import Panel, Scene, write
from nnkit.widgets.state import State

if TYPE_CHECKING:
    from nnkit.widgets.workbench import Workbench


class Shapes(Panel):
    title = "Shapes"

    def __init__(self, bench: Workbench) -> None:
        super().__init__(bench)
        self.graph = bench.state.source
        self.summary = self.graph.summary()
        self.story: Story | None = None
        self.text = w.HTML()
        self.sliders = {}
        for name, size in bench.state["sizes"].items():
            # Far enough to go past a limit on the size, and see what breaks.
            limit = self.graph.facts().ranges.get(name, (0, 0))[1]
            reach = 2 * limit if 0 < limit < 2**20 else max(64, 8 * size)
            slider = w.IntSlider(size, 0, int(max(reach, size)), description=name, tooltip=name)
            self.sliders[name] = self.watch(slider.add_class("nk-size"), partial(self._resize, name))
        self.box.children = [*self.sliders.values(), self.text]

    def scene(self, state: State) -> Scene:
        sizes = state["sizes"]
        failures = broken(self.graph.constraints, sizes)
        rows = tuple(row.at(sizes) for row in self.summary.rows) if not failures else ()
        write(self.text, self._verdict(state), self._explanation())
        if failures:
            return Scene(self.graph, Overlay(problems={c.node: f"needs {c}: {c.reason}" for c in failures}))
        costs = tag("div", "nk-scroll", as_html(Summary(rows, {}, self.summary.total.at(sizes))))
        overlay = story_overlay(self.story) if self.story else Overlay()
        return Scene(self.graph, overlay, join(problems_html(self.graph), costs))

    def sync(self, state: State) -> None:
        for name, slider in self.sliders.items():
            slider.max = max(slider.max, state["sizes"][name])
            slider.value = state["sizes"][name]

    def clicked(self) -> None:
        if self.story and self.bench.canvas.selection is None:
            self.story = None
            self.bench.request("Drawing")

    def clicked_dim(self, value: Value, axis: int) -> None:
        def explain(_: State) -> None:
            self.story = self.graph.why(value, axis)

        self.bench.request("Tracing the dim", explain)

    def _resize(self, name: str, size: int) -> None:
        self.bench.request("Drawing", lambda state: {"sizes": {**state["sizes"], name: size}}, f"size {name}")

    def _verdict(self, state: State) -> Markup:
        sizes, total = state["sizes"], self.summary.total
        try:
            check_sizes(self.graph.constraints, sizes)
        except InputError as error:
            return tag("pre", "nk-error", str(error))

        def figure(formula: Size, unit: str) -> str:
            size = at_sizes(formula, sizes)
            return amount(size, unit) if isinstance(size, int) else "depends on the data"

        figures = [
            ("work", figure(total.flops, "FLOP")),
            ("activations", figure(total.activation_bytes, "B")),
            ("parameters", figure(total.parameters, "")),
        ]
        demands = [tag("div", "", code(clip(str(demand), 80))) for demand in self.graph.constraints[:8]]
        return join(table((), figures), tag("h5", "", "The model demands") if demands else None, demands)

    def _explanation(self) -> Markup:
        if self.story:
            return join(tag("h5", "", "Why"), story_text(self.story))
        return tag("p", "nk-dim", "Click a dim on an edge to see where it comes from.")
