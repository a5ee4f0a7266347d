"""Between floats and the integers that stand for them."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.ir import Array, Type, Value, dtype_name, emit, is_integer
from nnkit.loops import Expr, Operand, apply, where
from nnkit.loops.values import I32, computed_in
from nnkit.ops.arrays import Arrays
from nnkit.ops.define import common_dtype, core_op, float_dtype, per_element, require_rank
from nnkit.ops.elements import IN_PLACE, Place, element
from nnkit.ops.elementwise import div
from nnkit.shapes import broadcast_shapes, require_equal, require_same_shape


def _require_parameters(x: Value, scale: Value, zero_point: Value, axis: int | None) -> None:
    if not is_integer(zero_point.dtype):
        raise ShapeError(f"the zero point must be an integer, not {dtype_name(zero_point.dtype)}")
    for value in (scale, zero_point):
        if axis is None:
            require_same_shape(
                broadcast_shapes(x.shape, value.shape), x.shape, "the scale must not enlarge x"
            )
        else:
            require_rank(value, "a scale or zero point along an axis", 1, 1)
            require_equal(value.shape[0], x.shape[axis], "there must be one scale and zero point per channel")


def _along(x: Any, axis: int | None, *parameters: Any) -> Any:
    """The parameters, arrays or values, shaped to broadcast along `axis` of `x`."""
    if axis is None:
        return parameters
    shape = (x.shape[axis], *(1,) * (len(x.shape) - axis - 1))
    return [emit("reshape", p, shape=shape) if isinstance(p, Value) else p.reshape(shape) for p in parameters]


def _quantize_type(x: Value, scale: Value, zero_point: Value, *, axis: int | None = None) -> Type:
    float_dtype(x, scale)
    _require_parameters(x, scale, zero_point, axis)
    return Type(zero_point.dtype, x.shape)


def _quantize_parts(x: Value, scale: Value, zero_point: Value, *, axis: int | None) -> Any:
    scale, zero_point = _along(x, axis, scale, zero_point)
    codes = np.iinfo(zero_point.dtype)
    steps = emit("round", x / scale)
    steps = emit("cast", steps, dtype=np.float32) if steps.dtype.itemsize < 4 else steps
    steps = emit("clip", steps + emit("cast", zero_point, dtype=steps.dtype), low=codes.min, high=codes.max)
    return emit("cast", emit("where", emit("equal", steps, steps), steps, codes.min), dtype=zero_point.dtype)


@core_op("quantize", "quantization", _quantize_type, flops=per_element(4), decompose=_quantize_parts)
def quantize(xp: Arrays, x: Array, scale: Array, zero_point: Array, *, axis: int | None) -> Array:
    """`round(x / scale) + zero_point`, saturated to the zero point's dtype. Ties go to the even number.

    Scale and zero point are vectors along `axis`, or broadcast if that is None. NaN gives the lowest code.
    """
    scale, zero_point = _along(x, axis, scale, zero_point)
    codes = np.iinfo(zero_point.dtype)
    steps = xp.round(xp.widen(div(xp, x, scale)))
    steps = xp.clip(steps + zero_point.astype(steps.dtype), codes.min, codes.max)
    return xp.where(xp.isnan(steps), codes.min, steps).astype(zero_point.dtype)


def _parameters_at(at: Place, axis: int | None, *parameters: Operand) -> list[Expr]:
    return [each.broadcast(at, at.shape) if axis is None else each[at[axis]] for each in parameters]


@element("quantize", IN_PLACE)
def _quantize_element(
    at: Place, x: Operand, scale: Operand, zero_point: Operand, *, axis: int | None
) -> Expr:
    (step, zero), codes = _parameters_at(at, axis, scale, zero_point), np.iinfo(zero_point.dtype)
    steps = apply("round", (x[at] / step).rounded(x.dtype)) + zero.cast(step.dtype)
    return apply("minimum", where(steps > codes.min, steps, codes.min), codes.max).cast(zero_point.dtype)


def _dequantize_type(x: Value, scale: Value, zero_point: Value, *, axis: int | None = None) -> Type:
    common_dtype(x, zero_point)
    _require_parameters(x, scale, zero_point, axis)
    return Type(float_dtype(scale), x.shape)


def _dequantize_parts(x: Value, scale: Value, zero_point: Value, *, axis: int | None) -> Any:
    scale, zero_point = _along(x, axis, scale, zero_point)
    steps = emit("cast", x, dtype=np.int32) - emit("cast", zero_point, dtype=np.int32)
    return emit("cast", steps, dtype=scale.dtype) * scale


@core_op("dequantize", "quantization", _dequantize_type, flops=per_element(2), decompose=_dequantize_parts)
def dequantize(xp: Arrays, x: Array, scale: Array, zero_point: Array, *, axis: int | None) -> Array:
    """`(x - zero_point) * scale`, in the scale's dtype."""
    scale, zero_point = _along(x, axis, xp.widen(scale), zero_point)
    return (x.astype(np.int32) - zero_point.astype(np.int32)).astype(scale.dtype) * scale


@element("dequantize", IN_PLACE)
def _dequantize_element(
    at: Place, x: Operand, scale: Operand, zero_point: Operand, *, axis: int | None
) -> Expr:
    step, zero = _parameters_at(at, axis, scale, zero_point)
    return (x[at].cast(I32) - zero.cast(I32)).cast(computed_in(scale.dtype)) * step
