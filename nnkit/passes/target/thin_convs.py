"""The first conv of an image model, whose three channels leave XLA's vector lanes almost empty."""

from __future__ import annotations

import numpy as np

from nnkit.ir import Node
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined
from nnkit.passes.target.convs import example, finished, misfit, padded, rule
from nnkit.shapes import ceil_div

_MOST_CHANNELS = 3
_FULL_LANES = 24  # output channels from which one pixel at a time keeps the vectors busy
_FAST_ALREADY = 64  # output channels


@rule("conv", example=example("n, 8, 8, 3", "3, 3, 3, 8", strides="(2, 2)"))
def neighbours_as_channels(graph: Neighbourhood, conv: Node, forced: bool = False) -> Answer:
    """A run of pixels along a row is one wide pixel, for free. The filter grows zeros to match."""
    if (declined := misfit(conv)) is not None:
        return declined
    (x, w), attrs = conv.inputs[:2], conv.attrs
    *window, width, taken, made = w.shape
    size, count, stride, before = (
        x.shape[-2],
        conv.output.shape[-2],
        attrs["strides"][-1],
        attrs["pads"][-1][0],
    )
    if not w.is_constant or {type(size), type(before)} != {int} or before < 0 or attrs["dilations"][-1] != 1:
        return Declined("the filter or the row's length varies, or the row is cropped or dilated")
    together = 1 if made >= _FULL_LANES else 4  # output pixels
    run = together * stride  # input pixels
    if not 1 < taken <= _MOST_CHANNELS or run == 1:
        return Declined(f"it is for 2 or {_MOST_CHANNELS} channels, under a stride or with few filters")
    if not forced and made >= _FAST_ALREADY:
        return Declined(f"XLA is as fast by itself with {_FAST_ALREADY} filters or more")
    lead = -before % run  # zeros that make the padding a whole number of runs
    reach = ceil_div(lead + (together - 1) * stride + width, run)
    wide = np.zeros((*window, reach * run, taken, together, made), w.dtype)
    for pixel in range(together):
        wide[..., lead + pixel * stride : lead + pixel * stride + width, :, pixel, :] = w.data
    runs, results, first = ceil_div(size, run), ceil_div(count, together), (before + lead) // run
    untouched = ((0, 0),) * len(window)
    x = build.reshape(padded(x, (*untouched, (0, -size % run))), (*x.shape[:-2], runs, run * taken))
    y = conv.replace(
        x,
        wide.reshape(*window, -1, run * taken, together * made),
        strides=(*attrs["strides"][:-1], 1),
        pads=(*attrs["pads"][:-1], (first, max(results + reach - 1 - runs - first, 0))),
        activation=None,
    )
    y = build.reshape(y, (*y.shape[:-2], y.shape[-2] * together, made))
    return finished(padded(y, (*untouched, (0, count - y.shape[-2]))), conv)
