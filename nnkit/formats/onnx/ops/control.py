"""If, Loop and Scan. A node's last `captured` inputs are what its subgraphs read from outside."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from onnx import helper

from nnkit.errors import LimitError, ShapeError, UnsupportedError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import Ints, is_known, number
from nnkit.formats.onnx.ops import sequences
from nnkit.formats.onnx.ops.movement import flip
from nnkit.ir import DTYPES, Builder, Graph, Late, Node, Type, Value, current_builder, emit, lower_nodes
from nnkit.ir.inference.pruning import without_unread_sequences
from nnkit.limits import MAX_SUBGRAPH_PASSES
from nnkit.ops import build, partial_sizes
from nnkit.ops.define import require_rank
from nnkit.shapes import Dim, Size, maximum, same, symbols_of

_FOREVER = 2**63 - 1
_MAX_COUNTED_TRIPS = 2**20

# A subgraph may be lowered several times, and so the work can multiply at each level of nesting.
_lowerings = ContextVar("subgraphs lowered inside the outermost one", default=0)


def inline(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Lower a source subgraph's nodes into the current builder."""
    if len(graph.inputs) != len(arguments):
        raise ShapeError(
            f"the subgraph {graph.name!r} takes {len(graph.inputs)} inputs, but gets {len(arguments)}"
        )
    values = {inner.name: outer for inner, outer in zip(graph.inputs, arguments, strict=True)}
    lower_nodes(graph.nodes, values)
    return [values.get(value.name, value) for value in graph.outputs]


def _is_passed(value: Value) -> bool:
    """Whether a subgraph needs a value as an input. What is known now, it can make for itself."""
    return not value.is_constant and (value.contents is None or None in partial_sizes(value))


def subgraph(
    name: str, own: Sequence[tuple[str, Type]], fixed: Sequence[Value], body: Callable[..., Any]
) -> Graph:
    """The graph of `body(*own, *fixed)`. Its inputs are `own`, and those of `fixed` that are passed."""
    _lowerings.set(_lowerings.get() + 1 if current_builder().depth else 0)
    if _lowerings.get() > MAX_SUBGRAPH_PASSES:
        raise LimitError(
            f"Nested subgraphs did not settle in {MAX_SUBGRAPH_PASSES:,} passes. Flatten the model."
        )
    with Builder(name, current_builder()) as builder:

        def inside(value: Value) -> Value:
            if _is_passed(value):
                return builder.input(value.name, value.type)
            return value if value.is_constant else build.sizes(value.contents.tolist(), value.dtype)

        arguments = [builder.input(*entry) for entry in own] + [inside(value) for value in fixed]
        return without_unread_sequences(builder.finish(body(*arguments)))


def _if_types(node: Node) -> list[Type]:
    branches = _branches(node.inputs[1:], node.attrs["else_branch"], node.attrs["then_branch"])
    working = next(branch for branch in branches if not branch.problems)
    outer = set(current_builder().symbol_names.taken) - set(working.data_symbols)

    def shape(value: Value) -> Any:
        return value.shape and tuple(size if symbols_of([size]) <= outer else None for size in value.shape)

    return [Type(value.dtype, shape(value), value.sequence) for value in working.outputs]


def _branches(captured: Sequence[Value], *sources: Graph) -> list[Graph]:
    return [subgraph(g.name, [], captured, lambda *values, g=g: inline(g, values)) for g in sources]


@lowers("control", "onnx.If", reads_sizes=True, any_rank=True, late_types=_if_types)
def branch(
    condition: Value, *arguments: Value, then_branch: Graph, else_branch: Graph, captured: int = 0
) -> Any:
    if is_known(condition):
        return inline(then_branch if number(condition) else else_branch, arguments)
    branches = _branches(arguments, else_branch, then_branch)
    kinds = sorted(({problem.kind for problem in b.problems} for b in branches), key=len)
    if not kinds[0] and kinds[1] and kinds[1] <= {"shape", "internal"}:
        raise Late  # one branch cannot work at these shapes, which is an error only in a run that takes it
    return emit("cond", condition, *filter(_is_passed, arguments), branches=branches)


