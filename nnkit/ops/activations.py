"""Activation functions. `ACTIVATIONS` lists those that conv and linear can apply to their own result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.ir import OPS, Array, Trait, Type, Value, emit
from nnkit.loops import Expr
from nnkit.ops.arrays import Arrays
from nnkit.ops.define import core_op, float_dtype, per_element, require_choice, unchanged
from nnkit.ops.elements import on_elements, pointwise

ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "relu": ("relu", {}),
    "relu6": ("clip", {"low": 0, "high": 6}),
    "sigmoid": ("sigmoid", {}),
    "tanh": ("tanh", {}),
    "silu": ("silu", {}),
    "gelu": ("gelu", {"approximate": False}),
    "gelu_tanh": ("gelu", {"approximate": True}),
}


def require_activation(activation: str | None) -> None:
    require_choice(activation, "the activation", (None, *ACTIVATIONS))


def activate(xp: Arrays, x: Array, activation: str | None) -> Array:
    if activation is None:
        return x
    op, attrs = ACTIVATIONS[activation]
    kernel = OPS[op].kernel
    assert kernel is not None
    return kernel(xp, x, **attrs)


def emit_activation(x: Value, activation: str | None) -> Value:
    return x if activation is None else emit(ACTIVATIONS[activation][0], x, **ACTIVATIONS[activation][1])


def activated(x: Expr, activation: str | None) -> Expr:
    return (
        x if activation is None else on_elements(ACTIVATIONS[activation][0], x, **ACTIVATIONS[activation][1])
    )


def _activation(name: str, infer: Callable[..., Type], cost: int, decompose: Any) -> Any:
    pointwise(name)(decompose)  # its parts, said of single elements
    return core_op(
        name,
        "activation",
        infer,
        traits=Trait.ELEMENTWISE | Trait.ACTIVATION,
        flops=per_element(cost),
        decompose=decompose,
    )


def _of_floats(x: Value) -> Type:
    return Type(float_dtype(x), x.shape)


@_activation("relu", unchanged, 1, lambda x: emit("maximum", x, 0))
def relu(xp: Arrays, x: Array) -> Array:
    """`max(x, 0)`."""
    if xp.lax:  # for its derivative at 0, which is 0 and not the half that `maximum` gives
        return xp.jax.nn.relu(x)
    return np.maximum(x, np.zeros((), x.dtype))


@_activation("sigmoid", _of_floats, 3, lambda x: 1 / (1 + emit("exp", -x)))
def sigmoid(xp: Arrays, x: Array) -> Array:
    """`1 / (1 + exp(-x))`."""
    return xp.lax.logistic(x) if xp.lax else 1 / (1 + np.exp(-xp.widen(x)))


@_activation("silu", _of_floats, 4, lambda x: x * emit("sigmoid", x))
def silu(xp: Arrays, x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return x * sigmoid(xp, x)


def _softplus_parts(x: Value) -> Any:
    return emit("relu", x) + emit("log1p", emit("exp", -emit("abs", x)))


@_activation("softplus", _of_floats, 4, _softplus_parts)
def softplus(xp: Arrays, x: Array) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return xp.logaddexp(xp.widen(x), 0)


def _leaky_relu_type(x: Value, *, slope: float = 0.01) -> Type:
    return _of_floats(x)


@_activation("leaky_relu", _leaky_relu_type, 2, lambda x, *, slope: emit("where", x < 0, x * slope, x))
def leaky_relu(xp: Arrays, x: Array, *, slope: float) -> Array:
    """`x * slope` where `x` is negative, else `x`."""
    return xp.maximum(x, x * slope) if 0 < slope <= 1 and not xp.lax else xp.where(x < 0, x * slope, x)


def _hard_sigmoid_type(x: Value, *, slope: float = 1 / 6, offset: float = 0.5) -> Type:
    return _of_floats(x)


def _hard_sigmoid_parts(x: Value, *, slope: float, offset: float) -> Any:
    return emit("clip", x * slope + offset, low=0, high=1)


@_activation("hard_sigmoid", _hard_sigmoid_type, 4, _hard_sigmoid_parts)
def hard_sigmoid(xp: Arrays, x: Array, *, slope: float, offset: float) -> Array:
    """`x * slope + offset`, clipped to between 0 and 1."""
    return xp.clip(xp.widen(x) * slope + offset, 0, 1)


_CUBIC, _TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)


def _gelu_type(x: Value, *, approximate: bool = False) -> Type:
    return _of_floats(x)


def _gelu_parts(x: Value, *, approximate: bool) -> Any:
    if approximate:
        return x * 0.5 * (1 + emit("tanh", (x + x * x * x * _CUBIC) * _TANH_SCALE))
    return x * 0.5 * (1 + emit("erf", x * math.sqrt(0.5)))


@_activation("gelu", _gelu_type, 8, _gelu_parts)
def gelu(xp: Arrays, x: Array, *, approximate: bool) -> Array:
    """`x` times the normal distribution's CDF at `x`, or its `tanh` approximation."""
    x = xp.widen(x)
    curve = xp.tanh((x + x * x * x * _CUBIC) * _TANH_SCALE) if approximate else xp.erf(x * math.sqrt(0.5))
    return x * 0.5 * (1 + curve)
