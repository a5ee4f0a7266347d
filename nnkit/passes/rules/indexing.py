"""Gathers and scatters whose indices only count, as exporters write for `x[i, j]` and `x[..., 0] = v`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnkit.ir import Node, Value
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.matching import made_by
from nnkit.passes.rules.slices import Spans, sliced
from nnkit.shapes import Size, at_least, known, product, same

rule = family("indexing")


@dataclass(frozen=True)
class _Count:
    """A tensor whose elements, in order, are `start`, `start + 1` and so on, `length` of them.

    Each comes `repeats` times in a row, and the whole count starts again until the tensor is full.
    """

    start: Size
    length: Size = 1
    repeats: Size = 1


def _count(graph: Neighbourhood, value: Value, depth: int = 4) -> _Count | None:
    if value.is_constant:
        flat = value.data.ravel()
        if not flat.size or flat.size > 1 << 16:
            return None
        length, repeats = int(flat.max()) - int(flat[0]) + 1, int(np.argmax(flat != flat[0])) or 1
        pattern = int(flat[0]) + np.arange(flat.size) // repeats % min(length, flat.size)
        whole = flat.size % (length * repeats) == 0 and np.array_equal(flat, pattern)
        return _Count(int(flat[0]), length, repeats) if whole else None
    node = graph.producer(value) if depth else None
    if node and node.op == "iota" and node.attrs["step"] == 1 and value.dtype.itemsize >= 4:
        return _Count(node.attrs["start"], node.attrs["size"])
    if node is None or node.op not in ("reshape", "broadcast") or node.inputs[0].shape is None:
        return None
    (x,), inner = node.inputs, _count(graph, node.inputs[0], depth - 1)
    if inner is None or node.op == "reshape" or inner.length == 1:
        return inner
    for axis in range(-x.rank, 0):  # a broadcast keeps a count that runs along one axis
        along = same(x.shape[axis], inner.length) and same(product(x.shape[axis:][1:]), inner.repeats)
        if along and same(value.shape[axis], inner.length):
            return _Count(inner.start, inner.length, product(value.shape[axis:][1:]))
    return None


def _block(graph: Neighbourhood, x: Value, columns: dict[int, Value], cells: Size) -> Spans | Declined:
    """The block of `x` that `cells` coordinates visit, if they visit each cell once and in order."""
    block: Spans = {}
    visited: Size = 1
    for axis, column in reversed(columns.items()):
        count, size = _count(graph, column), x.shape[axis]
        if count is None or not (count.length == 1 or same(count.repeats, visited)):
            return Declined(f"{column.name!r} does not just count along axis {axis} of {x!r}")
        start = count.start + size if known(at_least(-1, count.start + count.length - 1)) else count.start
        if not (known(at_least(start, 0)) and known(at_least(size, start + count.length))):
            return Declined(f"{column.name!r} may reach past axis {axis} of {x!r}")
        if not same(count.length, size):
            block[axis] = start, start + count.length, 1
        visited *= count.length
    return block if same(visited, cells) else Declined(f"the indices visit cells of {x!r} more than once")


def _block_of_coordinates(graph: Neighbourhood, x: Value, indices: Value) -> Spans | Declined:
    depth, cells = indices.shape[-1], product(indices.shape[:-1])
    if indices.is_constant:
        columns = [Value.constant(indices.name, indices.data[..., axis]) for axis in range(depth)]
    elif depth == 1:
        columns = [indices]
    elif isinstance(concat := made_by(graph, indices, "concat"), Declined):
        return concat
    elif concat.attrs["axis"] == indices.rank - 1 and all(part.shape[-1] == 1 for part in concat.inputs):
        columns = list(concat.inputs)
    else:
        return Declined(f"{concat.name!r} does not join one coordinate per axis")
    return _block(graph, x, dict(enumerate(columns)), cells)


@rule(
    "gather", "gather_nd",
    example="(x: f32[n, 3]) { i = iota(size=n); a = gather(x, i, axis=0); y = exp(a) }",
)  # fmt: skip
def gather_as_slice(graph: Neighbourhood, node: Node) -> Answer:
    """A gather whose indices count through a block is a slice, or only a reshape."""
    x, indices = node.inputs
    if node.op == "gather":
        block = _block(graph, x, {node.attrs["axis"]: indices}, indices.size)
    elif node.attrs["batch_dims"]:
        return Declined("it has batch axes")
    else:
        block = _block_of_coordinates(graph, x, indices)
    if isinstance(block, Declined):
        return block
    if block and indices.is_constant and node.output.rank != x.rank:
        return Declined("a slice and a reshape would be two nodes for one")
    return build.reshape(sliced(x, block), node.output.shape)


@rule(
    "scatter_nd",
    example="""(x: f32[n, 4], v: f32[n]) { i = iota(size=n); rows = reshape(i, shape=(n, 1))
        three: i64[] = const 3; columns = broadcast(three, shape=(n, 1)); at = concat(rows, columns, axis=1)
        y = scatter_nd(x, at, v) }""",
)
def scatter_as_concat(graph: Neighbourhood, node: Node) -> Answer:
    """A scatter that overwrites one end of an axis joins the updates to a slice of the rest."""
    x, indices, updates = node.inputs
    if node.attrs["combine"] != "set":
        return Declined(f"it combines by {node.attrs['combine']}")
    if isinstance(block := _block_of_coordinates(graph, x, indices), Declined):
        return block
    if not block:
        return build.reshape(updates, x.shape)
    (axis, (start, stop, _)), *others = block.items()
    at_front, at_back = same(start, 0), same(stop, x.shape[axis])
    if others or not (at_front or at_back):
        return Declined(f"what it overwrites is not at one end of one axis of {x!r}")
    new = build.reshape(updates, (*x.shape[:axis], stop - start, *x.shape[axis + 1 :]))
    parts = [new, build.slice_axis(x, axis, stop)] if at_front else [build.slice_axis(x, axis, 0, start), new]
    return build.concat(parts, axis)