def _settled(carried: Sequence[Value], first: int, lower_body: Callable[[list[Type]], Graph]) -> Graph:
    """A loop's body, lowered for types of the carried values that hold on every trip.

    The body's outputs from `first` on are their next values. A dim that changes becomes a symbol of the body.
    """
    types, own = [value.type for value in carried], set[Size]()
    empty = {i for i, value in enumerate(carried) if value.sequence and sequences.elements_of(value) == []}

    def widened(taken: Type, given: Value) -> Type:
        if taken.shape is None or given.shape is None or len(taken.shape) != given.rank:
            return Type(taken.dtype, None, taken.sequence)
        kept = [old in own or same(old, new) for old, new in zip(taken.shape, given.shape, strict=True)]
        if taken.sequence:
            return taken if all(kept) else Type(taken.dtype, None, sequence=True)
        fresh = current_builder().fresh_symbol
        shape = tuple(old if keep else fresh("size") for old, keep in zip(taken.shape, kept, strict=True))
        own.update(set(shape) - set(taken.shape))
        return Type(taken.dtype, shape)

    while True:
        body = lower_body(types)
        if len(body.outputs) < first + len(types):
            raise ShapeError(f"the body must give a next value for each of the {len(types)} carried ones")
        wider = list(map(widened, types, body.outputs[first:]))
        if wider == types:  # a list that starts empty has the shape of what the body puts into it
            wider = [_inserted_type(body, first + i, own) if i in empty else t for i, t in enumerate(types)]
            empty.clear()
        if body.problems or wider == types:
            return body
        types = wider


def _inserted_type(body: Graph, output: int, changing: set[Size]) -> Type:
    result = body.outputs[output]
    node = body.producer(result)
    shape = node.inputs[1].shape if node and node.op == "onnx.SequenceInsert" else None
    steady = symbols_of(shape or ()).isdisjoint({*symbols_of(changing), *body.data_symbols})
    return Type(result.dtype, shape if steady else None, sequence=True)


def scan(
    step: Callable[..., Any], carried: Sequence[Value], scanned: Sequence[Value], fixed: Sequence[Value],
    reverse: bool = False,
) -> tuple[Value, ...]:  # fmt: skip
    """Emit a scan over axis 0. `step(*carried, *rows, *fixed)` gives the next carried values, then rows."""
    for value in scanned:
        require_rank(value, "a scanned input", 1)
    rows = [(value.name, Type(value.dtype, value.shape[1:])) for value in scanned]
    names = [value.name for value in carried]
    body = _settled(
        carried, 0, lambda types: subgraph("step", [*zip(names, types, strict=True), *rows], fixed, step)
    )
    counts = {"carried": len(carried), "scanned": len(scanned), "length": scanned[0].shape[0]}
    return emit("scan", *carried, *scanned, *filter(_is_passed, fixed), body=body, reverse=reverse, **counts)


@lowers("control", "onnx.Loop", reads_sizes=True, any_rank=True)
def loop(*inputs: Any, body: Graph, captured: int = 0) -> Any:
    own, fixed = inputs[: len(inputs) - captured], inputs[len(inputs) - captured :]
    (limit, go), carried = (*own, None, None)[:2], own[2:]
    trip_shape, go_shape = (value.shape or () for value in body.inputs[:2])

    def trip(index: Value, *values: Value) -> list[Value]:
        return inline(
            body, [build.reshape(index, trip_shape), build.constant(np.ones(go_shape, bool)), *values]
        )

    def lower_body(types: list[Type]) -> Graph:
        names = [value.name for value in body.inputs[2:]]
        counter = (body.inputs[0].name, Type(DTYPES["i64"], ()))
        return subgraph(body.name, [counter, *zip(names, types, strict=False)], fixed, trip)

    lowered, passed = _settled(carried, 1, lower_body), list(filter(_is_passed, fixed))
    count = _trip_count(limit, [go, lowered.outputs[0]])
    if (
        count is not None
        and not lowered.problems
        and all(map(_is_tensor, (*lowered.inputs, *lowered.outputs)))
    ):
        # A loop that never stops early is a scan, whose stacked results have a known length.
        inputs = (
            *lowered.inputs[1 : 1 + len(carried)],
            lowered.inputs[0],
            *lowered.inputs[1 + len(carried) :],
        )
        step = Graph(lowered.name, inputs, lowered.nodes, lowered.outputs[1:], lowered.raw_constraints)
        trips = emit("iota", size=count)
        return emit(
            "scan", *carried, trips, *passed, body=step, carried=len(carried), scanned=1, length=count
        )
    limit, go = limit or build.sizes(_FOREVER), go or build.constant(True)
    return emit("loop", limit, go, *carried, *passed, body=lowered, carried=len(carried))


