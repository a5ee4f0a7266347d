"""Ops that read or write at indices, and ops that give indices."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.tf_common.dialect import lowers, number
from nnkit.formats.tf_common.movement import shape_operand
from nnkit.ir import Late, Value, axis_from_front, emit
from nnkit.ops import build, partial_sizes, static_sizes
from nnkit.shapes import product

indexing = functools.partial(lowers, "indexing")


@indexing("tf.Gather tflite.GATHER")
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Any:
    shared = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    axis = axis_from_front(axis, x.rank)
    if not shared:
        return emit("gather", x, indices, axis=axis)
    if shared > min(axis, indices.rank):
        raise ShapeError(f"batch_dims is {shared}, which is past the axis {axis} or the indices' rank")
    own = indices.shape[shared:]
    rows = build.reshape(build.cast(indices, np.int64), (*indices.shape[:shared], product(own), 1))
    found = emit("gather_nd", build.move_axis(x, axis, shared), rows, batch_dims=shared)
    return build.reshape(build.move_axis(found, shared, axis), (*x.shape[:axis], *own, *x.shape[axis + 1 :]))


@indexing("tf.GatherV2")
def gather_v2(x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Any:
    return gather(x, indices, axis=number(axis), batch_dims=batch_dims)


indexing("tf.GatherNd tflite.GATHER_ND")(lambda x, indices: emit("gather_nd", x, indices))
indexing("tf.TensorScatterUpdate")(lambda x, indices, updates: emit("scatter_nd", x, indices, updates))
indexing("tf.Where tflite.WHERE")(lambda x: build.transpose(emit("nonzero", x), (1, 0)))


@indexing("tf.ScatterNd tflite.SCATTER_ND")
def scatter_nd(indices: Value, updates: Value, shape: Value) -> Any:
    return emit(
        "scatter_nd", build.full(shape_operand(shape), 0, updates.dtype), indices, updates, combine="add"
    )


@indexing("tf.OneHot tflite.ONE_HOT")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    classes = emit("iota", size=static_sizes(depth)[0])
    hot = emit("equal", build.unsqueeze(build.cast(indices, np.int64), -1), classes)
    return build.move_axis(emit("where", hot, on, off), -1, axis)


@indexing("tf.ReverseSequence tflite.REVERSE_SEQUENCE")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Any:
    """Each sequence is reversed up to its length."""

    def along(vector: Value, axis: int) -> Value:
        return build.reshape(vector, [x.shape[axis] if other == axis else 1 for other in range(x.rank)])

    at, ends = (
        along(emit("iota", size=x.shape[seq_dim]), seq_dim),
        along(build.cast(lengths, np.int64), batch_dim),
    )
    return emit(
        "gather_elements",
        x,
        build.broadcast(emit("where", at < ends, ends - 1 - at, at), x.shape),
        axis=seq_dim,
    )


@lowers("reduction", "tf.TopKV2 tflite.TOPK_V2")
def top_k(x: Value, k: Value, *, index_type: Any = np.int32) -> tuple[Value, Value]:
    (count,) = partial_sizes(k)
    if count is None:
        raise Late(*[(*x.shape[:-1], None)] * 2)
    values, indices = emit("top_k", x, k=count, axis=-1)
    return values, build.cast(indices, index_type)
