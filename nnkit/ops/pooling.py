"""Maximum and average pools, in any number of spatial dims."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.ir import Array, Node, Trait, Type, Value
from nnkit.loops import Expr, Operand, clamped, neutral, position, reduced
from nnkit.loops.values import computed_in
from nnkit.ops.arrays import Arrays
from nnkit.ops.define import core_op, float_dtype
from nnkit.ops.elements import OFTEN, Place, element
from nnkit.ops.elementwise import div
from nnkit.ops.movement import pad
from nnkit.ops.reductions import lowest_value, summed
from nnkit.ops.windows import (
    FIRST,
    join_layout,
    require_windows,
    split_layout,
    taps,
    window_axes,
    window_cell,
)
from nnkit.shapes import Pads, Size, window_count


def _max_pool_type(
    x: Value,
    *,
    window: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Any,
    layout: str = FIRST,
) -> Type:
    require_windows(x, layout, pads, window=window, strides=strides, dilations=dilations)
    batch, channels, space = split_layout(x.shape, layout)
    counts = tuple(map(window_count, space, window, strides, dilations, pads))
    return Type(x.dtype, join_layout(batch, channels, counts, layout))


def _flops(node: Node) -> Size:
    return node.output.size * int(math.prod(node.attrs["window"]))


@core_op("max_pool", "pool", _max_pool_type, traits=Trait.REDUCES, flops=_flops)
def max_pool(xp: Arrays, x: Array, **attrs: Any) -> Array:
    """The maximum of each window. Padding never wins."""
    return _slide(xp, x, xp.lax.max if xp.lax else np.maximum, lowest_value(x.dtype), **attrs)


@element("max_pool", OFTEN)
def _max_pool_element(at: Place, x: Operand, *, window: Any, **attrs: Any) -> Expr:
    channel, lowest = split_layout(at, attrs["layout"])[1], neutral("maximum", computed_in(x.dtype))
    return reduced(
        "maximum", window_axes(window), lambda *cell: window_cell(x, at, channel, cell, lowest, **attrs)
    )


def _avg_pool_type(
    x: Value,
    *,
    window: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    counted_pads: Pads | None = None,
    layout: str = FIRST,
) -> Type:
    float_dtype(x)
    require_windows(x, layout, counted_pads or pads)
    return _max_pool_type(x, window=window, strides=strides, pads=pads, dilations=dilations, layout=layout)


@core_op("avg_pool", "pool", _avg_pool_type, traits=Trait.REDUCES, flops=_flops)
def avg_pool(xp: Arrays, x: Array, *, counted_pads: Any, **attrs: Any) -> Array:
    """The mean of each window. Of the padding, only `counted_pads` next to the data counts in the divisor."""
    total = _slide(xp, xp.widen(x), xp.lax.add if xp.lax else np.add, 0, **attrs)
    layout, space = attrs["layout"], split_layout(x.shape, attrs["layout"])[2]
    counted = counted_pads or [(0, 0)] * len(space)
    cells = np.ones(
        join_layout(1, 1, [n + sum(c) for n, c in zip(space, counted, strict=True)], layout), total.dtype
    )
    attrs["pads"] = [(a - c, b - d) for (a, b), (c, d) in zip(attrs["pads"], counted, strict=True)]
    return div(xp, total, _slide(Arrays(), cells, np.add, 0, **attrs))


@element("avg_pool", OFTEN)
def _avg_pool_element(at: Place, x: Operand, *, window: Any, counted_pads: Any, **attrs: Any) -> Expr:
    (_, channel, places), sizes = split_layout(at, attrs["layout"]), split_layout(x.shape, attrs["layout"])[2]
    counts = []
    for axis, (before, after) in enumerate(counted_pads or [(0, 0)] * len(window)):
        start, gap = places[axis] * attrs["strides"][axis] - attrs["pads"][axis][0], attrs["dilations"][axis]
        first, last = (
            clamped((end - start + gap - 1) // gap, 0, window[axis]) for end in (-before, sizes[axis] + after)
        )
        counts.append(position(last - first).cast(computed_in(x.dtype)))
    total = summed(window_axes(window), lambda *cell: window_cell(x, at, channel, cell, **attrs))
    return total / functools.reduce(Expr.__mul__, counts)


def _slide(
    xp: Arrays, x: Array, combine: Any, neutral: Any, *, window: Any, strides: Any, pads: Any, dilations: Any,
    layout: str,
) -> Array:  # fmt: skip
    padding = join_layout((0, 0), (0, 0), pads, layout)
    if xp.lax:
        size, step, gap = (join_layout(1, 1, entries, layout) for entries in (window, strides, dilations))
        start = np.asarray(neutral, x.dtype)
        return xp.lax.reduce_window(x, start, combine, size, step, padding, window_dilation=gap)
    counts: Any = tuple(map(window_count, split_layout(x.shape, layout)[2], window, strides, dilations, pads))
    x = pad(xp, x, pads=padding, value=neutral)
    cells = taps(window, counts, strides, dilations)
    return functools.reduce(
        combine, (x[join_layout(slice(None), slice(None), at, layout)] for _, at in cells)
    )
