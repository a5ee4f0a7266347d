"""Fixes for two dims that clash. Each is tried, and given only if it works."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from nnkit.ir.explaining.why import Story, inputs_that_give
from nnkit.ir.graph import Graph, Problem, in_order
from nnkit.ir.node import Node
from nnkit.ir.value import Value
from nnkit.shapes import Shape, evaluate, product, shape_text, symbols_of

_MOST_TRIED_ELEMENTS = 2**28  # a lowering may copy a weight
Retry: TypeAlias = Callable[[Graph, Mapping[str, Value]], Graph]
"""A graph, lowered with other values in place of some inputs or constants."""


@dataclass(frozen=True)
class Adviser:
    """For a node that failed. `whole` is its graph, or None where that is not worth lowering again."""

    node: Node
    retry: Retry
    whole: Graph | None
    earlier: Sequence[Problem]

    def fixes(self, stories: Sequence[Story]) -> Iterator[str]:
        if len(stories) != 2:
            return
        pairs = sorted([stories, stories[::-1]], key=lambda pair: not pair[0].value.is_constant)
        for story, other in pairs:
            if fix := self._other_feed(story, other) or self._other_shape(story, other):
                yield fix

    def _other_feed(self, story: Story, other: Story) -> str | None:
        wanted = other.value.shape[other.axis]
        for fed in inputs_that_give(story, wanted) if isinstance(wanted, int) else ():
            feed = f"feed {fed.name!r} the shape {shape_text(fed.shape)}"
            if self._new_problems(self.whole, fed) == set():
                return feed
            whole, reshapes = _with_free_reshapes(self.whole, story)
            if reshapes and self._new_problems(whole, fed) == set():
                return f"{feed} and let the reshape {' and '.join(map(repr, reshapes))} follow it"
        return None

    def _other_shape(self, story: Story, other: Story) -> str | None:
        value = story.value
        options = (_reshaped(value, shape) for shape in _nearby_shapes(story, other))
        new = next((option for option in options if option and self._suits_node(option)), None)
        if new is None:
            return None
        if self._changes_freely(new, other):
            return f"give {value.name!r} the shape {shape_text(new.shape)}"
        return f"bring {value.name!r} to the shape {shape_text(new.shape)} for this node alone"

    def _suits_node(self, new: Value) -> bool:
        inputs = tuple(value for value in dict.fromkeys(self.node.inputs) if not value.is_constant)
        return self._new_problems(Graph("trial", inputs, (self.node,), self.node.outputs), new) == set()

    def _changes_freely(self, new: Value, other: Story) -> bool:
        """Whether the value itself may change: the other one does not follow it, and no other node minds."""
        so_far = other.graph
        above = in_order(filter(None, [so_far.producer(other.value)]), so_far.dependencies)
        if any(new in node.inputs for node in above):
            return False
        readers = {node.name for node in (self.whole or so_far).consumers(new)} - {self.node.name}
        broken = self._new_problems(self.whole, new) if readers and not so_far.producer(new) else None
        return not readers or (broken is not None and readers.isdisjoint(broken))

    def _new_problems(self, graph: Graph | None, new: Value) -> set[str] | None:
        """The nodes that fail, or accept only empty inputs, with this value. None if that is not tried."""
        if graph is None:
            return None
        tried = self.retry(graph, {new.name: new})
        found = {problem.node for problem in tried.problems if problem.kind == "shape"}
        empty = {name for name, size in tried.facts().equal.items() if size == 0}
        found |= {constraint.node for constraint in tried.raw_constraints if constraint.symbols & empty}
        return found - {problem.node for problem in self.earlier}


def _with_free_reshapes(whole: Graph | None, story: Story) -> tuple[Graph | None, list[str]]:
    """The graph with -1 in place of each dim that a reshape on the story's path has as a fixed number."""
    if whole is None:
        return None, []
    free = {}
    for step in story.steps:
        node = story.graph.producer(step.value)
        if node and node.op == "reshape" and node.inputs[0] in whole and step.value in whole:
            shape = tuple(-1 if axis == step.axis else size for axis, size in enumerate(node.output.shape))
            free[node.outputs] = dataclasses.replace(node, attrs={"shape": shape})
    nodes = tuple(free.get(node.outputs, node) for node in whole.nodes)
    return dataclasses.replace(whole, nodes=nodes), [node.name for node in free.values()]


def _nearby_shapes(story: Story, other: Story) -> list[Shape]:
    """With the other value's dim at the axis at fault, at all axes but one (as for a concat), or at all."""
    own, theirs = story.value.shape, other.value.shape
    shift = other.axis - story.axis
    taken = {axis: theirs[axis + shift] for axis in range(len(own)) if 0 <= axis + shift < len(theirs)}
    choices = [{story.axis}, *(taken.keys() - {axis} for axis in taken), taken.keys()]
    shapes = (tuple(taken[i] if i in axes else size for i, size in enumerate(own)) for axes in choices)
    return sorted(
        dict.fromkeys(shapes), key=lambda shape: sum(a != b for a, b in zip(shape, own, strict=True))
    )


def _reshaped(value: Value, shape: Shape) -> Value | None:
    if not value.is_constant:
        return dataclasses.replace(value, shape=shape, contents=None)
    if symbols_of(shape) or evaluate(product(shape), {}) > _MOST_TRIED_ELEMENTS:
        return None
    ones = Value.constant(value.name, np.broadcast_to(np.ones((), value.dtype), shape))  # type: ignore[arg-type]
    return dataclasses.replace(ones.in_place_of(value), annotations=value.annotations)
