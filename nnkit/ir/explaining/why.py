"""How a dim came from the inputs.

No op explains itself. To learn what a node did to a dim, its shape rule is run again with a symbol in
place of each input dim; the formula that comes out names the dims that matter, and how.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from nnkit.drawable import Drawable
from nnkit.errors import GraphError, NNKitError
from nnkit.ir.ambient import contained
from nnkit.ir.builder import Builder
from nnkit.ir.graph import Graph
from nnkit.ir.node import Node
from nnkit.ir.op import Late, is_late
from nnkit.ir.value import Value
from nnkit.shapes import Dim, Size, evaluate, product, substitute, symbol, symbols_of
from nnkit.shapes.bounds import flatten
from nnkit.shapes.dim import operand_text

Axis: TypeAlias = tuple[Value, int]
_MOST_LINES = 12


@dataclass(frozen=True)
class Link:
    """One step of a story. `node` is None for an input or a constant."""

    node: str | None
    value: str
    axis: int
    size: Size
    text: str


@dataclass(frozen=True, eq=False, repr=False)
class Story(Drawable):
    """The `steps` that changed a dim, from the inputs down, and all the `nodes` that it went through."""

    graph: Graph
    value: Value
    axis: int
    steps: tuple[Link, ...]
    nodes: tuple[str, ...]
    formula: Size = field(default=0)  # over the symbols of `sources`
    sources: dict[str, Axis] = field(default_factory=dict)

    def lines(self) -> list[str]:
        texts = list(dict.fromkeys(step.text for step in self.steps))
        hidden = len(texts) - _MOST_LINES
        return texts if hidden < 2 else [*texts[:4], f"... {hidden} more steps ...", *texts[4 + hidden :]]

    def __repr__(self) -> str:
        head = f"Axis {self.axis} of {self.value.name!r} is {self.value.shape[self.axis]}:"
        return "\n  ".join([head, *self.lines()])


def explain(graph: Graph, value: Value, axis: int) -> Story:
    if value.shape is None:
        raise GraphError(f"Only a run can tell the shape of {value.name!r}, or it follows one of g.problems.")
    if axis not in range(-value.rank, value.rank):
        raise GraphError(f"{value!r} has no axis {axis!r}. Choose one from 0 to {value.rank - 1}.")
    axis = int(axis) % value.rank
    order = {node.name: index for index, node in enumerate(graph.nodes)}
    causes: dict[Axis, tuple[Size, dict[str, Axis]]] = {}
    waiting = [(value, axis)]
    while waiting:
        here = waiting.pop()
        if here not in causes:
            causes[here] = _cause(graph, *here)
            waiting += causes[here][1].values()

    steps, nodes = [], []
    sources: dict[str, Axis] = {}
    formulas: dict[Axis, Size] = {}
    for here in sorted(causes, key=lambda at: (order[n.name] if (n := graph.producer(at[0])) else -1, at[1])):
        node, size = graph.producer(here[0]), here[0].shape[here[1]]
        formula, parents = causes[here]
        if node is None and not here[0].is_constant:
            formula = symbol(f"input{len(sources)}")
            sources[str(formula)] = here
        formulas[here] = substitute(formula, {name: formulas[parent] for name, parent in parents.items()})
        nodes += [node.name] if node else []
        if not (isinstance(formula, Dim) and formula.name in parents):
            steps.append(
                Link(node.name if node else None, here[0].name, here[1], size, _sentence(node, here, causes))
            )
    return Story(
        graph, value, axis, tuple(steps), tuple(dict.fromkeys(nodes)), formulas[value, axis], sources
    )


def _sentence(node: Node | None, here: Axis, causes: dict[Axis, tuple[Size, dict[str, Axis]]]) -> str:
    (value, axis), (formula, parents) = here, causes[here]
    size = value.shape[axis]
    if node is None:
        return f"{size} is axis {axis} of the {'constant' if value.is_constant else 'input'} {value!r}"
    source = next((f" ({origin.source})" for origin in node.origins if origin.source), "")
    maker = f"{node.op} {node.name!r}{source}"
    if str(size) in node.defines:
        return f"{size} depends on the data: it is found by {maker}"
    if not parents:
        return f"{size} is set by {maker}"
    sizes = {name: operand_text(parent.shape[at]) for name, (parent, at) in parents.items()}
    worked = re.sub(r"\baxis\d+\b", lambda match: sizes.get(match.group(), match.group()), str(formula))
    return f"{size} is made by {maker}" if worked == str(size) else f"{size} = {worked}, by {maker}"


def _cause(graph: Graph, value: Value, axis: int) -> tuple[Size, dict[str, Axis]]:
    """A formula for one dim over stand-in symbols, and the earlier axis that each of those stands for."""
    node, size = graph.producer(value), value.shape[axis]
    if node is None or str(size) in node.defines:
        return size, {}
    axes = [(v, i) for v in node.inputs if v.shape for i, n in enumerate(v.shape) if n != 1 or size == 1]
    stand_ins = {f"axis{index:02}": at for index, at in enumerate(dict.fromkeys(axes))}
    formula = (
        _regrouped(node, axis, stand_ins) if node.op == "reshape" else _probed(node, value, axis, stand_ins)
    )
    for part in sorted(flatten("broadcast", [formula]), key=str):
        if (parent := stand_ins.get(str(part))) and parent[0].shape[parent[1]] == size:
            return part, {str(part): parent}
    if parents := {name: stand_ins[name] for name in sorted(symbols_of([formula])) if name in stand_ins}:
        return formula, parents
    return _from_attribute(graph, node, size)


@contained
def _probed(node: Node, value: Value, axis: int, stand_ins: dict[str, Axis]) -> Size:
    """The shape rule's answer for symbolic inputs. Weights keep their dims, unless the answer is one."""
    for with_constants in (False, True):
        names = {at: name for name, at in stand_ins.items() if with_constants or not at[0].is_constant}
        inputs = [
            Value(
                v.name,
                v.dtype,
                tuple(symbol(names[v, i]) if (v, i) in names else n for i, n in enumerate(v.shape)),
            )
            for v in node.inputs
            if v.shape is not None
        ]
        try:
            with Builder() as builder:
                builder.facts.learning = False
                results = () if is_late(node) else builder.emit(node.op, *inputs, **node.attrs)
            size: Size = (results if isinstance(results, tuple) else [results])[
                node.outputs.index(value)
            ].shape[axis]
        except (NNKitError, Late, LookupError, TypeError):  # an op that needs some of its dims to be numbers
            continue
        if symbols_of([size]) & stand_ins.keys():
            return size
    return value.shape[axis]


