"""Ops that read or write at indices, or choose elements by a condition."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import (
    if_late,
    ints,
    lengths_up_to,
    never_negative,
    number,
    origin_of,
)
from nnkit.formats.onnx.ops.sources import positions
from nnkit.ir import DTYPES, Value, axis_from_front, current_builder, emit, is_float
from nnkit.ops import build
from nnkit.ops.define import require_choice, require_rank

_FAR = 2**62  # beyond any axis, and yet no sum with a position overflows

lowers("indexing", "onnx.Gather")(lambda x, indices, *, axis=0: emit("gather", x, indices, axis=axis))
lowers("indexing", "onnx.GatherElements")(
    lambda x, indices, *, axis=0: emit("gather_elements", x, indices, axis=axis)
)


@lowers("indexing", "onnx.GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Any:
    return emit("gather_nd", x, indices, batch_dims=batch_dims)


@lowers("indexing", "onnx.Scatter")
@lowers("indexing", "onnx.ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Any:
    return _scatter("scatter_elements", x, indices, updates, reduction, axis=axis)


@lowers("indexing", "onnx.ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Any:
    require_rank(indices, "the indices", 1)
    if indices.shape[-1] == 0:  # an index without coordinates stands for the whole tensor
        zeros = build.full((*indices.shape[:-1], 1), 0, np.int64)
        return build.squeeze(scatter_nd(build.unsqueeze(x, 0), zeros, updates, reduction=reduction), 0)
    return _scatter("scatter_nd", x, indices, updates, reduction)


def _scatter(op: str, x: Value, indices: Value, updates: Value, reduction: str, **attrs: Any) -> Any:
    if reduction != "mean":
        return emit(op, x, indices, updates, combine="set" if reduction == "none" else reduction, **attrs)

    def total(start: Value, terms: Value) -> Any:
        return emit(op, start, indices, terms, combine="add", **attrs)

    wide = DTYPES["f64" if is_float(x.dtype) else "u64" if x.dtype.kind == "u" else "i64"]
    sums = total(build.cast(x, wide), build.cast(updates, wide))
    counts = total(build.full(x.shape, 1, wide), build.full(updates.shape, 1, wide))
    sums = sums if is_float(wide) else sums - emit("mod", sums, counts)  # integers round down
    return build.cast(sums / counts, x.dtype)


@lowers("indexing", "onnx.TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Any:
    require_choice(mode, "the mode", ("linear", "circular"))
    axis = axis_from_front(axis, cache.rank)
    rows = positions(update.shape[axis], axis - cache.rank)
    if write_indices is not None:
        rows = rows + build.unsqueeze(write_indices, *range(1, cache.rank))
    rows = emit("mod", rows, cache.shape[axis]) if mode == "circular" else never_negative(rows)
    return emit("scatter_elements", cache, build.broadcast(rows, update.shape), update, axis=axis)


@lowers("indexing", "onnx.NonZero")
def nonzero(x: Value) -> Any:
    """Exporters ask again at each use of a mask. Sharing the answer shares the symbol for its length."""
    mask = origin_of(x)[0]
    for node in current_builder().consumers(mask):
        if node.op == "nonzero":
            return node.output
    return emit("nonzero", mask if mask.rank else build.reshape(mask, (1,)))


@lowers("indexing", "onnx.Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Any:
    require_rank(condition, "the condition", 1, 1)
    chosen = build.squeeze(nonzero(condition), 0)
    return emit("gather", build.reshape(x, (x.size,)) if axis is None else x, chosen, axis=axis or 0)


@lowers("indexing", "onnx.OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Any:
    axis = axis_from_front(axis, indices.rank + 1)
    with if_late((*indices.shape[:axis], None, *indices.shape[axis:])):
        (classes,) = [int(number(depth))] if is_float(depth.dtype) else ints(depth)
    wanted = build.unsqueeze(build.cast(indices, np.int64), axis)
    wanted = emit("where", wanted < 0, wanted + classes, wanted)
    off, on = emit("split", values, axis=0, sizes=(1, 1))
    return emit("where", emit("equal", wanted, positions(classes, axis - wanted.rank)), on, off)


@lowers("indexing", "onnx.Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Any:
    require_rank(x, "the input", 2)
    diagonal, columns = positions(x.shape[-2], -2), positions(x.shape[-1])
    diagonal = diagonal if k is None else diagonal + emit("clip", build.reshape(k, ()), low=-_FAR, high=_FAR)
    return emit("where", columns >= diagonal if upper else columns <= diagonal, x, 0)


@lowers("indexing", "onnx.ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    require_rank(x, "the input", 2)
    require_choice((batch_axis, time_axis), "the batch and time axes", ((0, 1), (1, 0)))
    steps = positions(x.shape[time_axis], time_axis - x.rank)
    lengths = lengths_up_to(x.shape[time_axis], build.cast(lengths, np.int64))
    ends = build.reshape(lengths, (x.shape[batch_axis], *(1,) * (x.rank - batch_axis - 1)))
    sources = emit("where", steps < ends, ends - 1 - steps, steps)
    return emit("gather_elements", x, build.broadcast(sources, x.shape), axis=time_axis)
