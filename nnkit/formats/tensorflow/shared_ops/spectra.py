"""Fourier transforms of short frames, as products with a matrix, and the parts of complex numbers."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.errors import UnsupportedError
from nnkit.formats.checks import checked
from nnkit.formats.dialects import lowers
from nnkit.formats.tensorflow.dialect import numbers
from nnkit.ir import Value, emit
from nnkit.ops import build

_LONGEST_FRAME = 4096


@lowers("matmul", "tf.RFFT tf.RFFT2D tflite.RFFT2D")
def real_fourier(x: Value, lengths: Value) -> Value:
    """Over the last axes, each cut or padded to its length. The very last keeps only half its bins."""
    x = build.cast(x, np.result_type(x.dtype, np.complex64))
    for back, length in enumerate(reversed(numbers(lengths)), start=1):
        if not 1 <= length <= _LONGEST_FRAME:
            raise UnsupportedError(f"a transform's length must be from 1 to {_LONGEST_FRAME}, not {length}")
        rows = build.slice_axis(build.move_axis(x, -back, -1), -1, stop=length)
        bins = emit("iota", size=length // 2 + 1 if back == 1 else length)
        turns = emit("mod", build.unsqueeze(emit("iota", size=rows.shape[-1]), 1) * bins, length)
        roots = np.exp(-2j * np.pi * np.arange(length) / length).astype(x.dtype)
        x = build.move_axis(rows @ emit("gather", roots, turns, axis=0), -1, -back)
    return x


@lowers("elementwise", "tf.Real tflite.REAL")
def real_part(x: Value) -> Any:
    return build.cast(x, np.finfo(x.dtype).dtype)


@lowers("elementwise", "tf.Imag tflite.IMAG")
def imaginary_part(x: Value) -> Any:
    """A quarter turn would make NaN of it beside an infinite real part, so its bits are read if they fit."""
    if x.dtype == np.complex64:
        bits = emit("shift_right", emit("bitcast", x, dtype=np.uint64), 32)
        return emit("bitcast", build.cast(bits, np.uint32), dtype=np.float32)
    finite = emit("abs", real_part(x)) < np.inf
    return real_part(checked(x, finite, "in complex128, the real part must be finite. Use complex64.") * -1j)


lowers("elementwise", "tf.ComplexAbs tflite.COMPLEX_ABS")(lambda x: real_part(emit("abs", x)))