def _regrouped(node: Node, axis: int, stand_ins: dict[str, Axis]) -> Size:
    """A reshape's dim as the run of input dims that it merges, or as a part of the run that it splits."""
    x, shape = node.inputs[0], node.output.shape
    names = {at[1]: symbol(name) for name, at in stand_ins.items()}
    borders = {product(x.shape[:i]): i for i in range(x.rank + 1)}
    first = max(i for i in range(axis + 1) if product(shape[:i]) in borders)
    last = next((i for i in range(axis + 1, len(shape) + 1) if product(shape[:i]) in borders), None)
    if last is None or 0 in shape or (last - first > 1 and axis != last - 1 and isinstance(shape[axis], int)):
        return shape[axis]
    run = range(borders[product(shape[:first])], borders[product(shape[:last])])
    others = product(shape[i] for i in range(first, last) if i != axis)
    if isinstance(others, Dim) or (others != 1 and isinstance(shape[axis], int)):
        return shape[axis]
    return product(names.get(i, 1) for i in run) // others


def _from_attribute(graph: Graph, node: Node, size: Size) -> tuple[Size, dict[str, Axis]]:
    """A dim that shape arithmetic handed to the node: find where it, or else its symbols, first appeared."""
    firsts: dict[Size, Axis] = {}
    for value in _values_before(graph, node) if isinstance(size, Dim) else ():
        for axis, other in enumerate(value.shape or ()):
            firsts.setdefault(other, (value, axis))
    if size in firsts:
        return symbol("axis00"), {"axis00": firsts[size]}
    found = [name for name in sorted(symbols_of([size])) if symbol(name) in firsts]
    stand_ins = {name: f"axis{index:02}" for index, name in enumerate(found)}
    formula = substitute(size, {name: symbol(new) for name, new in stand_ins.items()})
    return formula, {new: firsts[symbol(name)] for name, new in stand_ins.items()}


def _values_before(graph: Graph, node: Node) -> Iterator[Value]:
    yield from graph.inputs
    for earlier in graph.nodes[: graph.nodes.index(node)]:
        yield from earlier.outputs


def inputs_that_give(story: Story, wanted: int) -> Iterator[Value]:
    """Inputs of shapes that would make a fixed dim come out as `wanted`, if changing one size does it."""
    for value, axis in story.sources.values():
        sizes = {name: v.shape[i] for name, (v, i) in story.sources.items()}
        if symbols_of(sizes.values()) or not symbols_of([story.formula]) <= sizes.keys():
            return
        # Equal dims of one input, such as an image's sides, change together.
        moved = {
            name: i for name, (v, i) in story.sources.items() if v == value and v.shape[i] == v.shape[axis]
        }
        for size in range(1, 4097):
            if evaluate(story.formula, sizes | dict.fromkeys(moved, size)) == wanted:
                shape = tuple(size if i in moved.values() else n for i, n in enumerate(value.shape))
                yield dataclasses.replace(value, shape=shape)
                return
