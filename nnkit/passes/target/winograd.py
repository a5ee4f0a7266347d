"""Winograd's F(4, 3) down the image: six products give four rows, where a direct conv needs twelve.

A filter's three rows and six rows of the input are polynomials. They are evaluated at six points,
multiplied there, and interpolated back. Doing the same along the rows would save more arithmetic, but
leaves 36 small products and a filter of four times the size, and measures slower.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

import numpy as np

from nnkit.ir import Node, Value, emit
from nnkit.ops import build
from nnkit.ops.windows import LAST
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.target.convs import example, finished, misfit, padded
from nnkit.shapes import ceil_div, product

rule = family("target")

_POINTS = np.array([0, 1, -1, 2, -2], np.float64)  # and infinity
_LEAST_CHANNELS, _LEAST_CELLS, _LEAST_PRODUCTS = 24, 100, 25_000_000


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_SCALES = np.array([[4], [-6], [-6], [24], [24], [1]])  # move the fractions from the data to the filter
_OF_DATA = (np.linalg.inv(_evaluation(6)).T * _SCALES).round()
_OF_FILTER = (_evaluation(3) / _SCALES).astype(np.float32)
_OF_RESULT = _evaluation(4).T.astype(np.float32)


@rule("conv", example=example("1, 28, 28, 64", "3, 3, 64, 64"))
def winograd_conv(graph: Neighbourhood, conv: Node, forced: bool = False) -> Answer:
    """A conv three rows high, with half the products. A NaN or an outlier spoils its block of rows."""
    if (declined := misfit(conv)) is not None:
        return declined
    (x, w), attrs = conv.inputs[:2], conv.attrs
    if w.rank != 4 or w.shape[0] != 3 or {*attrs["strides"], *attrs["dilations"]} != {1}:
        return Declined("it is not a conv three rows high, with stride 1 and no dilation")
    if not w.is_constant or w.dtype != np.float32:
        return Declined(f"{w.name!r} is not a float32 constant")
    batch, height, width, made = conv.output.shape
    cells = height * width
    is_small = isinstance(cells, int) and (cells < _LEAST_CELLS or cells * w.data.size < _LEAST_PRODUCTS)
    if not forced and (is_small or min(w.shape[2:]) < _LEAST_CHANNELS):
        return Declined(
            f"it pays from {_LEAST_CHANNELS} channels, {_LEAST_CELLS} output cells "
            f"and {_LEAST_PRODUCTS:,} multiplications up"
        )

    blocks, ((above, _), sides) = ceil_div(height, 4), attrs["pads"]
    x = padded(x, ((above, 4 * blocks + 2 - x.shape[1] - above), sides))
    rows = [build.slice_axis(x, 1, first, first + 4 * blocks - 3, 4) for first in range(6)]
    products = []
    for weights, w_at_point in zip(_OF_DATA, np.tensordot(_OF_FILTER, w.data, 1), strict=True):
        terms = (row if k == 1 else row * float(k) for row, k in zip(rows, weights, strict=True) if k)
        products.append(_along_rows(_total(terms), w_at_point))
    y = _total(each * weights.reshape(4, 1, 1) for each, weights in zip(products, _OF_RESULT.T, strict=True))
    y = build.reshape(y, (batch, 4 * blocks, x.shape[2], made))
    return finished(padded(y, ((0, height - 4 * blocks), (0, width - x.shape[2]))), conv)


def _along_rows(x: Value, w: np.ndarray) -> Value:
    """Each row under a filter, as [batch, rows, 1, width, channels].

    XLA is fastest on one long row. Where the filter straddles two rows, the result is to be cropped.
    """
    *rows, width, taken = x.shape
    line, overhang = build.reshape(x, (1, 1, product((*rows, width)), taken)), len(w) - 1
    ones, pads = (1, 1), ((0, 0), (0, overhang))
    y = emit("conv", line, w[np.newaxis], strides=ones, dilations=ones, pads=pads, layout=LAST)
    return build.reshape(y, (*rows, 1, width, w.shape[-1]))


def _total(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)
