"""Ops that read or write at indices, and ops that give indices."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.checks import from_the_front, no_less_than
from nnkit.formats.dialects import lowers
from nnkit.formats.tensorflow.dialect import number
from nnkit.formats.tensorflow.shared_ops.movement import shape_operand
from nnkit.ir import Late, Value, axis_from_front, emit
from nnkit.ops import build, partial_sizes, static_sizes
from nnkit.shapes import minimum, product, require_same_shape

indexing = functools.partial(lowers, "indexing", keeps_codes=True)


@indexing("tf.Gather tflite.GATHER", ignores="validate_indices")
def gather(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Any:
    shared = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    axis, indices = axis_from_front(axis, x.rank), from_the_front(indices)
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


indexing("tf.Where tflite.WHERE")(lambda x: build.transpose(emit("nonzero", x), (1, 0)))


def _with_spare_cells(x: Value, indices: Value) -> tuple[Value, Value]:
    """`x` with a zero after each indexed axis, and indices that point there if they are out of range."""
    depth = indices.shape[-1]
    if type(depth) is not int:
        raise Late
    ends = build.sizes(x.shape[:depth], indices.dtype)
    wider = emit("pad", x, pads=[(0, int(axis < depth)) for axis in range(x.rank)])
    return wider, emit("where", (indices >= 0) & (indices < ends), indices, ends)


@indexing("tf.GatherNd tflite.GATHER_ND")
def gather_nd(x: Value, indices: Value, *, bad_indices_policy: str = "") -> Any:
    if bad_indices_policy == "IGNORE":
        return emit("gather_nd", *_with_spare_cells(x, indices))
    return emit("gather_nd", x, from_the_front(indices))


@indexing("tf.TensorScatterUpdate")
def scatter_into(
    x: Value, indices: Value, updates: Value, combine: str = "set", *, bad_indices_policy: str = ""
) -> Any:
    if bad_indices_policy != "IGNORE":
        return emit("scatter_nd", x, from_the_front(indices), updates, combine=combine)
    wider = emit("scatter_nd", *_with_spare_cells(x, indices), updates, combine=combine)
    return emit("pad", wider, pads=[(0, old - new) for old, new in zip(x.shape, wider.shape, strict=True)])


@indexing("tf.ScatterNd tflite.SCATTER_ND")
def scatter_nd(indices: Value, updates: Value, shape: Value, *, bad_indices_policy: str = "") -> Any:
    zeros = build.full(shape_operand(shape), 0, updates.dtype)
    return scatter_into(zeros, indices, updates, "add", bad_indices_policy=bad_indices_policy)


@indexing("tf.SparseToDense tflite.SPARSE_TO_DENSE", ignores="validate_indices")
def sparse_to_dense(indices: Value, shape: Value, values: Value, default: Value) -> Any:
    dense = build.broadcast(build.reshape(default, ()), shape_operand(shape))
    rows = indices if indices.rank == 2 else build.reshape(indices, (indices.size, 1))
    return scatter_into(dense, rows, build.broadcast(values, rows.shape[:1]))


@indexing("tflite.MATRIX_SET_DIAG")
def set_diagonal(x: Value, diagonal: Value) -> Any:
    rows, columns = x.shape[-2:]
    wanted = (*x.shape[:-2], minimum(rows, columns))
    require_same_shape(diagonal.shape, wanted, "there must be one element for each cell of the diagonal")
    by_row = emit("pad", diagonal, pads=[*[(0, 0)] * (x.rank - 2), (0, rows - wanted[-1])])
    on_it = emit("equal", build.unsqueeze(emit("iota", size=rows), 1), emit("iota", size=columns))
    return emit("where", on_it, build.unsqueeze(by_row, -1), x)


@indexing("tf.MatrixDiag tflite.MATRIX_DIAG")
def diagonal_matrix(diagonal: Value) -> Any:
    return set_diagonal(build.full((*diagonal.shape, diagonal.shape[-1]), 0, diagonal.dtype), diagonal)


@indexing("tf.OneHot tflite.ONE_HOT")
def one_hot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    classes = emit("iota", size=static_sizes(depth)[0])
    hot = emit("equal", build.unsqueeze(build.cast(indices, np.int64), -1), classes)
    return build.move_axis(emit("where", hot, on, off), -1, axis)


@indexing("tflite.REVERSE_SEQUENCE")
def reverse_sequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Any:
    """Each sequence is reversed up to its length."""

    def along(vector: Value, axis: int) -> Value:
        return build.reshape(vector, [x.shape[axis] if other == axis else 1 for other in range(x.rank)])

    at = along(emit("iota", size=x.shape[seq_dim]), seq_dim)
    ends = along(build.cast(lengths, np.int64), batch_dim)
    sources = build.broadcast(emit("where", at < ends, ends - 1 - at, at), x.shape)
    return emit("gather_elements", x, sources, axis=seq_dim)


@indexing("tf.ReverseSequence")
def reverse_checked(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Any:
    lengths = no_less_than(lengths, 0, "the length of a sequence cannot be negative")
    return reverse_sequence(x, lengths, seq_dim=seq_dim, batch_dim=batch_dim)


@lowers("reduction", "tf.TopKV2 tflite.TOPK_V2", ignores="sorted", keeps_codes=True)
def top_k(x: Value, k: Value, *, index_type: Any = np.int32) -> tuple[Value, Value]:
    (count,) = partial_sizes(k)
    if count is None:
        raise Late(*[(*x.shape[:-1], None)] * 2)
    values, indices = emit("top_k", x, k=count, axis=-1)
    return values, build.cast(indices, index_type)
