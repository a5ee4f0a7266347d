"""Ops that put rows into groups, by their ids or by their values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nnkit.formats.checks import checked, from_the_front
from nnkit.formats.dialects import holds_dims, lowers
from nnkit.formats.tensorflow.dialect import numbers
from nnkit.formats.tensorflow.shared_ops.movement import element
from nnkit.ir import DType, Late, Value, emit, is_integer
from nnkit.ops import build, partial_sizes
from nnkit.ops.define import require_rank
from nnkit.shapes import Size


def _start_of(combine: str, dtype: DType) -> Any:
    """What an empty group gives. The extremes are finite, even for floats."""
    limits = np.iinfo(dtype) if is_integer(dtype) else np.finfo(dtype)
    return {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[combine]


def grouped(x: Value, ids: Value, count: Size, combine: str = "add") -> Any:
    """Row `i` of the result combines the rows of `x` whose id is `i`."""
    start = build.full((count, *x.shape[ids.rank :]), _start_of(combine, x.dtype), x.dtype)
    return emit("scatter_nd", start, build.unsqueeze(ids, -1), x, combine=combine)


def _unsorted(combine: str, x: Value, ids: Value, segments: Value) -> Value:
    """Rows with a negative id are left out: they go to a spare group at the end."""
    (count,) = partial_sizes(segments)
    if count is None:
        raise Late((None, *x.shape[ids.rank :]))
    ids = checked(ids, ids < count, "an id must be less than the number of segments. Check the feeds.")
    return build.slice_axis(grouped(x, emit("maximum", ids, -1), count + 1, combine), 0, 0, count)


for _name, _combine in (("Sum", "add"), ("Prod", "mul"), ("Max", "max"), ("Min", "min")):
    _names = f"tf.UnsortedSegment{_name} tflite.UNSORTED_SEGMENT_{_name.upper()}"
    lowers("reduction", _names)(functools.partial(_unsorted, _combine))


@lowers("reduction", "tf.SegmentSum tflite.SEGMENT_SUM")
def segment_sum(x: Value, ids: Value) -> Any:
    """The ids are sorted, so the last tells the number of segments."""
    require_rank(ids, "the ids", 1, 1)
    in_order = build.slice_axis(ids, 0, stop=-1) <= build.slice_axis(ids, 0, 1)
    if ids.is_constant or (ids.contents is not None and not holds_dims(ids)):
        count = max(numbers(ids), default=-1) + 1
    else:
        last = element(emit("pad", ids, pads=[(1, 0)], value=-1), -1)
        count = emit("range", 0, last + 1, 1).shape[0]
    ids = checked(from_the_front(ids), in_order, "the ids of segments must be sorted. Check the feeds.")
    return grouped(x, ids, count)


@lowers("indexing", "tf.Unique tflite.UNIQUE", keeps_codes=True)
def unique(x: Value, *, out_idx: Any = np.int32, idx_out_type: Any = None) -> tuple[Value, Value]:
    """The values in the order in which they first appear, and each element's place among them."""
    require_rank(x, "the input", 1, 1)
    count = x.shape[0]

    def numbered(starts: Value) -> Any:
        return emit("cumulative", build.cast(starts, np.int64), axis=0) - 1

    places, (ranked, order) = emit("iota", size=count), emit("top_k", x, k=count, axis=0)
    previous = emit("gather", ranked, places - 1, axis=0)
    runs = numbered((places < 1) | ~emit("equal", ranked, previous))
    first_of_run = emit("gather", grouped(order, runs, count, "min"), runs, axis=0)
    firsts = grouped(first_of_run, order, count)
    is_first = emit("equal", firsts, places)
    values = emit("gather", x, build.squeeze(emit("nonzero", is_first), 0), axis=0)
    return values, build.cast(emit("gather", numbered(is_first), firsts, axis=0), idx_out_type or out_idx)
