"""Ops that rearrange elements without looking at them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.ir import Array, Trait, Type, Value
from nnkit.loops import (
    At,
    Expr,
    Index,
    Operand,
    Stage,
    Tensor,
    Write,
    clamped,
    extreme,
    flattened,
    guarded,
    number,
    unflattened,
    variables_in,
    within,
)
from nnkit.ops.arrays import Arrays
from nnkit.ops.contents import MOVES
from nnkit.ops.define import common_dtype, core_op, require_choice, require_distinct
from nnkit.ops.elements import IN_PASSES, VIEW, Place, axes_for, element
from nnkit.shapes import (
    Pads,
    Shape,
    Size,
    equal,
    maximum,
    product,
    require,
    require_at_least,
    require_equal,
    same,
    shape_text,
    slice_span,
)


def _movement(name: str, infer: Callable[..., Any], symbolic: Any = MOVES) -> Any:
    return core_op(name, "movement", infer, traits=Trait.MOVES, symbolic=symbolic)


def require_sizes(shape: Shape) -> Shape:
    for size in shape:
        require_at_least(size, 0, "a dim cannot be negative")
    return shape


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _reshape_type(x: Value, *, shape: Shape) -> Type:
    before, after = x.size, product(require_sizes(shape))
    if before != after:
        got = f"{shape_text(x.shape)} has {before} elements and {shape_text(shape)} has {after}"
        require("a reshape must keep the element count", equal(before, after), got=got)
    return Type(x.dtype, shape)


@_movement("reshape", _reshape_type)
def reshape(xp: Arrays, x: Array, *, shape: Shape) -> Array:
    """The same elements in the same order, under another shape. One dim may be given as -1."""
    return xp.reshape(x, shape)


def _reshaped(at: Place, *, shape: Shape) -> At:
    return unflattened(flattened(at, at.shape), shape)


@element("reshape", VIEW, moves_to=_reshaped)
def _reshape_element(at: Place, x: Operand, **_: Any) -> Expr:
    return x[_reshaped(at, shape=x.shape)]


def _transpose_type(x: Value, *, perm: Sequence[int]) -> Type:
    if sorted(perm) != list(range(x.rank)):
        raise ShapeError(f"perm must name each of the {x.rank} axes once, but is {list(perm)}")
    return Type(x.dtype, tuple(x.shape[axis] for axis in perm))


@_movement("transpose", _transpose_type)
def transpose(xp: Arrays, x: Array, *, perm: Sequence[int]) -> Array:
    """Axis `i` of the result is axis `perm[i]` of the input."""
    return xp.transpose(x, perm)


@element("transpose", VIEW, moves_to=lambda at, *, perm: [at[axis] for axis in perm])
def _transpose_element(at: Place, x: Operand, *, perm: Sequence[int]) -> Expr:
    return x[[at[perm.index(axis)] for axis in range(len(perm))]]


def _broadcast_type(x: Value, *, shape: Shape) -> Type:
    if x.rank > len(require_sizes(shape)):
        raise ShapeError(f"{shape_text(x.shape)} has more axes than the target {shape_text(shape)}")
    for have, want in zip(x.shape[::-1], shape[::-1], strict=False):
        if have not in (1, want):
            got = f"{have} cannot become {want}"
            require("only a dim of 1 can be stretched", equal(have, want), equal(have, 1), got=got)
    return Type(x.dtype, shape)


@_movement("broadcast", _broadcast_type)
def broadcast(xp: Arrays, x: Array, *, shape: Shape) -> Array:
    """Stretches axes of size 1, and adds axes in front, to reach `shape`."""
    return xp.broadcast_to(x, shape)


@element("broadcast", VIEW)
def _broadcast_element(at: Place, x: Operand, **_: Any) -> Expr:
    return x.broadcast(at, at.shape)


def _tile_type(x: Value, *, repeats: Shape) -> Type:
    if len(require_sizes(repeats)) != x.rank:
        raise ShapeError(f"there must be one repeat count for each of the {x.rank} axes, not {len(repeats)}")
    return Type(x.dtype, tuple(size * count for size, count in zip(x.shape, repeats, strict=True)))


@_movement("tile", _tile_type)
def tile(xp: Arrays, x: Array, *, repeats: Shape) -> Array:
    """The whole input, repeated along each axis."""
    return xp.tile(x, repeats)


@element("tile", VIEW)
def _tile_element(at: Place, x: Operand, **_: Any) -> Expr:
    return x[[index % size for index, size in zip(at, x.shape, strict=True)]]


def _slice_type(x: Value, *, axes: Sequence[int], starts: Any, stops: Any, steps: Sequence[int]) -> Type:
    require_distinct(axes)
    shape = list(x.shape)
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        if type(step) is not int or not step:
            raise ShapeError(f"a step must be a number other than 0, not {step}")
        shape[axis] = slice_span(shape[axis], start, stop, step)[1]
    return Type(x.dtype, tuple(shape))


@_movement("slice", _slice_type)
def take_slice(xp: Arrays, x: Array, *, axes: Sequence[int], starts: Any, stops: Any, steps: Any) -> Array:
    """Python's `[start:stop:step]` on each of `axes`, with its None, negative indices and clamping."""
    spans = dict(zip(axes, map(slice, starts, stops, steps), strict=True))
    return x[(*(spans.get(axis, slice(None)) for axis in range(x.ndim)), ...)]


