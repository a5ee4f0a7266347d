"""Winograd's F(4×4, 3×3): 36 products per 4×4 outputs, where a direct conv needs 144."""

from __future__ import annotations

import numpy as np

from nnkit.ir import Node, Value, emit
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.target.convs import example, finished, misfit, padded
from nnkit.shapes import Dim, ceil_div, product

rule = family("target")

# A polynomial product by evaluation at these points and at infinity, then interpolation.
_POINTS = np.array([0, 1, -1, 2, -2], np.float64)


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


FILTER, DATA, RESULT = _evaluation(3), np.linalg.inv(_evaluation(6)).T, _evaluation(4).T
_LEAST_CELLS, _LEAST_CHANNELS = 400, 96


@rule("conv", example=example("1, 20, 20, 96", "3, 3, 96, 96"))
def winograd_conv(graph: Neighbourhood, conv: Node, forced: bool = False) -> Answer:
    """A 3×3 conv as three matrix products on 6×6 tiles. An infinite input can become NaN."""
    if (declined := misfit(conv)) is not None:
        return declined
    (x, w), attrs = conv.inputs[:2], conv.attrs
    if w.shape[:-2] != (3, 3) or {*attrs["strides"], *attrs["dilations"]} != {1}:
        return Declined("it is not a 3×3 conv with stride 1 and no dilation")
    if not w.is_constant or w.dtype != np.float32:
        return Declined(f"{w.name!r} is not a float32 constant")
    batch, height, width, made = conv.output.shape
    cells = height * width
    if not forced and (
        min(w.shape[2:]) < _LEAST_CHANNELS or (not isinstance(cells, Dim) and cells < _LEAST_CELLS)
    ):
        return Declined(f"it pays from {_LEAST_CHANNELS} channels and {_LEAST_CELLS} output cells up")

    rows, columns = ceil_div(height, 4), ceil_div(width, 4)
    blocks = zip((rows, columns), x.shape[1:3], attrs["pads"], strict=True)
    x = padded(x, tuple((before, 4 * (count + 1) - size - before) for count, size, (before, _) in blocks))
    x = build.transpose(
        build.reshape(x, (batch, rows + 1, 4, columns + 1, 4, x.shape[3])), (2, 4, 0, 1, 3, 5)
    )
    tiles = _overlapped(_overlapped(x, within=0, across=3), within=1, across=4)
    count = product((batch, rows, columns))

    tiles = _both_axes(DATA) @ build.reshape(tiles, (36, count * w.shape[2]))
    filters = (_both_axes(FILTER) @ w.data.reshape(9, -1)).reshape(36, *w.shape[2:])
    products = build.reshape(tiles, (36, count, w.shape[2])) @ filters
    y = _both_axes(RESULT) @ build.reshape(products, (36, count * made))

    y = build.transpose(build.reshape(y, (4, 4, batch, rows, columns, made)), (2, 3, 0, 4, 1, 5))
    y = build.reshape(y, (batch, 4 * rows, 4 * columns, made))
    return finished(padded(y, ((0, height - 4 * rows), (0, width - 4 * columns))), conv)


def _overlapped(blocks: Value, within: int, across: int) -> Value:
    """Along one axis, a tile of 6 is a block of 4 and the first 2 cells of the next block."""
    following = emit("slice", blocks, axes=(within, across), starts=(0, 1), stops=(2, None), steps=(1, 1))
    return build.concat([build.slice_axis(blocks, across, 0, -1), following], within)


def _both_axes(transform: np.ndarray) -> np.ndarray:
    return np.kron(transform, transform).astype(np.float32)