def _is_tensor(value: Value) -> bool:
    return value.shape is not None and not value.sequence


def _trip_count(limit: Value | None, conditions: Sequence[Value | None]) -> Size | None:
    if limit is None or _is_passed(limit) or not all(is_known(c) and number(c) for c in conditions if c):
        return None
    (count,) = partial_sizes(limit)
    return maximum(count, 0) if isinstance(count, Dim) or count <= _MAX_COUNTED_TRIPS else None


def _scan_types(node: Node) -> list[Type]:
    body, inputs = node.attrs["body"], [value for value in node.inputs if value.name]
    own = [(value.name, Type(value.dtype, None, value.sequence)) for value in inputs]
    lowered = subgraph(body.name, own, [], lambda *values: inline(body, values))
    return [Type(value.dtype, None) for value in lowered.outputs]


@lowers("control", "onnx.Scan", reads_sizes=True, late_types=_scan_types)
def scan_op(*inputs: Any, opset: int, captured: int = 0, directions: Ints = (), **attrs: Any) -> Any:
    own, fixed = inputs[: len(inputs) - captured], inputs[len(inputs) - captured :]
    if opset >= 9:
        return _scan(own, fixed, **attrs)
    if own[0] is not None:
        raise UnsupportedError("sequence_lens of opset 8 is not supported. Export with a later opset")
    count = len(own) - 1  # at opset 8, everything has a batch axis in front

    def example(*values: Value) -> list[Value]:
        return _scan(values[:count], values[count:], scan_input_directions=directions, **attrs)

    return scan(example, [], own[1:], fixed)


def _scan(
    inputs: Sequence[Value], fixed: Sequence[Value], *, body: Graph, num_scan_inputs: int,
    scan_input_axes: Ints = (), scan_input_directions: Ints = (), scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Value]:  # fmt: skip
    def entry(entries: Ints, index: int) -> int:
        return entries[index] if entries else 0

    def ordered(x: Value, backwards: int) -> Value:
        return flip(x, 0) if backwards else x

    carried = inputs[: len(inputs) - num_scan_inputs]
    tables = [
        ordered(build.move_axis(x, entry(scan_input_axes, i), 0), entry(scan_input_directions, i))
        for i, x in enumerate(inputs[len(carried) :])
    ]
    results = scan(lambda *values: inline(body, values), carried, tables, fixed)
    stacked = [ordered(y, entry(scan_output_directions, i)) for i, y in enumerate(results[len(carried) :])]
    moved = [
        build.move_axis(y, 0, axis) if (axis := entry(scan_output_axes, i)) else y
        for i, y in enumerate(stacked)
    ]
    return [*results[: len(carried)], *moved]


@lowers("control", "onnx.SequenceMap", reads_sizes=True, any_rank=True)
def sequence_map(*inputs: Value, body: Graph, captured: int = 0) -> Any:
    """A loop that carries the result lists. Their dtypes come from lowering the body once on its own."""

    def results(index: Value, *values: Value) -> list[Value]:
        mapped = len(values) - captured
        return inline(
            body, [sequences.at(v, index) if v.sequence and i < mapped else v for i, v in enumerate(values)]
        )

    counter = ("index", Type(DTYPES["i64"], ()))
    trial = subgraph(body.name, [counter], inputs, results)
    if trial.problems:
        raise ShapeError(f"its body fails.\n{trial.problems[0].message}")
    lists = [sequences.empty(dtype=helper.np_dtype_to_tensor_dtype(value.dtype)) for value in trial.outputs]

    def trip(index: Value, *values: Value) -> list[Value]:
        grown = map(sequences.insert, values[: len(lists)], results(index, *values[len(lists) :]))
        return [build.constant(True), *grown]

    lowered = subgraph(body.name, [counter, *((value.name, value.type) for value in lists)], inputs, trip)
    limit, go = sequences.length(inputs[0]), build.constant(True)
    return emit("loop", limit, go, *lists, *filter(_is_passed, inputs), body=lowered, carried=len(lists))