@element("slice", VIEW)
def _slice_element(at: Place, x: Operand, *, axes: Any, starts: Any, stops: Any, steps: Any) -> Expr:
    spans = zip(axes, starts, stops, steps, strict=True)
    return x[
        at.along(*((axis, slice_span(x.shape[axis], *span)[0] + at[axis] * span[2]) for axis, *span in spans))
    ]


def _concat_type(first: Value, *rest: Value, axis: int) -> Type:
    shape = list(first.shape)
    for part in rest:
        if part.rank != first.rank:
            raise ShapeError(f"the parts must have one rank, but have {first.rank} and {part.rank}")
        for other, size in enumerate(part.shape):
            if other == axis:
                shape[axis] += size
            elif size != shape[other]:
                reason = f"parts that join along axis {axis} must agree on axis {other}"
                shape[other] = require_equal(shape[other], size, reason)
    return Type(common_dtype(first, *rest), tuple(shape))


@_movement("concat", _concat_type)
def concat(xp: Arrays, *parts: Array, axis: int) -> Array:
    """Joins its inputs along an axis."""
    return xp.concatenate(parts, axis)


@element("concat", IN_PASSES)
def _concat_passes(outputs: Sequence[Tensor], *parts: Operand, axis: int) -> list[Stage]:
    passes, start = [], 0
    for part in parts:
        at = axes_for(part.shape)
        passes.append(
            Stage(variables_in(at), (Write(outputs[0], at.along((axis, at[axis] + start)), part[at]),))
        )
        start += part.shape[axis]  # type: ignore[assignment]
    return passes


def _split_type(x: Value, *, axis: int, sizes: Shape) -> list[Type]:
    require_equal(sum(require_sizes(sizes)), x.shape[axis], "the parts must add up to the axis that is split")
    return [Type(x.dtype, with_size(x.shape, axis, size)) for size in sizes]


@_movement("split", _split_type)
def split(xp: Arrays, x: Array, *, axis: int, sizes: Sequence[int]) -> tuple[Array, ...]:
    """Cuts an axis into parts of the given sizes, one output each."""
    return tuple(xp.split(x, list(itertools.accumulate(sizes[:-1])), axis))


@element("split", VIEW)
def _split_element(at: Place, x: Operand, *, axis: int, sizes: Shape) -> Callable[[int], Expr]:
    return lambda part: x[at.along((axis, at[axis] + sum(sizes[:part])))]


def _pad_type(x: Value, *, pads: Pads, mode: str = "constant", value: float = 0) -> Type:
    require_choice(mode, "the mode", ("constant", "edge", "reflect", "symmetric", "wrap"))
    if len(pads) != x.rank:
        raise ShapeError(f"there must be one pair of pads for each of the {x.rank} axes, not {len(pads)}")
    for size, (before, after) in zip(x.shape, pads, strict=True):
        if mode != "constant" and not (same(maximum(before, 0), 0) and same(maximum(after, 0), 0)):
            require_at_least(
                size - maximum(-before, 0) - maximum(-after, 0), 1, "there must be cells to copy"
            )
    return Type(
        x.dtype, require_sizes(tuple(size + sum(pad) for size, pad in zip(x.shape, pads, strict=True)))
    )


@_movement("pad", _pad_type)
def pad(xp: Arrays, x: Array, *, pads: Any, mode: str = "constant", value: float = 0) -> Array:
    """Adds `(before, after)` cells on each axis, with NumPy's modes. A negative amount crops."""
    grow = [(max(before, 0), max(after, 0)) for before, after in pads]
    cut = [(max(-before, 0), max(-after, 0)) for before, after in pads]

    def crop(array: Array) -> Array:
        return array[(*(slice(a, n - b) for n, (a, b) in zip(array.shape, cut, strict=True)), ...)]

    if not any(map(any, grow)):
        return crop(x)
    if mode == "constant":
        return crop(xp.pad(x, grow, constant_values=np.asarray(value).astype(x.dtype)))
    return xp.pad(crop(x), grow, mode=mode)


@element("pad", VIEW)
def _pad_element(at: Place, x: Operand, *, pads: Pads, mode: str, value: float) -> Expr:
    inside = [index - before for index, (before, _) in zip(at, pads, strict=True)]
    grown = [axis for axis, pad in enumerate(pads) if not all(same(maximum(amount, 0), 0) for amount in pad)]
    if mode == "constant":
        return guarded(
            [within(inside[axis], x.shape[axis]) for axis in grown], x[inside], number(value, x.dtype)
        )
    for axis in grown:
        first, cut = (maximum(-amount, 0) for amount in pads[axis])
        inside[axis] = first + _folded(inside[axis] - first, x.shape[axis] - first - cut, mode)
    return x[inside]


def _folded(index: Index, size: Size, mode: str) -> Index:
    """The cell that an index beyond either end copies."""
    if mode == "edge":
        return clamped(index, 0, size - 1)
    if mode == "wrap":
        return index % size
    period = 2 * size - 2 * (mode == "reflect")
    return extreme("min", index % period, period - (mode == "symmetric") - index % period)
