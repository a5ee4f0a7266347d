"""Fourier transforms and window functions. DFT has no cheap decomposition, so it has its own kernel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import if_late, ints, is_known, number, present, runnable
from nnkit.formats.onnx.ops.sources import positions
from nnkit.ir import ABSENT, Array, Type, Value, axis_from_front, data_symbol, emit
from nnkit.ops import Arrays, build
from nnkit.ops.define import float_dtype, require_rank
from nnkit.ops.movement import with_size
from nnkit.shapes import Size, equal, require, require_at_least, window_count


def _dft_type(x: Value, length: Value, axis: Value, *, inverse: int, onesided: int) -> Type:
    if x.shape is None:
        return x.type
    require_rank(x, "the input", 2)
    require(
        "the last dim must be 1 for real or 2 for complex numbers", *(equal(x.shape[-1], n) for n in (1, 2))
    )
    if onesided and not inverse and x.shape[-1] == 2:
        raise ShapeError("a one-sided transform takes a real signal, but the input is complex")
    parts = 1 if inverse and onesided else 2
    if not is_known(axis):
        return Type(float_dtype(x), (*(data_symbol("dft") for _ in x.shape[:-1]), parts))
    along = _signal_axis(number(axis), x.rank)
    if is_known(length):
        size = x.shape[along]
        count = number(length) if length.name else 2 * (size - 1) if inverse and onesided else size
        require_at_least(count, 1, "a Fourier transform needs at least one point")
        count = count // 2 + 1 if onesided and not inverse else count
    else:
        count = data_symbol("dft")
    return Type(float_dtype(x), (*with_size(x.shape[:-1], along, count), parts))


def _signal_axis(axis: int, rank: int) -> int:
    return axis_from_front(axis_from_front(axis, rank), rank - 1)


def _dft(xp: Arrays, x: Array, length: Array, axis: Array, *, inverse: int, onesided: int) -> Array:
    count, along = length.item() if length.size else None, _signal_axis(axis.item(), x.ndim)
    x = xp.widen(x)
    signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    if inverse and onesided:
        return xp.fft.irfft(signal, count, along)[..., None]
    y = (xp.fft.ifft if inverse else xp.fft.rfft if onesided else xp.fft.fft)(signal, count, along)
    return xp.stack([y.real, y.imag], -1)


# On the host, because ONNX's cases expect the rounding of NumPy's transform. JAX can still trace it.
@lowers("other", "onnx.DFT", any_rank=True, on_host=True, infer=_dft_type, kernel=_dft)
def dft(
    x: Value,
    length: Value | None = None,
    axis: Any = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Any:
    if not isinstance(axis, Value):
        axis = build.sizes((-2 if opset >= 20 else 1) if axis is None else axis)
    length, axis = (
        build.sizes(number(v)) if v and is_known(v) else v or ABSENT
        for v in (length and present(length), axis)
    )
    return emit("onnx.DFT", x, length, axis, inverse=inverse, onesided=onesided)


@lowers("other", "onnx.STFT")
def stft(
    signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Any:
    signal = build.unsqueeze(signal, 2) if signal.rank == 2 else signal
    require_rank(signal, "the signal", 3, 3)
    with if_late((signal.shape[0], None, None, 2)):
        hop = number(step)
        width: Size = window.shape[0] if window else ints(length)[0] if length else signal.shape[1]
    require_at_least(hop, 1, "the frames must advance")
    starts = positions(window_count(signal.shape[1], width, hop, 1, (0, 0)), -2) * hop
    frames = emit("gather", signal, starts + positions(width), axis=1)
    frames = frames * build.unsqueeze(window, 1) if window else frames
    return dft(frames, axis=2, onesided=onesided, opset=20)


def _cosine_window(size: Value, periodic: int, dtype: int, *weights: float) -> Value:
    with if_late([None]):
        (count,) = ints(size)
    angle = (
        positions(count, dtype=np.float64) * (2 * math.pi) / build.sizes(count - (not periodic), np.float64)
    )
    first, *terms = (emit("cos", angle * k) * weight for k, weight in enumerate(weights) if k)
    return build.cast(sum(terms, first + weights[0]), runnable(dtype))


@lowers("other", "onnx.HannWindow")
def hann_window(size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@lowers("other", "onnx.HammingWindow")
def hamming_window(
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
    opset: int,
) -> Value:
    alpha, beta = (alpha, beta) if opset >= 29 else (25 / 46, 21 / 46)
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@lowers("other", "onnx.BlackmanWindow")
def blackman_window(size: Value, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@lowers("other", "onnx.MelWeightMatrix")
def mel_weight_matrix(*operands: Value, output_datatype: int = 1) -> Value:
    """One triangle per band, with corners that are evenly spaced in mels and rounded down to a bin."""
    with if_late([None, None]):
        bands, length, rate, lowest, highest = map(number, operands)
    low, high = math.log1p(lowest / 700), math.log1p(highest / 700)
    hertz = 700 * emit("expm1", positions(bands + 2, dtype=np.float64) * ((high - low) / (bands + 2)) + low)
    corners = emit("floor", hertz * (length + 1) / rate)
    left, peak, right = (build.slice_axis(corners, 0, start, start + bands) for start in range(3))
    bins = positions(length // 2 + 1, -2, np.float64)
    flank = emit("maximum", emit("where", bins < peak, peak - left, right - peak), 1)
    return build.cast(emit("relu", 1 - emit("abs", bins - peak) / flank), runnable(output_datatype))
