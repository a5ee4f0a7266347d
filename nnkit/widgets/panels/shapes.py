"""Shapes: a slider for each symbol, what the sizes cost, which are illegal, and why a dim is what it is."""

from __future__ import annotations

from functools import partial

from nnkit.errors import InputError
from nnkit.ir import Graph, Value
from nnkit.ir.cost import Cost, Summary
from nnkit.ir.explaining.why import Story
from nnkit.shapes import Size
from nnkit.shapes.legal import broken, check_sizes
from nnkit.view.graphs import problems_html, story_overlay, story_text
from nnkit.view.labels import amount, at_sizes, clip
from nnkit.view.markup import Markup, code, join, table, tag
from nnkit.view.overlay import Overlay
from nnkit.view.results import as_html
from nnkit.widgets.form import Form
from nnkit.widgets.panels.panel import Panel, Scene, Selection, bodies
from nnkit.widgets.state import Request, State


class Shapes(Panel):
    def scene(self, state: State) -> Scene:
        graph, sizes, dim = state.source, state.sizes, state.choices.get("dim")
        try:
            check_sizes(graph.constraints, sizes)
        except InputError as error:
            problems = {c.node: f"needs {c}: {c.reason}" for c in broken(graph.constraints, sizes)}
            return Scene(graph, Overlay(problems=problems), tag("pre", "nk-error", str(error)))
        summary = state.once("summary", graph.summary)
        costs = Summary(tuple(row.at(sizes) for row in summary.rows), {}, summary.total.at(sizes))
        below = join(problems_html(graph), tag("div", "nk-scroll", as_html(costs)))
        figures = _figures(state, summary.total)
        if dim is None:
            hint = tag("p", "nk-dim", "Click a dim on an edge to see where it comes from.")
            return Scene(graph, beside=join(figures, hint), below=below)
        story = state.once("story", lambda: _story(graph, *dim), dim)
        return Scene(
            graph, story_overlay(story), join(figures, tag("h5", "", "Why"), story_text(story)), below
        )

    def controls(self, form: Form, state: State, scene: Scene, selection: Selection) -> Markup:
        sliders = [
            form.number(name, size, "Drawing", partial(_resized, name), _reach(state, name))
            for name, size in state.sizes.items()
        ]
        return join(tag("div", "nk-sizes", sliders), scene.beside)

    def clicked(self, state: State, selection: Selection) -> Request | None:
        is_done = selection is None and state.choices.get("dim")
        return Request("Drawing", lambda state: state.choosing(dim=None)) if is_done else None

    def clicked_dim(self, value: Value, axis: int) -> Request:
        return Request("Tracing the dim", lambda state: state.choosing(dim=(value, axis)))


def _resized(name: str, state: State, size: int) -> State:
    return state.changed(sizes={name: size})


def _reach(state: State, name: str) -> int:
    """Far enough to go past a limit on the size, and see what breaks."""
    limit = state.once("ranges", lambda: state.source.facts().ranges).get(name, (0, 0))[1]
    usual = 2 * limit if 0 < limit < 2**20 else max(64, 8 * state.typical_sizes.get(name, 0))
    return max(int(usual), state.sizes[name])


def _story(graph: Graph, value: Value, axis: int) -> Story:
    """A body may use a name of the outer graph again, so the value is looked for as an object."""
    owner = next((body for _, body in bodies(graph) if body.values.get(value.name) is value), graph)
    return owner.why(value, axis)


def _figures(state: State, total: Cost) -> Markup:
    def figure(formula: Size, unit: str) -> str:
        size = at_sizes(formula, state.sizes)
        return amount(size, unit) if isinstance(size, int) else "depends on the data"

    figures = [
        ("work", figure(total.flops, "FLOP")),
        ("activations", figure(total.activation_bytes, "B")),
        ("parameters", figure(total.parameters, "")),
    ]
    demands = [tag("div", "", code(clip(str(demand), 80))) for demand in state.source.constraints[:8]]
    return join(table((), figures), tag("h5", "", "The model demands") if demands else None, demands)
