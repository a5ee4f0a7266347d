"""Ops that rearrange elements, and ops that make tensors out of sizes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.checks import checked, from_the_front, no_less_than
from nnkit.formats.dialects import lowers
from nnkit.formats.tensorflow.dialect import number, numbers
from nnkit.ir import Late, Quantization, Value, axis_from_front, emit, is_integer
from nnkit.ops import build, partial_sizes, static_sizes
from nnkit.shapes import (
    Size,
    at_least,
    broadcast_shapes,
    ceil_div,
    equal,
    known,
    maximum,
    require,
    require_at_least,
    require_equal,
    slice_span,
)

_TOWARD_THE_LIMIT = "a range must step toward its limit"

movement = functools.partial(lowers, "movement", keeps_codes=True)
shape_op = functools.partial(lowers, "shape", keeps_codes=True)


def transposed(x: Value, perm: Sequence[int]) -> Value:
    """A transpose that is done at once for weights, so that they stay constants."""
    if not x.is_constant:
        return build.transpose(x, perm)
    result = build.constant(x.data.transpose(perm), name=f"{x.name}/transposed")
    if note := x.annotation(Quantization):
        axis = None if note.axis is None else list(perm).index(note.axis)
        result = result.annotated(dataclasses.replace(note, axis=axis))
    return result


def zero_of(x: Value) -> int:
    """The element that stands for 0, which in a quantised tensor is its zero point."""
    note = x.annotation(Quantization)
    return note.zero_point[0] if note else 0


def shape_operand(shape: Value) -> list[Size]:
    """An operand that is the result's shape. If part of it is data, the rest is still told."""
    sizes = partial_sizes(shape)
    if None in sizes:
        raise Late([None if size == -1 else size for size in sizes])
    return sizes


def pairs(value: Value) -> list[tuple[Size, Size]]:
    """The cells to pad or crop, before and after each axis."""
    flat = static_sizes(value)
    for amount in flat:
        require_at_least(amount, 0, "the cells to pad or crop cannot be negative")
    return list(zip(flat[::2], flat[1::2], strict=True))


@movement("tf.Reshape")
def reshape(x: Value, shape: Value) -> Value:
    return build.reshape(x, shape_operand(shape))


@movement("tf.Squeeze tflite.SQUEEZE")
def squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    if squeeze_dims:
        return build.squeeze(x, *squeeze_dims)
    ones = [known(equal(size, 1)) for size in x.shape]
    if None in ones:
        raise Late
    return build.squeeze(x, *(axis for axis, is_one in enumerate(ones) if is_one))


@movement("tf.ExpandDims tflite.EXPAND_DIMS")
def expand_dims(x: Value, axis: Value) -> Value:
    if x.is_constant:
        return build.constant(np.expand_dims(x.data, number(axis)))
    return build.unsqueeze(x, number(axis))


@movement("tf.Transpose tflite.TRANSPOSE")
def transpose(x: Value, perm: Value) -> Value:
    return transposed(x, [axis_from_front(axis, x.rank) for axis in numbers(perm)])


@movement("tf.Pack tflite.PACK", ignores="values_count")
def pack(*parts: Value, axis: int = 0) -> Value:
    return build.stack(parts, axis)


@movement("tf.Unpack tflite.UNPACK")
def unpack(x: Value, *, num: int, axis: int = 0) -> list[Value]:
    require_equal(x.shape[axis_from_front(axis, x.rank)], num, "the axis must hold one element per result")
    return [build.squeeze(part, axis) for part in emit("split", x, axis=axis, sizes=[1] * num)]


