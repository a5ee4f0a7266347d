"""Ops that read an image at positions held in a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import if_late, ints
from nnkit.formats.onnx.ops.norms import per_channel
from nnkit.formats.onnx.ops.sources import positions
from nnkit.formats.onnx.ops.windows import filter_windows
from nnkit.ir import Value, emit
from nnkit.ops import build, partial_sizes
from nnkit.ops.define import require_choice, require_rank
from nnkit.shapes import Size, product, require_equal


def _taps(at: Value, mode: str) -> tuple[Value, Any]:
    """For positions [..., 1] on one axis: the cells that count, and their weights, both [..., taps]."""
    if mode == "nearest":
        return emit("round", at), None
    cells = emit("floor", at) + np.array([0, 1] if mode == "linear" else [-1, 0, 1, 2], at.dtype)
    d, a = emit("abs", cells - at), -0.75
    if mode == "linear":
        return cells, 1 - d
    return cells, emit("where", d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)


def _sample(x: Value, taps: Sequence[tuple[Value, Any]]) -> Value:
    """[batch, channels, points] from the taps [batch, points, taps] of each axis. Outside `x` lie zeros."""
    (batch, channels, *space), points = x.shape, taps[0][0].shape[1]
    framed = emit("pad", build.move_axis(x, 1, -1), pads=((0, 0), *[(1, 1)] * len(space), (0, 0)))
    index, weight = build.constant(0, np.int64), build.constant(1, x.dtype)
    for axis, (size, (cells, weights)) in enumerate(zip(space, taps, strict=True)):
        spread = (batch, points, *(cells.shape[2] if i == axis else 1 for i in range(len(space))))
        cells = emit("minimum", emit("where", cells >= 0, cells, -1), size)  # NaN lands outside too
        index = index * (size + 2) + build.reshape(build.cast(cells + 1, np.int64), spread)
        weight = weight if weights is None else weight * build.reshape(weights, spread)
    table = build.reshape(framed, (batch, product(framed.shape[1:-1]), channels))
    seen = emit("gather_nd", table, build.unsqueeze(index, -1), batch_dims=1) * build.unsqueeze(weight, -1)
    return build.move_axis(emit("reduce_sum", seen, axes=tuple(range(2, 2 + len(space)))), 2, 1)


def _inside(at: Value, size: Size, padding_mode: str, align_corners: int) -> Any:
    if padding_mode == "zeros":
        return at
    if padding_mode == "reflection":
        edge, span = (0, size - 1) if align_corners else (-0.5, size)
        period = emit("maximum", build.sizes(2 * span, at.dtype), 1)
        at = edge + (period / 2 - emit("abs", emit("mod", at - edge, period) - period / 2))
    return emit("minimum", emit("maximum", at, 0), size - 1)


@lowers("resize", "com.microsoft.GridSample")
@lowers("resize", "onnx.GridSample")
def grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    mode, space = mode.removeprefix("bi"), x.shape[2:]
    require_choice(mode, "the mode", ("nearest", "linear", "cubic"))
    require_choice(padding_mode, "padding_mode", ("zeros", "border", "reflection"))
    require_rank(grid, "the grid", max(x.rank, 3), x.rank)
    wide = np.float64 if np.float64 in (x.dtype, grid.dtype) else np.float32
    points = build.reshape(build.cast(grid, wide), (x.shape[0], product(grid.shape[1:-1]), len(space)))
    taps = []
    for size, unit in zip(space, emit("split", points, axis=2, sizes=(1,) * len(space))[::-1], strict=True):
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        cells, weights = _taps(
            at if mode == "cubic" else _inside(at, size, padding_mode, align_corners), mode
        )
        taps.append(
            (_inside(cells, size, padding_mode, align_corners) if mode == "cubic" else cells, weights)
        )
    y = _sample(build.cast(x, wide), taps)
    return build.cast(build.reshape(y, (*x.shape[:2], *grid.shape[1:-1])), x.dtype)


@lowers("resize", "onnx.AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    require_rank(theta, "theta", 3, 3)
    rank = len(partial_sizes(size)) - 2
    with if_late((theta.shape[0], *[None] * rank, rank)):
        space = ints(size)[2:]
    require_equal(theta.shape[1], rank, "theta must have one row for each spatial axis")
    coordinates = [build.full(space, 1, theta.dtype)]
    for axis, count in enumerate(space):
        cell = positions(count, axis - rank, theta.dtype) * 2
        unit = (
            cell / emit("maximum", build.sizes(count - 1, theta.dtype), 1)
            if align_corners
            else (cell + 1) / count
        )
        coordinates.append(build.broadcast(unit - 1, space))
    points = build.reshape(build.stack(coordinates[::-1], -1), (product(space), rank + 1))
    return build.reshape(points @ build.transpose(theta, (0, 2, 1)), (theta.shape[0], *space, rank))


@lowers("conv", "onnx.DeformConv")
def deform_conv(
    x: Value, w: Value, offset: Value, bias: Value | None = None, mask: Value | None = None, *,
    group: int = 1, offset_group: int = 1, **attrs: Any,
) -> Value:  # fmt: skip
    """Sample what each cell of each window sees, and let one matrix product do the sums."""
    windows, (batch, channels, *space) = filter_windows(x, w, **attrs), x.shape
    rank, images, cells, places = (
        len(space),
        batch * offset_group,
        product(windows.window),
        product(windows.counts),
    )
    shifts = build.reshape(offset, (images, cells, rank, places))
    taps = []
    for axis, shift in enumerate(emit("split", shifts, axis=2, sizes=(1,) * rank)):
        cell = positions(windows.window[axis], axis - 2 * rank, x.dtype) * windows.dilations[axis]
        place = (
            positions(windows.counts[axis], axis - rank, x.dtype) * windows.strides[axis]
            - windows.pads[axis][0]
        )
        at = build.reshape(shift, (images, *windows.window, *windows.counts)) + (cell + place)
        taps.append(_taps(build.reshape(at, (images, cells * places, 1)), "linear"))
    seen = _sample(build.reshape(x, (images, channels // offset_group, *space)), taps)
    seen = seen * build.reshape(mask, (images, 1, cells * places)) if mask else seen
    depth = w.shape[1] * cells
    y = build.reshape(w, (group, w.shape[0] // group, depth)) @ build.reshape(
        seen, (batch, group, depth, places)
    )
    y = build.reshape(y, (batch, w.shape[0], *windows.counts))
    return y + per_channel(bias, y.rank) if bias else y
