"""Arithmetic, logic, casts and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.formats.onnx.dialect import by_definition, is_known, number, onnx_op, runnable
from nnkit.ir import DTYPES, Value, emit, is_float
from nnkit.ops import build
from nnkit.ops.define import require_choice

_SAME = (
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Div Equal Erf Exp Expm1 Floor Less Log "
    "Log1p Mul Neg Not Or Round Sign Sin Sinh Sqrt Sub Tan Tanh Where Xor"
)
_RENAMED = {
    "BitwiseAnd": "and",
    "BitwiseNot": "not",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "LessOrEqual": "less_equal",
}


def _direct(op: str) -> Callable[..., Any]:
    return lambda *inputs: emit(op, *inputs)


def _chained(op: str) -> Callable[..., Any]:
    return lambda *inputs: functools.reduce(_direct(op), inputs)


for _name, _op in ({name: name.lower() for name in _SAME.split()} | _RENAMED).items():
    onnx_op(_name, "elementwise")(_direct(_op))
for _name in ("Relu", "Sigmoid", "Softplus"):
    onnx_op(_name, "activation")(_direct(_name.lower()))
for _name, _op in {"Max": "maximum", "Min": "minimum", "Sum": "add"}.items():
    onnx_op(_name, "elementwise")(_chained(_op))
onnx_op("Greater", "elementwise")(lambda a, b: a > b)
onnx_op("GreaterOrEqual", "elementwise")(lambda a, b: a >= b)
onnx_op("Reciprocal", "elementwise")(lambda x: 1 / x)
onnx_op("Mean", "elementwise")(lambda *inputs: _chained("add")(*inputs) / len(inputs))
onnx_op("IsNaN", "elementwise")(lambda x: ~emit("equal", x, x))
onnx_op("Softsign", "activation")(lambda x: x / (1 + emit("abs", x)))
onnx_op("HardSwish", "activation")(lambda x: x * emit("hard_sigmoid", x))
onnx_op("Mish", "activation")(lambda x: x * emit("tanh", emit("softplus", x)))
by_definition("activation", "GeGLU", "SwiGLU")


@onnx_op("Pow", "elementwise")
def power(base: Value, exponent: Value) -> Value:
    wide = DTYPES["f64"] if is_float(exponent.dtype) and not is_float(base.dtype) else base.dtype
    return build.cast(emit("pow", build.cast(base, wide), build.cast(exponent, wide)), base.dtype)


@onnx_op("Mod", "elementwise")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Any:
    return emit("rem" if fmod else "mod", a, b)


@onnx_op("BitShift", "elementwise")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Any:
    require_choice(direction, "the direction", ("LEFT", "RIGHT"))
    return emit(f"shift_{direction.lower()}", x, amount)


@onnx_op("IsInf", "elementwise")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    if detect_negative and detect_positive:
        return emit("equal", emit("abs", x), math.inf)
    return emit("equal", x, math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@onnx_op("Cast", "elementwise")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return build.cast(x, runnable(to))


@onnx_op("CastLike", "elementwise", any_rank=True)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return build.cast(x, like.dtype)


@onnx_op("BitCast", "elementwise")
def bit_cast(x: Value, *, to: int) -> Any:
    return emit("bitcast", x, dtype=runnable(to))


@onnx_op("Clip", "activation")
def clip(x: Value, min: Any = None, max: Any = None) -> Any:
    bounds = [
        build.reshape(bound, ()) if isinstance(bound, Value) and not is_known(bound) else bound
        for bound in (min, max)
    ]
    if all(is_known(bound) for bound in bounds if isinstance(bound, Value)):
        low, high = map(number, bounds)
        return emit("clip", x, low=low, high=high)
    for op, bound in zip(("maximum", "minimum"), bounds, strict=True):
        x = x if bound is None else emit(op, x, build.reshape(bound, ()))
    return x


@onnx_op("LeakyRelu", "activation")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Any:
    return emit("leaky_relu", x, slope=alpha)


@onnx_op("PRelu", "activation")
def parametric_relu(x: Value, slope: Value) -> Any:
    if is_known(slope) and slope.size == 1 and slope.rank <= x.rank and is_float(x.dtype):
        return leaky_relu(x, alpha=number(slope))
    return emit("where", x < 0, x * slope, x)


@onnx_op("ThresholdedRelu", "activation")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Any:
    return emit("where", x > alpha, x, 0)


@onnx_op("HardSigmoid", "activation")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return emit("hard_sigmoid", x, slope=alpha, offset=beta)


@onnx_op("Elu", "activation")
def elu(x: Value, *, alpha: float = 1.0) -> Any:
    return emit("where", x < 0, scaled(emit("expm1", x), alpha), x)


@onnx_op("Selu", "activation")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return scaled(elu(x, alpha=alpha), gamma)


@onnx_op("Celu", "activation")
def celu(x: Value, *, alpha: float = 1.0) -> Any:
    return emit("where", x < 0, scaled(emit("expm1", scaled(x, 1 / alpha)), alpha), x)


@onnx_op("Gelu", "activation")
def gelu(x: Value, *, approximate: str = "none") -> Any:
    require_choice(approximate, "approximate", ("none", "tanh"))
    return emit("gelu", x, approximate=approximate == "tanh")


@onnx_op("Swish", "activation")
def swish(x: Value, *, alpha: float = 1.0) -> Any:
    return emit("silu", x) if alpha == 1 else x * emit("sigmoid", x * alpha)


@onnx_op("Shrink", "activation")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    y = x if is_float(x.dtype) else build.cast(x, np.float64)
    return build.cast(emit("where", y < -lambd, y + bias, emit("where", y > lambd, y - bias, 0)), x.dtype)


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor
