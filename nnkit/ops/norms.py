"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnkit.ir import Array, Type, Value, emit
from nnkit.loops import Expr, Index, Operand, apply, reduced, stored, where
from nnkit.ops import miscompiles
from nnkit.ops.arrays import Arrays
from nnkit.ops.build import along, cast
from nnkit.ops.composite import composite, in_float32, of_elements
from nnkit.ops.define import core_op, float_dtype, per_element, require_distinct, require_rank
from nnkit.ops.elements import IN_PLACE, ONCE, Place, element, reduction_axes
from nnkit.ops.reductions import mean_of, reduce_max, summed
from nnkit.shapes import Size, broadcast_shapes, require_equal, require_same_shape


def _softmax_type(x: Value, *, axis: int) -> Type:
    return Type(float_dtype(x), x.shape)


def _softmax_parts(x: Value, *, axis: int) -> Any:
    powers = emit("exp", x - emit("reduce_max", x, axes=(axis,), keepdims=True))
    return powers / emit("reduce_sum", powers, axes=(axis,), keepdims=True)


def _below_maximum(xp: Arrays, x: Array, axis: int) -> Array:
    x = xp.widen(x)
    top = reduce_max(xp, x, axes=(axis,), keepdims=True)
    return miscompiles.minus_maximum(xp, x, xp.lax.stop_gradient(top)) if xp.lax else x - top


@core_op("softmax", "norm", _softmax_type, flops=per_element(5), decompose=_softmax_parts)
def softmax(xp: Arrays, x: Array, *, axis: int) -> Array:
    """`exp(x)`, scaled to sum to 1 along an axis."""
    powers = xp.exp(_below_maximum(xp, x, axis))
    return powers / xp.sum(powers, axis=axis, keepdims=True)


def softmax_of(
    row: Callable[[Index], Expr], size: Size, add: Any = summed
) -> tuple[Callable[[Index], Expr], Expr]:
    """The numerators, and their sum."""
    top = stored("top", {}, lambda: reduced("maximum", {"k": size}, row))
    powers = stored("powers", {"k": size}, lambda k: apply("exp", row(k) - top()))
    return powers, stored("whole", {}, lambda: add({"k": size}, powers))()


@element("softmax", ONCE)
def _softmax_element(at: Place, x: Operand, *, axis: int) -> Expr:
    powers, whole = softmax_of(lambda k: x[at.along((axis, k))], x.shape[axis])
    return powers(at[axis]) / whole


def _log_softmax_parts(x: Value, *, axis: int) -> Any:
    x = x - emit("reduce_max", x, axes=(axis,), keepdims=True)
    return x - emit("log", emit("reduce_sum", emit("exp", x), axes=(axis,), keepdims=True))


@core_op("log_softmax", "norm", _softmax_type, flops=per_element(5), decompose=_log_softmax_parts)
def log_softmax(xp: Arrays, x: Array, *, axis: int) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    x = _below_maximum(xp, x, axis)
    # The maximum adds exactly 1 to the sum. Leaving that to log1p keeps what the small terms add.
    is_top = x == 0
    rest = xp.sum(xp.exp(x) - is_top, axis=axis, keepdims=True)
    return x - xp.log1p(rest + (xp.sum(is_top, axis=axis, keepdims=True, dtype=x.dtype) - 1))


@element("log_softmax", ONCE)
def _log_softmax_element(at: Place, x: Operand, *, axis: int) -> Expr:
    def gap(k: Index) -> Expr:
        return x[at.along((axis, k))] - top()

    row = {"k": x.shape[axis]}
    top = stored("top", {}, lambda: reduced("maximum", row, lambda k: x[at.along((axis, k))]))
    ties = stored("ties", {}, lambda: summed(row, lambda k: gap(k).equals(0).cast(top().dtype)) - 1)
    rest = stored("rest", {}, lambda: summed(row, lambda k: where(gap(k).equals(0), 0, apply("exp", gap(k)))))
    return gap(at[axis]) - stored("log_sum", {}, lambda: apply("log1p", rest() + ties()))()


