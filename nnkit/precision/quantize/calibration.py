"""What the values of a float graph look like on the samples, and the uint8 grid that fits each best."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkit.errors import InputError
from nnkit.ir import Array, Graph
from nnkit.runtime import Options, compile_graph

_BINS = 2048
_MOST_POINTS = 16 * _BINS
_SHRINKS = np.geomspace(1, 0.1, 48)  # the fractions of the observed range that are tried
_CLIP_PENALTY = 4  # other inputs will reach further than the samples did


@dataclass(frozen=True)
class Grid:
    """`code` stands for `(code - zero_point) * scale`."""

    scale: np.float32
    zero_point: np.uint8

    @staticmethod
    def spanning(low: float, high: float) -> Grid:
        scale = np.float32(max((high - low) / 255, 1e-20) if high > low else 1)
        return Grid(scale, np.uint8(np.clip(np.round(-low / scale), 0, 255)))


class Observer:
    """A histogram of one value over all samples, and its mean for each index of `axes`."""

    def __init__(self, axes: Collection[int]) -> None:
        self._points, self._counts = np.zeros(0), np.zeros(0)
        self._sums: dict[int, Array] = dict.fromkeys(axes, np.zeros(1))
        self._count = 0
        self.low = self.high = 0.0  # 0 must be on the grid, because padding is 0

    def see(self, array: Array) -> None:
        if not array.size:
            return
        self._count += array.size
        for axis, sums in self._sums.items():
            self._sums[axis] = sums + array.sum(tuple(set(range(array.ndim)) - {axis}), np.float64)
        self.low, self.high = min(self.low, float(array.min())), max(self.high, float(array.max()))
        points, counts = self._binned(array[array != 0])
        self._points, self._counts = np.append(self._points, points), np.append(self._counts, counts)
        if len(self._points) > _MOST_POINTS:
            self._points, self._counts = self._binned(self._points, self._counts)

    def _binned(self, points: Array, weights: Array = None) -> tuple[Array, Array]:
        width = max((self.high - self.low) / _BINS, 1e-30)
        counts = np.bincount(((points - self.low) / width).astype(np.intp), weights)
        used = np.flatnonzero(counts)
        return self.low + (used + 0.5) * width, counts[used]

    def means(self, axis: int) -> Array:
        return self._sums[axis] * len(self._sums[axis]) / max(self._count, 1)

    def grid(self) -> Grid:
        """The range with the least squared error: a narrower one rounds more finely, but clips more."""

        def error(low: float, high: float) -> float:
            clipped = (self._points - np.clip(self._points, low, high)) ** 2
            return float(self._counts @ (_CLIP_PENALTY * clipped + ((high - low) / 255) ** 2 / 12))

        high = min(self.high * _SHRINKS, key=lambda high: error(self.low, high))
        low = min(self.low * _SHRINKS, key=lambda low: error(low, high))
        return Grid.spanning(low, high)


def observe(
    graph: Graph,
    samples: Sequence[Mapping[str, Any]],
    axes: Mapping[str, Collection[int]],
    needed: Collection[str],
) -> dict[str, Observer]:
    """Run the samples, and watch the values named in `axes`. Those that are `needed` must be finite."""
    observers = {name: Observer(channels) for name, channels in axes.items()}
    program = compile_graph(graph, Options(backend="numpy", optimize=False))
    for index, feeds in enumerate(samples):
        for name, array in program.run(feeds, outputs=list(observers)).items():
            if not (finite := np.isfinite(array)).all() and name in needed:
                raise InputError(
                    f"Sample {index} makes {name!r} NaN or infinite, which int8 cannot hold. "
                    "Leave that sample out, or keep the layers around that value with keep_float=."
                )
            observers[name].see(array if finite.all() else np.where(finite, array, 0))
    return observers
