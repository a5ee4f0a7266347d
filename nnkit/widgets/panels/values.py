"""Values: run the program, look at any tensor, and compare with the graph as given or another backend."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit import api, diagnose
from nnkit.errors import suggest
from nnkit.ir import Type, Value
from nnkit.view.comparisons import comparison_figures, comparison_overlay, verdict
from nnkit.view.labels import clip
from nnkit.view.markup import Markup, code, join, tag
from nnkit.view.overlay import Overlay
from nnkit.view.parts import Item
from nnkit.view.tensors import statistics
from nnkit.widgets.form import Form, line_up, menu_field, text_field
from nnkit.widgets.panels.backends import backend_names
from nnkit.widgets.panels.panel import Panel, Scene, Selection, bodies
from nnkit.widgets.state import Request, State

_UNOPTIMISED = "the unoptimised graph"
_SAMPLES = 2**20


class Values(Panel):
    """Once asked to run, compare or look, it does so again for each new state."""

    doing = "Running"

    def scene(self, state: State) -> Scene:
        backend_names()
        source = "the feeds given" if state["feeds"] else "generated inputs"
        if not state.choices.get("running"):
            hint = tag("p", "nk-dim", f"Press Run to run the program on {source}.")
            return Scene(state.graph, beside=hint)
        rival, tensor = state.choices.get("rival"), state.choices.get("tensor")
        outputs = list(state.outputs.items())
        comparison = _comparison(state, rival) if rival else None
        if tensor:
            below = _look(state, tensor)
        elif comparison:
            below = comparison_figures(comparison)
        else:
            below = join(_closeup(*output) for output in outputs[:1])
        beside = join(
            verdict(comparison) if comparison else None,
            tag("h5", "", f"Outputs on {' + '.join(_used(state))}, from {source}"),
            [_summary(*output) for output in outputs[:8]],
        )
        overlay = comparison_overlay(comparison) if comparison else Overlay()
        return Scene(state.program.graph, overlay, beside, below, state.fed_sizes)

    def controls(self, form: Form, state: State, scene: Scene, selection: Selection) -> Markup:
        def run(state: State, _: Any) -> State:
            return state.choosing(running=True, rival=None, tensor=None)

        def look(state: State, fields: dict[str, str]) -> State:
            return _looking(state, fields["tensor"].strip())

        def compare(state: State, fields: dict[str, str]) -> State:
            return state.choosing(running=True, rival=fields["against"], tensor=None)

        seed = form.number("seed", state["seed"], "Running", lambda state, seed: state.changed(seed=seed))
        name = _result_of(selection) or state.choices.get("tensor") or ""
        rivals = {rival: rival for rival in (_UNOPTIMISED, *backend_names())}
        return join(
            None if state["feeds"] else seed,
            text_field("tensor", name, "click a node, or type a name", enter="Look"),
            menu_field("against", rivals, state.choices.get("rival") or _UNOPTIMISED),
            line_up(
                form.button("Run", "Running", run),
                form.button("Look", "Running", look),
                form.button("Compare", "Comparing", compare),
            ),
            scene.beside,
        )

    def clicked(self, state: State, selection: Selection) -> Request | None:
        name = _result_of(selection)
        return _look_at(name) if name and state.choices.get("running") else None

    def clicked_dim(self, value: Value, axis: int) -> Request:
        return _look_at(value.name)


def _used(state: State) -> list[str]:
    return [name for name, context in state.program.contexts.items() if context.nodes]


def _result_of(selection: Selection) -> str | None:
    if not isinstance(selection, Item):
        return None
    values = selection.node.outputs if selection.node else [selection]
    return next((value.name for value in values if value.name), None)


def _looking(state: State, name: str) -> State:
    return state.choosing(running=True, tensor=name)


def _look_at(name: str) -> Request:
    return Request("Running", lambda state: _looking(state, name), "look")


def _look(state: State, name: str) -> Markup:
    """A name that means nothing is no error here, since a change of passes may take a tensor away."""
    program, note, names = state.program, None, [name]
    graphs = program.graph, state.source
    if all(name not in graph for graph in graphs):
        holder = next((node for graph in graphs for node, body in bodies(graph) if name in body), None)
        if holder is None:
            known = [name for graph in graphs for name in graph.values]
            return tag("p", "", f"There is no tensor {name!r}. {suggest(name, dict.fromkeys(known))}")
        note = f"{name} exists only inside {holder.op} {holder.name!r} as it runs. These are its results."
        names = [value.name for value in holder.outputs if value.name][:3]
    needs = program, state.feeds, name
    arrays = state.once("tensor", lambda: program.run(state.feeds, outputs=names), *needs)
    return join(tag("p", "", note) if note else None, [_closeup(*each) for each in arrays.items()])


def _comparison(state: State, rival: str) -> diagnose.Comparison:
    def compare() -> diagnose.Comparison:
        if rival == _UNOPTIMISED:
            return diagnose.compare(state.source, state.program, state.feeds)
        passes = {name: state[name] for name in ("optimize", "passes", "skip", "strategy")}
        other = api.compile(state.source, backend=[*dict.fromkeys([rival, "xla"])], **passes)
        return diagnose.compare(other, state.program, state.feeds)

    return state.once("comparison", compare, state.program, state.feeds, rival)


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
