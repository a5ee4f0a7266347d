"""Calls, branches and loops. Their subgraphs stay in the source dialect until the node is lowered."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.checks import after
from nnkit.formats.dialects import holds_dims, lowers
from nnkit.formats.tensorflow.dialect import number
from nnkit.formats.tensorflow.reading import LOWERINGS_OF_A_BODY
from nnkit.ir import Builder, Graph, Type, Value, current_builder, emit, lower_nodes
from nnkit.ops import build
from nnkit.shapes import same

control = functools.partial(
    lowers, "control", any_rank=True, keeps_codes=True, ignores="output_shapes parallel_iterations"
)

Truth: TypeAlias = Callable[[Value], Value]  # a condition as one boolean


def inline(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Lower a subgraph into the graph being built, under fresh names, and return its results."""
    if len(graph.inputs) != len(arguments):
        raise ShapeError(
            f"the subgraph {graph.name!r} takes {len(graph.inputs)} inputs, not {len(arguments)}"
        )
    builder, values = current_builder(), dict[str, Value]()
    renamed = {
        formal.name: dataclasses.replace(actual, annotations=formal.annotations)
        for formal, actual in zip(graph.inputs, arguments, strict=True)
    }
    for node in graph.nodes:
        inputs = tuple(renamed.get(value.name, value) for value in node.inputs)
        outputs = tuple(value.renamed(builder.value_names.fresh(value.name)) for value in node.outputs)
        lower_nodes([node.rewired(inputs, outputs, builder.node_names.fresh(node.name))], values)
        renamed.update((old.name, values[new.name]) for old, new in zip(node.outputs, outputs, strict=True))
    return [renamed.get(value.name, value) for value in graph.outputs]


def _truth(x: Value) -> Value:
    return build.cast(x if x.shape is None else build.reshape(x, ()), bool)


def _not_empty(x: Value) -> Value:
    """TensorFlow takes any tensor but a scalar to be true if it has elements, whatever they are."""
    return _truth(build.sizes(x.size) if x.shape else x)


def _choose(index: Value, arguments: Sequence[Value], branches: Sequence[Graph]) -> Any:
    """A choice that is known leaves only its branch. Constants go into a branch as they are."""
    if index.contents is not None and not holds_dims(index):
        return inline(branches[int(number(index))], arguments)

    def lowered(source: Graph) -> Graph:
        with Builder(source.name, current_builder()) as builder:
            results = inline(
                source, [v if v.is_constant else builder.input(v.name, v.type) for v in arguments]
            )
        return builder.finish(results)

    passed = [value for value in arguments if not value.is_constant]
    return emit("cond", index, *passed, branches=tuple(map(lowered, branches)))


def _branch(truth: Truth, condition: Value, *arguments: Value, then_branch: Graph, else_branch: Graph) -> Any:
    return _choose(truth(condition), arguments, (else_branch, then_branch))


@control("tf.Case tf.StatelessCase")
def case(index: Value, *arguments: Value, branches: Sequence[Graph]) -> Any:
    """An index that is out of range, on either side, takes the last branch."""
    last = len(branches) - 1
    return _choose(emit("where", (index >= 0) & (index < last), index, last), arguments, branches)


def _while(truth: Truth, *state: Value, cond: Graph, body: Graph) -> Any:
    """The core's loop asks at the end of a trip, so `cond` runs once before it and then after each `body`."""
    outer, types = current_builder(), [value.type for value in state]
    for _ in range(LOWERINGS_OF_A_BODY):
        with Builder(body.name, outer) as builder:
            builder.input("trip", Type(np.dtype(np.int64), ()))
            taken = [builder.input(value.name, type_) for value, type_ in zip(state, types, strict=True)]
            given = inline(body, taken)
            more = truth(after(*inline(cond, given)))
            wider = [_covering(*stages) for stages in zip(state, types, given, strict=True)]
        if wider == types or builder.problems:
            go, limit = truth(after(*inline(cond, state))), np.int64(np.iinfo(np.int64).max)
            return emit("loop", limit, go, *state, body=builder.finish([more, *given]), carried=len(state))
        types = wider
    raise ShapeError("the shapes of the loop's values do not settle")


control("tf.If tf.StatelessIf")(functools.partial(_branch, _not_empty))
control("tf.While tf.StatelessWhile")(functools.partial(_while, _not_empty))
control("tflite.IF")(functools.partial(_branch, _truth))
control("tflite.WHILE tflite.STABLEHLO_WHILE")(functools.partial(_while, _truth))


def _covering(first: Value, taken: Type, given: Value) -> Type:
    """A carried value's type, with a symbol for each dim that a trip changes."""
    if taken.shape is None or given.shape is None or given.rank != len(taken.shape):
        return Type(taken.dtype, None)
    shape = list(taken.shape)
    for axis, (start, old, new) in enumerate(zip(first.shape, taken.shape, given.shape, strict=True)):
        if old == start and not same(old, new):
            shape[axis] = current_builder().fresh_symbol("carried")
    return Type(taken.dtype, tuple(shape))
