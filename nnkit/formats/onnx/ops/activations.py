"""Activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import by_definition, is_known, number
from nnkit.formats.onnx.ops.elementwise import scaled
from nnkit.formats.onnx.ops.norms import per_channel
from nnkit.ir import Value, emit, is_float
from nnkit.ops import build
from nnkit.ops.define import require_choice


def _affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Any:
    return x * alpha + beta


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Any:
    return emit("tanh", x * beta) * alpha


# Recurrent and fused ops name their activations. The first two are no ops of their own.
NAMED: dict[str, Callable[..., Any]] = {
    "affine": _affine,
    "scaledtanh": _scaled_tanh,
    "tanh": lambda x: emit("tanh", x),
}


def _activation(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: NAMED.setdefault(
        name.lower(), lowers("activation", f"onnx.{name}", size_blind=True)(function)
    )


_activation("Relu")(lambda x: emit("relu", x))
_activation("Sigmoid")(lambda x: emit("sigmoid", x))
_activation("Softplus")(lambda x: emit("softplus", x))
_activation("Softsign")(lambda x: x / (1 + emit("abs", x)))
_activation("HardSwish")(lambda x: x * emit("hard_sigmoid", x))
_activation("Mish")(lambda x: x * emit("tanh", emit("softplus", x)))
lowers("activation", "onnx.GeGLU onnx.SwiGLU", size_blind=True)(by_definition)


@_activation("Clip")
def clip(x: Value, min: Any = None, max: Any = None) -> Any:
    if all(is_known(bound) for bound in (min, max) if isinstance(bound, Value)):
        return emit("clip", x, low=number(min), high=number(max))
    for op, bound in (("maximum", min), ("minimum", max)):
        x = x if bound is None else emit(op, x, build.reshape(bound, ()))
    return x


@_activation("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Any:
    return emit("leaky_relu", x, slope=alpha)


@lowers("activation", "onnx.PRelu", size_blind=True)
def parametric_relu(x: Value, slope: Value, *, opset: int) -> Any:
    slope = per_channel(slope, x.rank) if opset < 7 and slope.rank == 1 else slope
    if is_known(slope) and slope.size == 1 and slope.rank <= x.rank and is_float(x.dtype):
        return leaky_relu(x, alpha=number(slope))
    return emit("where", x < 0, x * slope, x)


@_activation("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Any:
    return emit("where", x > alpha, x, 0)


@_activation("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return emit("hard_sigmoid", x, slope=alpha, offset=beta)


@_activation("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Any:
    return emit("where", x < 0, scaled(emit("expm1", x), alpha), x)


@_activation("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return scaled(elu(x, alpha=alpha), gamma)


@_activation("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Any:
    return emit("where", x < 0, scaled(emit("expm1", scaled(x, 1 / alpha)), alpha), x)


@lowers("activation", "onnx.Gelu", size_blind=True)
def gelu(x: Value, *, approximate: str = "none") -> Any:
    require_choice(approximate, "approximate", ("none", "tanh"))
    return emit("gelu", x, approximate=approximate == "tanh")


@lowers("activation", "onnx.Swish", size_blind=True)
def swish(x: Value, *, alpha: float = 1.0) -> Any:
    return emit("silu", x) if alpha == 1 else x * emit("sigmoid", x * alpha)


@lowers("activation", "onnx.Shrink", size_blind=True)
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    y = x if is_float(x.dtype) else build.cast(x, np.float64)
    return build.cast(emit("where", y < -lambd, y + bias, emit("where", y > lambd, y - bias, 0)), x.dtype)
