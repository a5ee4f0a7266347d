"""Functions of 8-bit codes. There are only 256 of them, so the lowering works out every answer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.formats.tensorflow.lite.dispatch import integer_kernel
from nnkit.formats.tensorflow.lite.scaling import c_round, fixed_point, is_quantized, scale_and_zero
from nnkit.ir import Array, Value, emit
from nnkit.ops import Arrays, build
from nnkit.ops.activations import activate
from nnkit.ops.fixed_point import shift_ties_away, shift_ties_up

_CURVES: dict[str, Callable[[Array], Array]] = {
    "LOGISTIC": lambda x: activate(Arrays(), x, "sigmoid"),
    "TANH": np.tanh,
    "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
    "EXP": np.exp,
    "LOG": lambda x: np.log(np.maximum(x, 0)),
}


def _lookup(x: Value, out: Value, answer: Callable[[Array], Array]) -> Any:
    """`answer` takes steps from the input's zero to steps from the result's."""
    if x.dtype.itemsize > 1:
        return None
    codes = np.arange(256).astype(x.dtype)  # as indices, negative codes count from the end
    with np.errstate(all="ignore"):
        steps = np.nan_to_num(answer(codes.astype(np.int64) - scale_and_zero(x)[1]))
    limits = np.iinfo(out.dtype)
    table = np.clip(steps + scale_and_zero(out)[1], limits.min, limits.max).astype(out.dtype)
    return emit("gather", table, x, axis=0)


def _curve(function: Callable[[Array], Array], x: Value, *, out: Value) -> Any:
    before, after = scale_and_zero(x)[0], scale_and_zero(out)[0]
    return _lookup(x, out, lambda steps: c_round(function(steps.astype(np.float32) * before) * (1 / after)))


for _name, _function in _CURVES.items():
    integer_kernel(_name)(functools.partial(_curve, _function))


@integer_kernel("GELU")
def gelu(x: Value, *, out: Value, approximate: bool = False) -> Any:
    return _curve(lambda reals: activate(Arrays(), reals, "gelu_tanh" if approximate else "gelu"), x, out=out)


@integer_kernel("HARD_SWISH")
def hard_swish(x: Value, *, out: Value) -> Any:
    """`x * gate` in 16-bit fixed point, where the gate climbs from 0 at -3 to 1 at 3."""
    fine = scale_and_zero(x)[0] / 128

    def short(real: Any) -> tuple[int, int]:
        multiplier, exponent = fixed_point(real)
        return min(int(shift_ties_up(multiplier, 16)), 2**15 - 1), int(exponent)

    def saturated(x: Array) -> Array:
        return np.clip(x, -(2**15), 2**15 - 1)

    def answer(steps: Array) -> Array:
        (to_gate, up), (to_output, down) = (
            short(fine / np.float32(3 / 2**15)),
            short(fine / scale_and_zero(out)[0]),
        )
        gate = shift_ties_up(saturated(steps * 128 << max(up - 1, 0)) * to_gate, 15)
        gate = saturated(gate * 2) if up > 0 else shift_ties_away(gate, -up)
        product = ((gate + 2**15) >> 1) * shift_ties_up(steps * 128 * to_output, 15)
        return shift_ties_away(np.trunc(product / 2**15).astype(np.int64), max(-down, 0))

    return _lookup(x, out, answer)


@integer_kernel("CONCATENATION")
def concatenation(*parts: Value, out: Value, axis: int = 0) -> Any:
    """Parts of uint8 may each have a scale of their own."""

    def on_output_scale(x: Value) -> Any:
        if not is_quantized(x) or scale_and_zero(x) == scale_and_zero(out):
            return x
        scale, zero = scale_and_zero(x)
        ratio = scale * (1 / scale_and_zero(out)[0])
        return _lookup(
            x, out, lambda steps: c_round((steps + zero).astype(np.float32) * ratio - zero * ratio)
        )

    return build.concat(list(map(on_output_scale, parts)), axis) if out.dtype == np.uint8 else None


def _times(a: Array, b: Array) -> Array:
    """The product of two numbers with 31 bits after the point."""
    return shift_ties_up(a * b, 31)


def _exp_of_negative(x: Array) -> Array:
    """From 26 bits after the point to 31. A series covers the last quarter; each higher bit is a factor."""

    def fixed(real: float) -> int:
        return round(real * 2**31)

    rest = x % 2**24 - 2**24
    t = rest * 32 + fixed(1 / 8)
    square = _times(t, t)
    tail = _times(shift_ties_away(_times(square, square), 2) + _times(square, t), fixed(1 / 3)) + square
    result = fixed(math.exp(-1 / 8)) + _times(fixed(math.exp(-1 / 8)), t + shift_ties_away(tail, 1))
    for bit in range(24, 31):
        result = np.where(
            (rest - x) >> bit & 1, _times(result, fixed(math.exp(-(2.0 ** (bit - 26))))), result
        )
    return np.where(x == 0, 2**31 - 1, result)


@integer_kernel("SOFTMAX")
def softmax(x: Value, *, out: Value, beta: float = 1.0) -> Any:
    """A table gives the exponential of each distance below the row's maximum. The result spans 0 to 1."""
    if x.dtype.itemsize > 1:
        return None
    multiplier, exponent = fixed_point(min(beta * float(scale_and_zero(x)[0]) * 2**26, 2**31 - 1) / 4)
    distances = np.arange(256) << max(int(exponent) + 2, 0)
    in_reach = distances <= 31 * 2**26
    table = np.where(in_reach, _exp_of_negative(_times(-distances * in_reach, multiplier)), 0)
    codes = build.cast(x, np.int32)
    below = emit("reduce_max", codes, axes=(-1,), keepdims=True) - codes
    total = emit(
        "reduce_sum", emit("gather", shift_ties_away(table, 12), below, axis=0), axes=(-1,), keepdims=True
    )
    limits = np.iinfo(out.dtype)
    steps = (emit("gather", table << limits.bits, below, axis=0) + total * 2**11) / (total * 2**12)
    return build.cast(emit("clip", steps + limits.min, high=limits.max), out.dtype)
