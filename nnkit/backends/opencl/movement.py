"""Ops that move elements. Most are a copy from one strided view to another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnkit.backends.opencl.elementwise import PIECE, as_bits, c_type, copy, movable
from nnkit.backends.opencl.recipe import Recipe, factory, source
from nnkit.backends.opencl.view import View
from nnkit.ir import DTYPES, Array
from nnkit.ops.movement import with_size

Pads = Sequence[tuple[int, int]]


@factory("identity", "stop_gradient", "reshape", "bitcast", check=movable)
def _same_order(recipe: Recipe, y: View, x: View, **_: Any) -> None:
    copy(recipe, y, View.dense(x.slot, x.dtype, y.shape))


@factory("broadcast", check=movable)
def _broadcast(recipe: Recipe, y: View, x: View, **_: Any) -> None:
    copy(recipe, y, x)


@factory("transpose", check=movable)
def _transpose(recipe: Recipe, y: View, x: View, *, perm: Sequence[int]) -> None:
    copy(recipe, y, x.transpose(perm))


@factory("tile", check=movable)
def _tile(recipe: Recipe, y: View, x: View, *, repeats: Sequence[int]) -> None:
    for axis, count in enumerate(repeats):
        x = x.expanded(2 * axis, count)
    copy(recipe, View.dense(y.slot, y.dtype, x.shape), x)


@factory("slice", check=movable)
def _slice(recipe: Recipe, y: View, x: View, *, axes: Any, starts: Any, stops: Any, steps: Any) -> None:
    for axis, span in zip(axes, map(slice, starts, stops, steps), strict=True):
        x = x.sliced(axis, span)
    copy(recipe, y, x)


@factory("concat", check=movable)
def _concat(recipe: Recipe, y: View, *parts: View, axis: int) -> None:
    for part, place in zip(parts, _places(y, parts, axis), strict=True):
        copy(recipe, place, part)


@factory("split", check=movable)
def _split(recipe: Recipe, parts: Sequence[View], x: View, *, axis: int, **_: Any) -> None:
    for part, place in zip(parts, _places(x, parts, axis), strict=True):
        copy(recipe, part, place)


def _places(whole: View, parts: Sequence[View], axis: int) -> Iterator[View]:
    borders = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return (whole.sliced(axis, slice(*span)) for span in itertools.pairwise(borders))


def overlap(x: View, y: View, pads: Pads) -> tuple[View, View]:
    """The cells that `x` and its padded or cropped form `y` have in common, as a view of each."""
    for axis, (size, (before, after)) in enumerate(zip(x.shape, pads, strict=True)):
        x = x.sliced(axis, slice(max(-before, 0), max(size + after, 0)))
        y = y.sliced(axis, slice(max(before, 0), max(before, 0) + x.shape[axis]))
    return x, y


def pad_with(recipe: Recipe, y: View, x: View, pads: Pads, value: float) -> None:
    x, inside = overlap(x, y, pads)
    if inside.size < y.size:
        copy(recipe, y, recipe.constant(value, y.dtype))
    copy(recipe, inside, x)


@factory("pad", check=movable)
def _pad(recipe: Recipe, y: View, x: View, *, pads: Pads, mode: Any, value: float) -> None:
    if mode == "constant":
        pad_with(recipe, y, x, pads, value)
        return
    cells = {}
    for axis, (size, (before, after)) in enumerate(zip(x.shape, pads, strict=True)):
        if before or after:
            kept = np.arange(max(-before, 0), size - max(-after, 0))
            cells[axis] = np.pad(kept, (max(before, 0), max(after, 0)), mode)
    take_each(recipe, y, x, cells)


@factory("gather", check=movable)
def _gather(recipe: Recipe, y: View, x: View, indices: View, *, axis: int) -> None:
    recipe.index_checks.append((indices.slot, x.shape[axis]))
    take(recipe, y, x, indices, axis)


def take(recipe: Recipe, y: View, x: View, indices: View, axis: int) -> None:
    """`numpy.take`, on dense views."""
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    piece = max(PIECE // max(inner, 1), 1)
    kernel = source("take", types=(), element=c_type(as_bits(x).dtype), index=c_type(indices.dtype))
    grid = math.ceil(indices.size / piece), outer
    recipe.launch(kernel, grid, y, x, indices, indices.size, x.shape[axis], inner, piece)


def take_each(recipe: Recipe, y: View, x: View, cells: dict[int, Array]) -> None:
    """Take the given cells of each axis, one axis after another."""
    for remaining, (axis, indices) in zip(range(len(cells), 0, -1), cells.items(), strict=True):
        shape: Any = with_size(x.shape, axis, len(indices))
        taken = recipe.temporary(shape, x.dtype) if remaining > 1 else y
        take(recipe, taken, x, recipe.constant(indices, DTYPES["i64"]), axis)
        x = taken
    if not cells:
        copy(recipe, y, x)