def _norm_type(
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    axes: Sequence[int],
    epsilon: float = 1e-5,
) -> Type:
    require_distinct(axes)
    for value in filter(None, (scale, bias)):
        require_same_shape(
            broadcast_shapes(x.shape, value.shape), x.shape, "scale and bias must not enlarge x"
        )
    return Type(float_dtype(x, scale, bias), x.shape)


def _normalized(
    centred: bool, x: Value, scale: Any = None, bias: Any = None, *, axes: Sequence[int], epsilon: float
) -> Any:
    y = cast(x, np.float32) if x.dtype.itemsize < 4 else x
    y = y - emit("reduce_mean", y, axes=axes, keepdims=True) if centred else y
    y = cast(y / emit("sqrt", emit("reduce_mean", y * y, axes=axes, keepdims=True) + epsilon), x.dtype)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


@composite("rms_norm", "norm", _norm_type, run=in_float32, flops=per_element(4))
def rms_norm(*values: Value, **attrs: Any) -> Any:
    """`x / sqrt(mean(x²) + epsilon) * scale + bias` over `axes`. Scale and bias are optional."""
    return _normalized(False, *values, **attrs)


@composite("layer_norm", "norm", _norm_type, run=in_float32, flops=per_element(7))
def layer_norm(*values: Value, **attrs: Any) -> Any:
    """`rms_norm` of `x` minus its mean. With other `axes`, it is instance and group normalisation too."""
    return _normalized(True, *values, **attrs)


def _norm_element(
    centred: bool, at: Place, x: Operand, scale: Operand | None = None, bias: Operand | None = None, *,
    axes: Sequence[int], epsilon: float,
) -> Expr:  # fmt: skip
    """As one kernel, which keeps each row's mean and factor at hand."""

    def cell(*inner: Index) -> Expr:
        return x[at.along(*zip(sorted(axes), inner, strict=True))]

    def square(*inner: Index) -> Expr:
        return centre(cell(*inner)) * centre(cell(*inner))

    def centre(value: Expr) -> Expr:
        return value - mean() if centred else value

    row = reduction_axes([x.shape[axis] for axis in sorted(axes)])
    mean = stored("mean", {}, lambda: mean_of(row, cell))
    y = centre(x[at]) * stored("factor", {}, lambda: 1 / apply("sqrt", mean_of(row, square) + epsilon))()
    y = y * scale.broadcast(at, at.shape) if scale else y
    return y + bias.broadcast(at, at.shape) if bias else y


element("rms_norm", ONCE)(partial(_norm_element, False))
element("layer_norm", ONCE)(partial(_norm_element, True))


def _batch_norm_type(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, axis: int, epsilon: float = 1e-5
) -> Type:
    for value, role in ((scale, "scale"), (bias, "bias"), (mean, "mean"), (variance, "variance")):
        require_rank(value, f"the {role}", 1, 1)
        require_equal(value.shape[0], x.shape[axis], f"the {role} must hold one value per channel")
    return Type(float_dtype(x, scale, bias, mean, variance), x.shape)


def _standardized(
    x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float
) -> Any:
    return (x - mean) * (scale / emit("sqrt", variance + epsilon)) + bias


@composite("batch_norm", "norm", _batch_norm_type, run=in_float32, flops=per_element(3))
def batch_norm(x: Value, *vectors: Value, axis: int, epsilon: float) -> Any:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with stored statistics along `axis`."""
    return _standardized(x, *along(x, axis, *vectors), epsilon=epsilon)


@element("batch_norm", IN_PLACE)
def _batch_norm_element(at: Place, x: Operand, *vectors: Operand, axis: int, epsilon: float) -> Expr:
    return of_elements(_standardized, x[at], *(vector[at[axis]] for vector in vectors), epsilon=epsilon)
