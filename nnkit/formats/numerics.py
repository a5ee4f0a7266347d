"""Functions that several dialects have and the core lacks, spelled in core ops."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from nnkit.ir import DType, Value, emit
from nnkit.ops import build


def erfc(x: Value) -> Any:
    """`1 - erf(x)` is 0 from x = 4 or 6 on, so this is `exp(-x²)` times a polynomial."""
    dtype, x = x.dtype, x if x.dtype == np.float64 else build.cast(x, np.float32)
    t = 2 / (2 + emit("abs", x))
    centred, coefficients = t - 0.5, _erfc_coefficients(26 if dtype == np.float64 else 10)
    scaled = functools.reduce(lambda total, coefficient: total * centred + coefficient, coefficients)
    tail = scaled * t * emit("exp", -(x * x))
    return build.cast(emit("where", x < 0, 2 - tail, tail), dtype)


@functools.cache
def _erfc_coefficients(degree: int) -> list[float]:
    """Highest power of `t - 1/2` first: `erfc(x) * exp(x²) / t` for `t = 2 / (2 + x)`."""
    from scipy.special import erfcx

    fit = np.polynomial.Chebyshev.interpolate(
        lambda s: erfcx(2 / (s + 0.5) - 2) / (s + 0.5), degree, domain=(-0.5, 0.5)
    )
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef[::-1]))


def atan2(y: Value, x: Value) -> Any:
    """The angle of a point, found in the first octant and mirrored. Zeros count with their signs."""

    def is_negative(z: Value) -> Any:
        return (z < 0) | (1 / z < 0)

    rise, run = emit("abs", y), emit("abs", x)
    slope = emit("minimum", rise, run) / emit("maximum", rise, run)
    angle = emit("atan", emit("where", emit("equal", rise, run), build.cast(run > 0, x.dtype), slope))
    angle = emit("where", rise > run, np.pi / 2 - angle, angle)
    angle = emit("where", is_negative(x), np.pi - angle, angle)
    return emit("where", is_negative(y), -angle, angle)


def saturating_cast(x: Value, dtype: DType) -> Any:
    """Floats as integers: NaN gives 0, and what does not fit gives the nearest that does."""
    x = x if x.dtype.itemsize >= 4 else build.cast(x, np.float32)
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    top = x.dtype.type(high)
    top = top if int(top) == high else np.nextafter(top, x.dtype.type(0))
    fitting = emit("clip", emit("where", emit("equal", x, x), x, 0), low=float(low), high=float(top))
    whole = build.cast(fitting, dtype)
    return whole if int(top) == high else emit("where", x > top, high, whole)