def split_evenly(axis: Value, x: Value, count: int) -> Any:
    size = x.shape[axis_from_front(number(axis), x.rank)]
    require(
        "the axis must split into equal parts", equal(size % count, 0), got=f"{size} / {count} is not whole"
    )
    return emit("split", x, axis=number(axis), sizes=[size // count] * count)


@movement("tf.SplitV tflite.SPLIT_V", ignores="num_split num_splits")
def split_v(x: Value, lengths: Value, axis: Value) -> Any:
    sizes = static_sizes(lengths)
    rest = x.shape[axis_from_front(number(axis), x.rank)] - sum(size for size in sizes if size != -1)
    return emit("split", x, axis=number(axis), sizes=[rest if size == -1 else size for size in sizes])


@movement("tf.Slice tflite.SLICE", ignores="Index")
def slice_by_size(x: Value, begin: Value, size: Value) -> Any:
    """A length of -1 runs to the end. Where a start or a length is data, the cells are gathered."""
    for axis, (whole, start, length) in enumerate(
        zip(x.shape, partial_sizes(begin), partial_sizes(size), strict=True)
    ):
        if length is None or (start is None and length == -1):
            first = no_less_than(element(begin, axis), 0, "the start of a slice cannot be negative")
            count = no_less_than(element(size, axis), -1, "the only negative length of a slice is -1")
            first = checked(first, first <= whole, "a slice must start inside its axis. Check the feeds.")
            cells = emit("range", first, emit("where", count < 0, whole, first + count), 1)
            x = emit("gather", x, cells, axis=axis)
        elif start is None:
            x = emit("gather", x, run_from(from_the_front(element(begin, axis)), length), axis=axis)
        else:
            stop = whole if length == -1 else start + length
            require_at_least(start, 0, "the start of a slice cannot be negative")
            for later, earlier in ((stop, start), (whole, stop)):
                require_at_least(later, earlier, "a slice must lie inside its axis")
            x = x if (start, stop) == (0, whole) else build.slice_axis(x, axis, start, stop)
    return x


def element(x: Value, index: int, axis: int = 0) -> Any:
    return emit("gather", x, np.int64(index), axis=axis)


def run_from(start: Value, length: Size) -> Any:
    """The indices of a window whose start is data."""
    return emit("iota", size=length, dtype=start.dtype) + start


def _strided_slice(
    is_lite: bool, x: Value, begin: Value, end: Value, strides: Value, *, begin_mask: int = 0,
    end_mask: int = 0, ellipsis_mask: int = 0, new_axis_mask: int = 0, shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:  # fmt: skip
    """NumPy's indexing. Bit `i` of a mask makes entry `i` open-ended, `...`, `None` or a single index."""
    entries = list(zip(partial_sizes(begin), partial_sizes(end), numbers(strides), strict=True))
    if (ellipsis_mask % 2 ** len(entries)).bit_count() > 1:
        raise ShapeError("a slice can have only one ellipsis")
    named = sum(not (ellipsis_mask | new_axis_mask) >> i & 1 for i in range(len(entries)))
    if named > x.rank:
        raise ShapeError(f"the slice names {named} axes, but the input has {x.rank}")
    axis = 0
    for i, (start, stop, step) in enumerate(entries):
        if ellipsis_mask >> i & 1:
            axis = x.rank - sum(not new_axis_mask >> j & 1 for j in range(i + 1, len(entries)))
        elif new_axis_mask >> i & 1:
            x, axis = build.unsqueeze(x, axis), axis + 1
        elif shrink_axis_mask >> i & 1:
            start = 0 if is_lite and begin_mask >> i & 1 else start  # TensorFlow ignores that mask here
            x = emit("gather", x, element(begin, i) if start is None else build.sizes(start), axis=axis)
        else:
            open_start, open_stop = begin_mask >> i & 1, end_mask >> i & 1
            if (start is None and (offset or not open_start)) or (stop is None and not open_stop):
                raise Late
            if offset and not open_stop:  # the end counts from the start
                stop += slice_span(x.shape[axis], start, None, step)[0]
                open_stop = known(at_least(stop, 0)) is False
            stop = None if open_stop else stop
            start = None if open_start else start
            if (start or None, stop, step) != (None, None, 1):
                x = build.slice_axis(x, axis, start, stop, step)
            axis += 1
    return x


movement("tf.StridedSlice", ignores="Index")(functools.partial(_strided_slice, False))
movement("tflite.STRIDED_SLICE")(functools.partial(_strided_slice, True))


@movement("tf.ReverseV2 tflite.REVERSE_V2")
def reverse(x: Value, axes: Value) -> Value:
    for axis in numbers(axes):
        x = build.slice_axis(x, axis, step=-1)
    return x


@movement("tf.Tile tflite.TILE")
def tile(x: Value, repeats: Value) -> Any:
    return emit("tile", x, repeats=static_sizes(repeats))


@movement("tf.BroadcastTo tflite.BROADCAST_TO")
def broadcast_to(x: Value, shape: Value) -> Value:
    return build.broadcast(x, shape_operand(shape))


@movement("tf.Pad tf.PadV2 tflite.PAD tflite.PADV2")
def pad(x: Value, amounts: Value, value: Value | None = None) -> Any:
    return emit("pad", x, pads=pairs(amounts), value=number(value) if value else zero_of(x))


@movement("tf.MirrorPad tflite.MIRROR_PAD")
def mirror_pad(x: Value, amounts: Value, *, mode: str) -> Any:
    for size, pair in zip(x.shape, pairs(amounts), strict=False):
        for amount in filter(None, pair):
            require_at_least(size, amount + (mode == "REFLECT"), "there must be enough cells to mirror")
    return emit("pad", x, pads=pairs(amounts), mode=mode.lower())


@shape_op("tf.Shape tflite.SHAPE", ignores="out_type")
def shape_of(x: Value, *, out: Value) -> Value:
    return build.sizes(x.shape, out.dtype)


@shape_op("tf.Size", ignores="out_type")
def size_of(x: Value, *, out: Value) -> Value:
    return build.sizes(x.size, out.dtype)


shape_op("tf.Rank tflite.RANK")(lambda x: build.constant(x.rank, np.int32))
shape_op("tf.Fill tflite.FILL", ignores="index_type")(lambda shape, value: broadcast_to(value, shape))
shape_op("tf.ZerosLike tflite.ZEROS_LIKE")(lambda x: build.full(x.shape, 0, x.dtype))
shape_op("tf.OnesLike")(lambda x: build.full(x.shape, 1, x.dtype))


@shape_op("tf.BroadcastArgs tflite.BROADCAST_ARGS")
def broadcast_args(a: Value, b: Value) -> Value:
    return build.sizes(broadcast_shapes(tuple(static_sizes(a)), tuple(static_sizes(b))), a.dtype)


@shape_op("tf.Range tflite.RANGE")
def value_range(*bounds: Value) -> Any:
    if not is_integer(bounds[0].dtype):
        # The length is found in the bounds' own precision. In float64, 0.6 / 0.1 would be just over 6.
        # Dividing in float64 and rounding gives that too, and survives a compiler that takes reciprocals.
        first, last, gap = (build.reshape(bound, ()) for bound in bounds)
        steps = build.cast(last - first, np.float64) / build.cast(gap, np.float64)
        steps = checked(steps, steps >= 0, f"{_TOWARD_THE_LIMIT}. Check the feeds.")
        return first + gap * emit("range", 0, emit("ceil", build.cast(steps, gap.dtype)), 1)
    start, stop, step = (partial_sizes(bound)[0] for bound in bounds)
    if None in (start, stop) or type(step) is not int:
        first, last, gap = (build.reshape(bound, ()) for bound in bounds)
        heads_there = emit("where", gap > 0, first <= last, first >= last)
        return emit("range", checked(first, heads_there, f"{_TOWARD_THE_LIMIT}. Check the feeds."), last, gap)
    require_at_least(*((stop, start) if step > 0 else (start, stop)), _TOWARD_THE_LIMIT)
    count = ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)
    return emit("iota", size=maximum(count, 0), start=start, step=step, dtype=bounds[0].dtype)
