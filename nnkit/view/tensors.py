"""What is in a tensor: its statistics, a histogram, and its elements digit for digit."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nnkit.ir import Array, Quantization
from nnkit.view.labels import clip, count, exact
from nnkit.view.markup import Markup, code, join, tag

_BINS = 40
_CHUNK = 1 << 15  # elements; as float64 they stay in the cache between passes


class Figures(NamedTuple):
    """Of all the finite elements."""

    finite: int
    low: float
    high: float
    mean: float
    std: float


_measured: dict[int, Figures] = {}


def figures(array: Array) -> Figures:
    """A weight cannot change, so it is read once however many pictures show it."""
    if array.flags.writeable:
        return _measure(array)
    if id(array) not in _measured:
        _measured[id(array)] = _measure(array)
        weakref.finalize(array, _measured.pop, id(array), None)
    return _measured[id(array)]


def _measure(array: Array) -> Figures:
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]  # undoes a broadcast
    flags: Any = ["external_loop", "buffered"]
    size, low, high, pivot, total, squares = 0, math.inf, -math.inf, 0.0, 0.0, 0.0
    chunk: Any
    with np.errstate(all="ignore"):
        for chunk in np.nditer(distinct, flags, op_dtypes=["f8"], casting="unsafe", buffersize=_CHUNK):
            least, most = chunk.min(), chunk.max()
            if not (math.isfinite(least) and math.isfinite(most)):
                chunk = chunk[np.isfinite(chunk)]
                least, most = chunk.min(initial=math.inf), chunk.max(initial=-math.inf)
            if not size and chunk.size:
                pivot = chunk[0]  # sums around a typical element lose no digits
            offsets = chunk - pivot
            size, low, high = size + chunk.size, min(low, least), max(high, most)
            total, squares = total + offsets.sum(), squares + np.einsum("i,i", offsets, offsets)
        shift = total / (size or 1)
        std = np.sqrt(max(squares / (size or 1) - shift * shift, 0))
    return Figures(size * (array.size // distinct.size), low, high, pivot + shift, std)


def statistics(array: Array, sample: int) -> Markup:
    """The range, mean and spread of all the elements, and a histogram of at most `sample` of them."""
    array = np.asarray(array)
    if not array.size or array.dtype.kind in "OSUc":
        return Markup()
    finite, low, high, mean, std = figures(array)
    remarks = [f"{array.size - finite:,} not finite"] * (finite < array.size)
    if not finite:
        return tag("div", "nk-dim", remarks)
    digits = ".0f" if array.dtype.kind in "iub" else ".3g"
    remarks[:0] = f"{low:{digits}} to {high:{digits}}", f"mean {mean:.3g}", f"std {std:.3g}"
    remarks += [f"bars from {sample:,} samples"] * (array.size > sample)
    return join(_histogram(array, sample, low, high), tag("div", "nk-dim", ", ".join(remarks)))


def _histogram(array: Array, sample: int, low: float, high: float) -> Markup:
    if array.size > sample:
        array = array[np.unravel_index((_places(sample) * array.size).astype(np.int64), array.shape)]
    numbers = np.append(array.astype(np.float64), (low, high)[: 2 * (array.size == sample)])  # the outliers
    numbers = numbers[np.isfinite(numbers)]
    places = (numbers / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else np.full(1, 0.5)
    counts = np.bincount(np.minimum(places * _BINS, _BINS - 1).astype(int), minlength=_BINS)
    heights = np.ceil(20 * counts / counts.max()).astype(int).tolist()
    outline = tag("path", "", d=Markup(f"M0 20{''.join(f'V{20 - height}h1' for height in heights)}V20z"))
    return tag("svg", "nk-histogram", outline, viewBox=f"0 0 {_BINS} 20", preserveAspectRatio="none")


@lru_cache(maxsize=4)
def _places(sample: int) -> Array:
    """Random, since even steps may all fall in one column."""
    return np.sort(np.random.default_rng(0).random(sample))


def elements(array: Array, most: int) -> Markup:
    """The first elements, each row of the last axis on a line."""
    first = array.flat[:most]
    texts = [
        clip(text, 80) for text in first.astype(str if first.dtype.kind in "fiub" else object).astype(str)
    ]
    width = max(array.shape[-1], 1) if array.ndim else 1
    rows = [", ".join(texts[at : at + width]) for at in range(0, len(texts), width)]
    listed = "\n".join(f"[{row}]" for row in rows[:-1]), f"[{rows[-1]}{', …' * (len(texts) < array.size)}]"
    return _folded("value", len(texts), array.size, "\n".join(listed).lstrip())


def scales(note: Quantization, most: int) -> Markup:
    """How a quantised value's integers stand for real numbers."""
    if len(note.scale) == 1:
        return tag("div", "", code(f"scale {exact(note.scale[0])}, zero {note.zero_point[0]}"))
    pairs: Sequence[Any] = list(zip(note.scale[:most], note.zero_point, strict=False))
    lines = (f"{channel}: {exact(scale)}, zero {zero}" for channel, (scale, zero) in enumerate(pairs))
    span = f"scales {min(note.scale):.3g} to {max(note.scale):.3g} on axis {note.axis}"
    return join(tag("div", "", code(span)), _folded("scale", len(pairs), len(note.scale), "\n".join(lines)))


def _folded(noun: str, shown: int, total: int, text: str) -> Markup:
    title = f"the first {shown:,} of " * (shown < total) + count(total, noun)
    return tag("details", "", tag("summary", "", title), tag("pre", "", text))
