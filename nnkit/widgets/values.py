"""Values: run the program, look at any tensor, and compare with the graph as given or another backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import ipywidgets as w
import numpy as np

from nnkit import api, diagnose
from nnkit.ir import Type, Value
from nnkit.runtime import available_backends
from nnkit.view.comparisons import comparison_figures, comparison_overlay, verdict
from nnkit.view.details import statistics
from nnkit.view.labels import clip
from nnkit.view.markup import Markup, code, join, tag
from nnkit.view.overlay import Overlay
from nnkit.view.parts import Item
from nnkit.widgets.panel import Panel, Scene, button, line_up, write
from nnkit.widgets.state import State

if TYPE_CHECKING:
    from nnkit.widgets.workbench import Workbench

_UNOPTIMISED = "the unoptimised graph"
_SAMPLES = 2**20


class Values(Panel):
    """Once asked to run, compare or look, it does so again for each new state."""

    title = "Values"

    def __init__(self, bench: Workbench) -> None:
        super().__init__(bench)
        self.running = False
        self.rival: str | None = None
        self.tensor: str | None = None
        self.seed = self.watch(
            w.BoundedIntText(0, min=0, max=2**31, description="seed"),
            lambda seed: bench.request("Running", lambda _: {"seed": seed or None}, "seed"),
        )
        self.name = w.Text(description="tensor", placeholder="click a node, or type a name")
        self.against = w.Dropdown(options=[_UNOPTIMISED], description="against")
        self.text = w.HTML()
        actions = line_up(
            button("Run", lambda: self._ask("Running", None, None)),
            button("Look", lambda: self._ask("Running", self.rival, self.name.value.strip() or None)),
            button("Compare", lambda: self._ask("Comparing", self.against.value, None)),
        )
        self.box.children = self.seed, self.name, self.against, actions, self.text
        self._selection: object = None

    def scene(self, state: State) -> Scene:
        source = "the feeds given" if state["feeds"] else "generated inputs"
        if not self.running:
            write(self.text, tag("p", "nk-dim", f"Press Run to run the program on {source}."))
            return Scene(state.graph)
        outputs = [_summary(name, array) for name, array in list(state.outputs.items())[:8]]
        comparison = self._comparison(state, self.rival) if self.rival else None
        if self.tensor:
            below = _closeup(self.tensor, _tensor(state, self.tensor))
        elif comparison:
            below = comparison_figures(comparison)
        else:
            below = join(_closeup(name, array) for name, array in list(state.outputs.items())[:1])
        ran = f"Outputs on {' + '.join(state.program.backends)}, from {source}"
        write(self.text, verdict(comparison) if comparison else None, tag("h5", "", ran), outputs)
        overlay = comparison_overlay(comparison) if comparison else Overlay()
        return Scene(state.program.graph, overlay, below, state.fed_sizes)

    def sync(self, state: State) -> None:
        if len(self.against.options) == 1:
            self.against.options = _UNOPTIMISED, *available_backends()
        self.seed.value, self.seed.disabled = state["seed"] or 0, bool(state["feeds"])

    def selected(self) -> None:
        part = self.bench.canvas.selection
        if part is not self._selection and isinstance(part, Item):
            self.name.value = part.node.output.name if part.node else part.name
        self._selection = part

    def clicked(self) -> None:
        self.selected()
        if self.running and isinstance(self._selection, Item):
            self._ask("Running", self.rival, self.name.value)

    def clicked_dim(self, value: Value, axis: int) -> None:
        self.name.value = value.name
        self._ask("Running", self.rival, value.name)

    def _ask(self, doing: str, rival: str | None, tensor: str | None) -> None:
        def ask(state: State) -> None:
            # Tried first, so that a request that fails is not repeated for every later state.
            state.outputs  # noqa: B018
            if tensor:
                _tensor(state, tensor)
            if rival:
                self._comparison(state, rival)
            self.running, self.rival, self.tensor = True, rival, tensor

        self.bench.request(doing, ask)

    def _comparison(self, state: State, rival: str) -> diagnose.Comparison:
        def compare() -> diagnose.Comparison:
            if rival == _UNOPTIMISED:
                return diagnose.compare(state.source, state.program, state.feeds)
            other = api.compile(state.source, backend=[*dict.fromkeys([rival, "xla"])], **state.pass_options)
            return diagnose.compare(other, state.program, state.feeds)

        return state.once(f"comparison with {rival}", compare)


def _tensor(state: State, name: str) -> Any:
    return state.once(f"tensor {name}", lambda: state.program.run(state.feeds, outputs=[name])[name])


def _summary(name: str, array: Any) -> Markup:
    if isinstance(array, list):
        return tag("div", "nk-value", f"{name}: a list of {len(array)} tensors")
    type_ = code(repr(Type(array.dtype, array.shape)))
    return tag("div", "nk-value", clip(name, 60, keep_end=True), " ", type_, statistics(array, _SAMPLES))


def _closeup(name: str, array: Any) -> Markup:
    from nnkit.view import plots

    if isinstance(array, list):
        return join(_closeup(f"{name}[{index}]", element) for index, element in enumerate(array[:3]))
    elements = np.array2string(array, max_line_width=60, precision=4, threshold=40, edgeitems=2)
    text = tag("div", "", _summary(name, array), tag("pre", "", elements))
    return tag("div", "nk-row", plots.heat_map(array), text)
