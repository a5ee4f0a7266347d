"""Control flow. An ONNX subgraph reads outer tensors by name, so only what changes is passed in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.formats.onnx.export.calls import Block, Tensor
from nnkit.formats.onnx.export.dtypes import onnx_dtype
from nnkit.formats.onnx.export.movement import never_zero
from nnkit.formats.onnx.export.writer import Writer, exports
from nnkit.ir import DTYPES, Graph, Node, Type, Value
from nnkit.ops.build import cast

_TRIP, _FLAG = Type(DTYPES["i64"], ()), Type(DTYPES["bool"], ())


def _scalar(w: Writer, value: Value, tensor: Tensor | None = None) -> Tensor:
    tensor = tensor or w.tensor(value)
    return tensor if value.shape == () else w.add("Reshape", tensor, w.dims.vector([]))


@exports("cond")
def _cond(w: Writer, node: Node) -> Any:
    index, *arguments = map(w.tensor, node.inputs)
    branches, types = node.attrs["branches"], [value.type for value in node.outputs]

    def block(outer: Writer, branch: Graph) -> Block:
        inner = Writer(branch, w.opset, outer)
        return inner.finish(inner.run(arguments), [value.type for value in branch.outputs])

    def choose(outer: Writer, first: int) -> list[Tensor]:
        """Branch `first`, unless the index is beyond it."""
        if first + 2 < len(branches):
            inner = Writer(Graph("later_branches", (), (), ()), w.opset, outer)
            later = inner.finish(choose(inner, first + 1), types)
        else:
            later = block(outer, branches[-1])
        beyond = index
        if first or node.inputs[0].dtype != bool:
            wide = (
                index
                if node.inputs[0].dtype == np.int64
                else outer.add("Cast", index, to=onnx_dtype(_TRIP.dtype))
            )
            beyond = outer.add("Greater", wide, outer.dims.scalar(first))
        return outer.add_many(
            len(types), "If", beyond, then_branch=later, else_branch=block(outer, branches[first])
        )

    return choose(w, 0)


def _loop_inputs(inner: Writer, carried: Sequence[Value]) -> list[Tensor]:
    ends = [("trip", _TRIP), ("go", _FLAG), *((value.name, value.type) for value in carried)]
    return [inner.input(name, type_) for name, type_ in ends]


@exports("loop")
def _loop(w: Writer, node: Node) -> Any:
    (limit, go, *_), body, carried = node.inputs, node.attrs["body"], node.attrs["carried"]
    arguments = [w.tensor(value) for value in node.inputs[2:]]
    start = _scalar(w, cast(limit, np.int64)), _scalar(w, go)
    inner = Writer(body, w.opset, w)
    trip, _, *state = _loop_inputs(inner, body.inputs[1 : 1 + carried])
    if body.inputs[0].dtype != np.int64:
        trip = inner.add("Cast", trip, to=onnx_dtype(body.inputs[0].dtype))
    more, *results = inner.run([trip, *state, *arguments[carried:]])
    types = [_FLAG, *(value.type for value in body.outputs[1:])]
    block = inner.finish([_scalar(inner, body.outputs[0], more), *results], types)
    return w.add_many(len(results), "Loop", *start, *arguments[:carried], body=block)


@exports("scan")
def _scan(w: Writer, node: Node) -> Any:
    """As a Loop, because ONNX's Scan needs a table to scan and at least one row in it."""
    body, carried, scanned, length = map(node.attrs.__getitem__, ("body", "carried", "scanned", "length"))
    arguments, trips = [w.tensor(value) for value in node.inputs], w.dims.scalar(length)
    inner = Writer(body, w.opset, w)
    trip, go, *state = _loop_inputs(inner, body.inputs[:carried])
    index = inner.add("Sub", inner.dims.scalar(-1), trip) if node.attrs["reverse"] else trip
    rows = [inner.add("Gather", table, index) for table in arguments[carried : carried + scanned]]
    results = inner.run([*state, *rows, *arguments[carried + scanned :]])
    block = inner.finish([go, *results], [_FLAG, *(value.type for value in body.outputs)])
    outputs = w.add_many(len(results), "Loop", trips, np.True_, *arguments[:carried], body=block)
    for i, value in list(enumerate(node.outputs))[carried:]:
        if not never_zero([length]) and w.opset >= 14 and value.shape and not node.defines:
            # With no trips, a runtime can only guess the shape of a row.
            outputs[i] = w.add("Reshape", outputs[i], w.dims.vector(value.shape), allowzero=1)
        if node.attrs["reverse"]:
            outputs[i] = w.add("Slice", outputs[i], *(w.dims.vector([n]) for n in (-1, -(2**63), 0, -1)))
    return outputs
