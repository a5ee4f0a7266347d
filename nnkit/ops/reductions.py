"""Ops that combine or order the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.ir import DTYPES, Array, DType, Node, Type, Value, is_float
from nnkit.ops.arrays import Arrays
from nnkit.ops.contents import elements
from nnkit.ops.define import core_op, require_choice, require_distinct
from nnkit.ops.elementwise import div
from nnkit.ops.movement import with_size
from nnkit.shapes import Dim, Size, require_at_least


def lowest_value(dtype: DType) -> Any:
    """What a maximum starts from."""
    return -math.inf if is_float(dtype) else False if dtype.kind == "b" else int(np.iinfo(dtype).min)


def highest_value(dtype: DType) -> Any:
    return math.inf if is_float(dtype) else True if dtype.kind == "b" else int(np.iinfo(dtype).max)


def _input_size(node: Node) -> Size:
    return node.inputs[0].size


def _reduce_type(x: Value, *, axes: Sequence[int], keepdims: bool = False) -> Type:
    require_distinct(axes)
    kept = (1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes)
    return Type(x.dtype, tuple(kept))


def _reduction(name: str, on_dims: Callable[..., Array] | None = None) -> Any:
    def symbolic(inputs: Sequence[Value], attrs: Mapping[str, Any], dtype: DType) -> Array:
        items = elements(inputs[0])
        holds_sizes = dtype in (np.int32, np.int64)
        if on_dims is None or not holds_sizes or not all(isinstance(x, int | Dim) for x in items.flat):
            return None
        return on_dims(items, axis=attrs["axes"], keepdims=attrs["keepdims"])

    return core_op(name, "reduction", _reduce_type, symbolic=symbolic, flops=_input_size)


@_reduction("reduce_sum", np.sum)
def reduce_sum(xp: Arrays, x: Array, *, axes: Sequence[int], keepdims: bool) -> Array:
    """The sum over `axes`; 0 over an empty one."""
    return xp.sum(xp.widen(x), axis=axes, keepdims=keepdims, dtype=None if is_float(x.dtype) else x.dtype)


@_reduction("reduce_prod", np.prod)
def reduce_prod(xp: Arrays, x: Array, *, axes: Sequence[int], keepdims: bool) -> Array:
    """The product over `axes`; 1 over an empty one."""
    return xp.prod(xp.widen(x), axis=axes, keepdims=keepdims, dtype=None if is_float(x.dtype) else x.dtype)


@_reduction("reduce_mean")
def reduce_mean(xp: Arrays, x: Array, *, axes: Sequence[int], keepdims: bool) -> Array:
    """The mean over `axes`. Integers round toward zero."""
    total = xp.sum(xp.widen(x), axis=axes, keepdims=keepdims)
    return div(xp, total, np.asarray(math.prod(x.shape[axis] for axis in axes), total.dtype))


@_reduction("reduce_max")
def reduce_max(xp: Arrays, x: Array, *, axes: Sequence[int], keepdims: bool) -> Array:
    """The maximum over `axes`; the dtype's lowest value over an empty one."""
    return xp.max(x, axis=axes, keepdims=keepdims, initial=None if x.size else lowest_value(x.dtype))


@_reduction("reduce_min")
def reduce_min(xp: Arrays, x: Array, *, axes: Sequence[int], keepdims: bool) -> Array:
    """The minimum over `axes`; the dtype's highest value over an empty one."""
    return xp.min(x, axis=axes, keepdims=keepdims, initial=None if x.size else highest_value(x.dtype))


def _arg_type(x: Value, *, axis: int, keepdims: bool = False) -> Type:
    require_at_least(x.shape[axis], 1, "the axis must have an element to choose")
    return Type(DTYPES["i64"], _reduce_type(x, axes=(axis,), keepdims=keepdims).shape)


@core_op("argmax", "reduction", _arg_type, flops=_input_size)
def argmax(xp: Arrays, x: Array, *, axis: int, keepdims: bool) -> Array:
    """The index of the first maximum."""
    return _first(xp, x, "max", axis, keepdims)


@core_op("argmin", "reduction", _arg_type, flops=_input_size)
def argmin(xp: Arrays, x: Array, *, axis: int, keepdims: bool) -> Array:
    """The index of the first minimum."""
    return _first(xp, x, "min", axis, keepdims)


def _first(xp: Arrays, x: Array, extreme: str, axis: int, keepdims: bool) -> Array:
    if not xp.lax:
        return getattr(np, f"arg{extreme}")(x, axis=axis, keepdims=keepdims)
    # A user's jit compiles outside our 64-bit scope, where JAX's argmax cannot take or give 64 bits.
    if x.dtype.itemsize > 4:
        x, extreme = (x == getattr(xp, extreme)(x, axis=axis, keepdims=True)) | (x != x), "max"
    index = getattr(xp.lax, f"arg{extreme}")(x, axis, np.int32)
    return xp.expand_dims(index, axis) if keepdims else index


def _cumulative_type(x: Value, *, axis: int, combine: str = "add", reverse: bool = False) -> Type:
    require_choice(combine, "combine", ("add", "mul"))
    return x.type


@core_op("cumulative", "reduction", _cumulative_type, flops=_input_size)
def cumulative(xp: Arrays, x: Array, *, axis: int, combine: str, reverse: bool) -> Array:
    """Running sums (`combine="add"`) or products (`"mul"`), each including its own element."""
    running = xp.cumsum if combine == "add" else xp.cumprod
    x = xp.widen(x)
    return xp.flip(running(xp.flip(x, axis), axis), axis) if reverse else running(x, axis)


def _top_k_type(
    x: Value, *, k: Size, axis: int, largest: bool = True, total_order: bool = False
) -> list[Type]:
    require_at_least(k, 0, "k cannot be negative")
    require_at_least(x.shape[axis], k, "the axis must hold at least k elements")
    shape = with_size(x.shape, axis, k)
    return [Type(x.dtype, shape), Type(DTYPES["i64"], shape)]


@core_op("top_k", "reduction", _top_k_type, flops=_input_size)
def top_k(
    xp: Arrays, x: Array, *, k: int, axis: int, largest: bool, total_order: bool = False
) -> tuple[Array, Array]:
    """The `k` largest or smallest elements in order, and their indices. Equals keep their order.

    NaN is the largest. In IEEE 754's `total_order`, one whose sign bit is set is the smallest, and -0 < 0.
    """
    keys = xp.widen(x)
    if total_order and is_float(x.dtype):
        bits = x.view(f"i{x.dtype.itemsize}")
        keys = xp.where(bits < 0, bits ^ np.asarray(np.iinfo(bits.dtype).max, bits.dtype), bits)
    if largest:  # a stable sort from the far end, read backwards, keeps equals in order
        order = x.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(keys, axis), axis=axis, stable=True), axis)
    else:
        order = xp.argsort(keys, axis=axis, stable=True)
    order = order[(slice(None),) * axis + (slice(k),)]
    return xp.take_along_axis(x, order, axis), order
