"""Lowering JAX's elementwise primitives and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.formats.jax.dialect import NoCoreOp, lowers
from nnkit.formats.numerics import erfc, saturating_cast
from nnkit.ir import Node, Value, emit, is_float, is_integer
from nnkit.ops import build

_SAME_NAME = (
    "abs acos acosh add and asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log1p neg not or "
    "rsqrt shift_left sign sin sinh sqrt sub tan tanh xor"
)
_CORE_OPS = {name: name for name in _SAME_NAME.split()} | {
    "add_any": "add",
    "eq": "equal",
    "le": "less_equal",
    "logistic": "sigmoid",
    "lt": "less",
    "max": "maximum",
    "min": "minimum",
}
_FORMULAS: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: emit("minimum", emit("maximum", x, low), high),
    "exp2": lambda x: emit("pow", 2, x),
    "ge": lambda a, b: a >= b,
    "gt": lambda a, b: a > b,
    "is_finite": lambda x: emit("abs", x) < math.inf,
    "log2": lambda x: emit("log", x) / math.log(2),
    "ne": lambda a, b: ~emit("equal", a, b),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "pow": lambda x, y: emit("pow", x, build.cast(y, x.dtype)),
    "square": lambda x: x * x,
}
BROADCASTING = frozenset(f"jax.{name}" for name in (*_CORE_OPS, *_FORMULAS, "div", "mul", "rem", "select_n"))
"""The ops whose lowerings stretch their inputs as NumPy does."""


def _primitive(node: Node) -> str:
    return node.op.rpartition(".")[2]


@lowers(*_CORE_OPS)
def _same(node: Node, *inputs: Value) -> Any:
    return emit(_CORE_OPS[_primitive(node)], *inputs)


@lowers(*_FORMULAS)
def _formula(node: Node, *inputs: Value) -> Any:
    return _FORMULAS[_primitive(node)](*inputs)


@lowers("nn.gelu", "nn.log_softmax", "nn.relu", "nn.silu", "nn.softmax", "nn.softplus")
def _composite(node: Node, x: Value) -> Any:
    return emit(_primitive(node), x, **node.attrs)


@lowers("stop_gradient")
def _stop_gradient(node: Node, x: Value) -> Any:
    return emit("stop_gradient", x) if is_float(x.dtype) else x


@lowers("mul")
def _mul(node: Node, a: Value, b: Value) -> Any:
    return build.cast(a, node.output.dtype) * build.cast(b, node.output.dtype)


@lowers("div", "rem")
def _divide(node: Node, a: Value, b: Value) -> Any:
    if is_float(b.dtype) or (b.is_constant and b.data.all()):
        return emit(_primitive(node), a, b)
    by_zero = emit("equal", b, 0)  # XLA then gives all bits set, and leaves the whole as the remainder
    result = emit(_primitive(node), a, emit("where", by_zero, 1, b))
    return emit("where", by_zero, ~np.zeros((), a.dtype) if node.op == "jax.div" else a, result)


@lowers("erfc")
def _erfc(node: Node, x: Value) -> Any:
    if x.dtype.itemsize > 4:
        raise NoCoreOp
    return erfc(x)


@lowers("select_n")
def _select(node: Node, which: Value, result: Value, *cases: Value) -> Any:
    for index, case in enumerate(cases, 1):
        result = emit("where", which if which.dtype == bool else which >= index, case, result)
    return result


@lowers("integer_pow")
def _integer_pow(node: Node, x: Value, *, y: int) -> Any:
    if y == 0:
        return build.full(x.shape, 1, x.dtype)
    result = x
    for bit in f"{abs(y):b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result if y > 0 else 1 / result


@lowers("round")
def _round(node: Node, x: Value, *, rounding_method: str) -> Any:
    if rounding_method == "to_nearest_even":
        return emit("round", x)
    even = emit("round", x)
    is_tie = emit("equal", emit("abs", x - even), 0.5)  # exact, where x - floor(x) is not
    return emit("where", is_tie, x + emit("sign", x) * 0.5, even)


@lowers("shift_right_arithmetic", "shift_right_logical")
def _shift_right(node: Node, x: Value, by: Value) -> Any:
    dtype = np.dtype(f"{'u' if node.op.endswith('logical') else 'i'}{x.dtype.itemsize}")
    return build.cast(emit("shift_right", build.cast(x, dtype), build.cast(by, dtype)), x.dtype)


@lowers("convert_element_type")
def _convert(node: Node, x: Value) -> Any:
    dtype = node.output.dtype
    if is_float(x.dtype) and is_integer(dtype):
        return saturating_cast(x, dtype)
    if x.is_constant and not x.shape:
        return build.constant(x.data.astype(dtype))
    return build.cast(x, dtype)


@lowers("bitcast_convert_type")
def _bitcast(node: Node, x: Value) -> Any:
    return emit("bitcast", x, dtype=node.output.dtype)


@lowers("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_mean")
def _reduce(node: Node, x: Value, *, axes: Any, keepdims: bool = False) -> Any:
    return emit(_primitive(node), x, axes=axes, keepdims=keepdims) if axes else x


@lowers("psum")
def _sum_over_mapped_axis(node: Node, *inputs: Value, axes: Any) -> Any:
    return [emit("reduce_sum", x, axes=axes) for x in inputs]


@lowers("reduce_and", "reduce_or")
def _reduce_booleans(node: Node, x: Value, *, axes: Any) -> Any:
    if x.dtype != bool:
        raise NoCoreOp
    return emit("reduce_min" if node.op == "jax.reduce_and" else "reduce_max", x, axes=axes)


@lowers("argmax", "argmin")
def _arg(node: Node, x: Value, *, axes: Any) -> Any:
    return build.cast(emit(_primitive(node), x, axis=axes[0]), node.output.dtype)


@lowers("cumsum", "cumprod")
def _cumulative(node: Node, x: Value, *, axis: int, reverse: bool) -> Any:
    return emit(
        "cumulative", x, axis=axis, combine="add" if node.op == "jax.cumsum" else "mul", reverse=reverse
    )


@lowers("top_k")
def _top_k(node: Node, x: Value, *, k: int, axis: int = -1) -> Any:
    values, indices = emit("top_k", x, k=k, axis=axis, total_order=True)
    return values, build.cast(indices, node.outputs[1].dtype)


@lowers("sort")
def _sort(node: Node, keys: Value, *others: Value, dimension: int, num_keys: int) -> Any:
    if num_keys > 1:
        raise NoCoreOp
    ordered, order = emit("top_k", keys, k=keys.shape[dimension], axis=dimension, largest=False)
    return [ordered, *(emit("gather_elements", other, order, axis=dimension) for other in others)]
