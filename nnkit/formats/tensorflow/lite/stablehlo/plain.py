"""Elementwise ops, movements and products."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.errors import UnsupportedError
from nnkit.formats.dialects import LOWERINGS, lowers
from nnkit.formats.tensorflow.dialect import numbers
from nnkit.formats.tensorflow.lite import float_ops
from nnkit.formats.tensorflow.shared_ops.movement import transposed
from nnkit.ir import Value, emit, is_float
from nnkit.ops import build
from nnkit.ops.windows import LAST
from nnkit.shapes import maximum, require_at_least

_SAME_AS_CORE = {
    "ABS": "abs", "ADD": "add", "AND": "and", "COSINE": "cos", "DIVIDE": "div", "EXPONENTIAL": "exp",
    "FLOOR": "floor", "LOG": "log", "LOGISTIC": "sigmoid", "MAXIMUM": "maximum", "MINIMUM": "minimum",
    "MULTIPLY": "mul", "NEGATE": "neg", "OR": "or", "POWER": "pow", "REMAINDER": "rem", "RSQRT": "rsqrt",
    "SELECT": "where", "SHIFT_LEFT": "shift_left", "SUBTRACT": "sub", "TANH": "tanh",
}  # fmt: skip
_COMPARISONS = {
    "EQ": "EQUAL",
    "NE": "NOT_EQUAL",
    "GE": "GREATER_EQUAL",
    "GT": "GREATER",
    "LE": "LESS_EQUAL",
    "LT": "LESS",
}


def stablehlo(family: str, name: str, **declarations: Any) -> Any:
    return lowers(family, f"tflite.STABLEHLO_{name}", **declarations)


for _name, _op in _SAME_AS_CORE.items():
    stablehlo("elementwise", _name)(functools.partial(emit, _op))
stablehlo("elementwise", "CBRT")(lambda x: emit("sign", x) * emit("pow", emit("abs", x), 1 / 3))
stablehlo("elementwise", "CLAMP")(lambda low, x, high: emit("minimum", emit("maximum", x, low), high))
stablehlo("elementwise", "CONVERT")(float_ops.cast)
stablehlo("movement", "CONCATENATE", keeps_codes=True)(
    lambda *parts, dimension: build.concat(parts, dimension)
)
stablehlo("movement", "RESHAPE", keeps_codes=True)(lambda x, *, stored_shape: build.reshape(x, stored_shape))
stablehlo("movement", "TRANSPOSE", keeps_codes=True)(
    lambda x, *, permutation: build.transpose(x, permutation)
)


@stablehlo("elementwise", "COMPARE")
def compare(a: Value, b: Value, *, comparison_direction: str, compare_type: str) -> Any:
    if compare_type.endswith("TOTAL_ORDER"):
        raise UnsupportedError("floats cannot be compared in their total order")
    return LOWERINGS[f"tflite.{_COMPARISONS[comparison_direction[-2:]]}"].function(a, b)


def along(x: Value, axes: Sequence[int], rank: int) -> Value:
    """`x` with its axes at these places among `rank`, and 1 elsewhere."""
    in_order = build.transpose(x, np.argsort(axes).tolist())
    return build.unsqueeze(in_order, *(axis for axis in range(rank) if axis not in axes))


@stablehlo("movement", "BROADCAST_IN_DIM", keeps_codes=True)
def broadcast_in_dim(x: Value, *, broadcast_dimensions: Sequence[int], stored_shape: Sequence[int]) -> Value:
    return build.broadcast(along(x, broadcast_dimensions, len(stored_shape)), stored_shape)


@stablehlo("shape", "IOTA", keeps_codes=True)
def iota(*, out: Value, iota_dimension: int, stored_shape: Sequence[int]) -> Value:
    counts = emit("iota", size=stored_shape[iota_dimension], dtype=out.dtype)
    return broadcast_in_dim(counts, broadcast_dimensions=[iota_dimension], stored_shape=stored_shape)


@stablehlo("movement", "SLICE", keeps_codes=True)
def static_slice(x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return emit("slice", x, axes=range(x.rank), starts=start_indices, stops=limit_indices, steps=strides)


def padded(x: Value, filler: Value, pads: Sequence[tuple[int, int]], gaps: Sequence[int]) -> Any:
    """With `gaps` cells between neighbours, and `pads` around. The filler need not be a constant."""

    def spread(y: Value) -> Any:
        for axis, gap in enumerate(gaps):
            require_at_least(gap, 0, "the cells between neighbours cannot be negative")
            if gap:
                size, wider = y.shape[axis], [(0, gap * (other == axis + 1)) for other in range(y.rank + 1)]
                shape = (*y.shape[:axis], size * (gap + 1), *y.shape[axis + 1 :])
                y = build.reshape(emit("pad", build.unsqueeze(y, axis + 1), pads=wider), shape)
                y = build.slice_axis(y, axis, 0, maximum(size * (gap + 1) - gap, 0))
        return emit("pad", y, pads=pads)

    if not any(gaps) and not any(map(any, pads)):
        return x
    return emit("where", spread(build.full(x.shape, 1, np.int32)) > 0, spread(x), build.reshape(filler, ()))


@stablehlo("movement", "PAD", keeps_codes=True)
def pad(
    x: Value, filler: Value, *, edge_padding_low: Any, edge_padding_high: Any, interior_padding: Any
) -> Any:
    return padded(x, filler, list(zip(edge_padding_low, edge_padding_high, strict=True)), interior_padding)


@lowers("movement", "tflite.DILATE", keeps_codes=True)
def dilate(x: Value, dilations: Value, filler: Value) -> Any:
    return padded(x, filler, [(0, 0)] * x.rank, [step - 1 for step in numbers(dilations)])


def in_pairs(padding: Sequence[int], count: int) -> list[tuple[int, int]]:
    return list(zip(padding[::2], padding[1::2], strict=True)) or [(0, 0)] * count


@stablehlo("matmul", "DOT_GENERAL", ignores="precision_config")
def dot_general(
    a: Value, b: Value, *, out: Value, lhs_batching_dimensions: Any, rhs_batching_dimensions: Any,
    lhs_contracting_dimensions: Any, rhs_contracting_dimensions: Any,
) -> Any:  # fmt: skip
    left, right = string.ascii_lowercase[: a.rank], list(string.ascii_uppercase[: b.rank])
    shared = (*lhs_batching_dimensions, *lhs_contracting_dimensions)
    for mine, theirs in zip(shared, (*rhs_batching_dimensions, *rhs_contracting_dimensions), strict=True):
        right[theirs] = left[mine]
    free = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    result = "".join([*(left[axis] for axis in lhs_batching_dimensions), *free])
    operands = (build.cast(x, out.dtype) for x in (a, b))
    return emit("einsum", *operands, equation=f"{left},{''.join(right)}->{result}")


@stablehlo("conv", "CONVOLUTION", ignores="precision_config")
def convolution(
    x: Value, w: Value, *, window_strides: Any, padding: Any, lhs_dilation: Any, rhs_dilation: Any,
    window_reversal: Any, input_batch_dimension: int, input_feature_dimension: int,
    input_spatial_dimensions: Any, kernel_input_feature_dimension: int, kernel_output_feature_dimension: int,
    kernel_spatial_dimensions: Any, output_batch_dimension: int, output_feature_dimension: int,
    output_spatial_dimensions: Any, feature_group_count: int, batch_group_count: int,
) -> Value:  # fmt: skip
    if batch_group_count > 1 or any(window_reversal) or not is_float(x.dtype):
        raise UnsupportedError("a convolution must be of floats, with no batch groups and no reversed window")
    x = build.transpose(x, (input_batch_dimension, *input_spatial_dimensions, input_feature_dimension))
    w = transposed(
        w, (*kernel_spatial_dimensions, kernel_input_feature_dimension, kernel_output_feature_dimension)
    )
    ones = (1,) * (x.rank - 2)
    pads, gaps = in_pairs(padding, len(ones)), [step - 1 for step in lhs_dilation or ones]
    x = padded(x, build.constant(0, x.dtype), [(0, 0), *pads, (0, 0)], [0, *gaps, 0])
    windows = {
        "strides": window_strides or ones,
        "dilations": rhs_dilation or ones,
        "pads": [(0, 0)] * len(ones),
    }
    y = emit("conv", x, w, groups=max(feature_group_count, 1), layout=LAST, **windows)
    return along(y, (output_batch_dimension, *output_spatial_dimensions, output_feature_dimension), y.rank)
