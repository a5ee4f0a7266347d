"""Strided views, which turn transposes, slices, broadcasts and windows into arithmetic on the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnkit.ir import Array, DType


@dataclass(frozen=True, slots=True)
class View:
    """Elements of the tensor in one of a recipe's slots. `start` and `strides` count elements."""

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0

    @staticmethod
    def dense(slot: int, dtype: DType, shape: Sequence[int], start: int = 0) -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(slot, dtype, tuple(shape), strides, start)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def transpose(self, axes: Sequence[int]) -> View:
        """The axes in another order. One that is left out stays at index 0."""
        shape, strides = (tuple(entries[axis] for axis in axes) for entries in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def moved_last(self, axes: Sequence[int]) -> View:
        return self.transpose([*(axis for axis in range(self.ndim) if axis not in axes), *axes])

    def broadcast(self, shape: Sequence[int]) -> View:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=tuple(shape), strides=(*[0] * (len(shape) - self.ndim), *strides))

    def sliced(self, axis: int, span: slice) -> View:
        cells = range(self.shape[axis])[span]
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(cells), strides[axis] * cells.step if len(cells) > 1 else 0
        start = self.start + cells.start * self.strides[axis] if cells else self.start
        return View(self.slot, self.dtype, tuple(shape), tuple(strides), start)

    def expanded(self, axis: int, size: int = 1, stride: int = 0) -> View:
        """With one more axis, placed before `axis`."""
        shape = (*self.shape[:axis], size, *self.shape[axis:])
        return replace(self, shape=shape, strides=(*self.strides[:axis], stride, *self.strides[axis:]))

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """The same elements under another shape, or None if strides cannot express that."""
        if not self.size:
            return View.dense(self.slot, self.dtype, shape, self.start)
        runs, strides = merged_axes(self), []
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def offsets(self, first: int, last: int) -> Array:
        """How far from `start` each index of the axes `first` to `last - 1` lies, in C order."""
        steps = (np.arange(self.shape[axis]) * self.strides[axis] for axis in range(first, last))
        return functools.reduce(np.add.outer, steps, np.zeros(1, np.int64)).ravel()


def merged_axes(*views: View) -> list[tuple[int, ...]]:
    """For views of one shape: each axis as (size, a stride per view), with as few axes as possible."""
    axes: list[tuple[int, ...]] = []
    for size, *strides in zip(views[0].shape, *(view.strides for view in views), strict=True):
        if axes and axes[-1][1:] == tuple(size * stride for stride in strides):
            axes[-1] = (axes[-1][0] * size, *strides)
        elif size != 1:
            axes.append((size, *strides))
    return axes or [(1, *[0] * len(views))]
