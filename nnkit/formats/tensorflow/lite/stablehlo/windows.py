"""Reading and writing windows whose starts are data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.formats.tensorflow.lite import float_ops
from nnkit.formats.tensorflow.lite.stablehlo.bodies import combiner_in
from nnkit.formats.tensorflow.lite.stablehlo.plain import along, stablehlo
from nnkit.formats.tensorflow.shared_ops.indexing import scatter_into
from nnkit.formats.tensorflow.shared_ops.movement import element, run_from
from nnkit.ir import Graph, Value, emit
from nnkit.ops import build
from nnkit.shapes import Size, broadcast_shapes


def _clamped(start: Value, last: Size) -> Any:
    return emit("minimum", emit("maximum", build.cast(start, np.int64), 0), last)


@stablehlo("indexing", "DYNAMIC_SLICE", keeps_codes=True)
def dynamic_slice(x: Value, *starts: Value, slice_sizes: Sequence[int]) -> Value:
    for axis, (start, length) in enumerate(zip(starts, slice_sizes, strict=True)):
        x = emit("gather", x, run_from(_clamped(start, x.shape[axis] - length), length), axis=axis)
    return x


@stablehlo("indexing", "DYNAMIC_UPDATE_SLICE", keeps_codes=True)
def dynamic_update_slice(x: Value, update: Value, *starts: Value) -> Any:
    return float_ops.dynamic_update_slice(x, update, build.stack(starts, 0)) if starts else update


def _cells(
    indices: Value, vector_axis: int, indexed: Sequence[int], sizes: Sequence[Size], gone: Sequence[int],
    window_axes: Sequence[int], adjusted: Any,
) -> Value:  # fmt: skip
    """For each element of some windows, its coordinates in their tensor, along a last axis.

    `indices` holds the starts on the `indexed` axes. A window has `sizes`, and lies on `window_axes` of the
    result without the axes that are `gone`. The result's other axes are those of the indices.
    """
    indices = build.unsqueeze(indices, -1) if vector_axis == indices.rank else indices
    kept = [axis for axis in range(len(sizes)) if axis not in gone]
    batch = [size for axis, size in enumerate(indices.shape) if axis != vector_axis]
    rank = len(batch) + len(kept)
    batch_axes, columns = [axis for axis in range(rank) if axis not in window_axes], []
    grid = along(build.full(batch, 0, np.int64), batch_axes, rank)
    for axis, size in enumerate(sizes):
        column = grid
        if axis in indexed:
            start = build.cast(element(indices, indexed.index(axis), vector_axis), np.int64)
            column = along(adjusted(axis, start), batch_axes, rank)
        if axis in kept:
            column = column + along(emit("iota", size=size), [window_axes[kept.index(axis)]], rank)
        columns.append(column)
    shape = broadcast_shapes(*(column.shape for column in columns))
    return build.stack([build.broadcast(column, shape) for column in columns], -1)


@stablehlo("indexing", "GATHER", ignores="indices_are_sorted", keeps_codes=True)
def gather(
    x: Value, indices: Value, *, offset_dims: Any, collapsed_slice_dims: Any, start_index_map: Any,
    index_vector_dim: int, slice_sizes: Any,
) -> Any:  # fmt: skip
    """A window that would stick out is moved inside."""

    def inside(axis: int, start: Value) -> Any:
        return _clamped(start, x.shape[axis] - slice_sizes[axis])

    layout = start_index_map, slice_sizes, collapsed_slice_dims, offset_dims
    return emit("gather_nd", x, _cells(indices, index_vector_dim, *layout, inside))


@stablehlo("indexing", "SCATTER", ignores="indices_are_sorted unique_indices", keeps_codes=True)
def scatter(
    x: Value, indices: Value, updates: Value, *others: Value, update_window_dims: Any,
    inserted_window_dims: Any, scatter_dims_to_operand_dims: Any, index_vector_dim: int, body: Graph,
) -> Any:  # fmt: skip
    """An element that would land outside is dropped."""
    replaces = body.outputs == body.inputs[1:]
    combine = "set" if replaces else combiner_in(body, x)
    window = (updates.shape[axis] for axis in update_window_dims)
    sizes = [1 if axis in inserted_window_dims else next(window) for axis in range(x.rank)]
    layout = scatter_dims_to_operand_dims, sizes, inserted_window_dims, update_window_dims
    cells = _cells(indices, index_vector_dim, *layout, lambda axis, start: start)
    return scatter_into(x, cells, updates, combine, bad_indices_policy="IGNORE")
