"""The ops that TensorFlow Lite spells in its own way, on floats and plain integers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.formats.dialects import holds_dims, lowers
from nnkit.formats.numerics import saturating_cast
from nnkit.formats.tensorflow.lite.dispatch import activated
from nnkit.formats.tensorflow.lite.scaling import dequantize, is_quantized, quantize
from nnkit.formats.tensorflow.shared_ops import arithmetic, movement, spectra
from nnkit.formats.tensorflow.shared_ops.control import inline
from nnkit.ir import Graph, Value, emit, is_float, is_integer
from nnkit.ops import build
from nnkit.ops.define import require_rank
from nnkit.shapes import require_at_least

for _name in ("RELU_N1_TO_1", "RELU_0_TO_1"):
    lowers("activation", f"tflite.{_name}")(functools.partial(activated, activation=_name))
lowers("activation", "tflite.HARD_SWISH")(lambda x: x * emit("hard_sigmoid", x))
lowers("activation", "tflite.PRELU")(lambda x, slope: emit("where", x < 0, x * slope, x))
lowers("movement", "tflite.DENSIFY", keeps_codes=True)(lambda x: x)  # the reader has done it
lowers("movement", "tflite.copy", keeps_codes=True)(lambda x: x)


@lowers("activation", "tflite.GELU")
def gelu(x: Value, *, approximate: bool = False) -> Any:
    return emit("gelu", x, approximate=approximate)


@lowers("elementwise", "tflite.CAST", ignores="in_data_type out_data_type", keeps_codes=True)
def cast(x: Value, *, out: Value) -> Any:
    """A complex number counts by its real part, even as a boolean."""
    x = spectra.real_part(x) if x.dtype.kind == "c" and out.dtype.kind != "c" else x
    if is_float(x.dtype) and is_integer(out.dtype) and not holds_dims(x):
        return saturating_cast(x, out.dtype)
    return arithmetic.cast(x, out=out)


def _select(choose: Any, *operands: Value, stored_shape: Sequence[int] = ()) -> Any:
    """If every tensor holds one element, the result has the shape that the file gives it."""
    if all(x.size == 1 for x in operands) and set(stored_shape) <= {1}:
        return build.reshape(emit("where", *operands), stored_shape)
    return choose(*operands)


lowers("elementwise", "tflite.SELECT", keeps_codes=True)(functools.partial(_select, arithmetic.select))
lowers("elementwise", "tflite.SELECT_V2", keeps_codes=True)(
    functools.partial(_select, functools.partial(emit, "where"))
)


@lowers("norm", "tflite.L2_NORMALIZATION")
def l2_normalization(x: Value) -> Any:
    return x / emit("maximum", emit("sqrt", emit("reduce_sum", x * x, axes=(-1,), keepdims=True)), 1e-6)


@lowers("norm", "tflite.LOCAL_RESPONSE_NORMALIZATION")
def local_response(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Any:
    return arithmetic.local_response(x, radius, bias, alpha, beta)


@lowers("quantization", "tflite.FAKE_QUANT", keeps_codes=True)
def fake_quant(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Any:
    return arithmetic.fake_quantize(x, min, max, num_bits, narrow_range)


@lowers("quantization", "tflite.QUANTIZE", keeps_codes=True)
def quantize_floats(x: Value, *, out: Value) -> Value:
    return quantize(x, out)


@lowers("quantization", "tflite.DEQUANTIZE", keeps_codes=True)
def to_floats(x: Value, *, out: Value) -> Any:
    return dequantize(x) if is_quantized(x) else arithmetic.cast(x, out=out)


@lowers("movement", "tflite.RESHAPE", keeps_codes=True)
def reshape(x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()) -> Value:
    if shape and shape.rank == 1 and (shape.dtype == np.int32 or not new_shape):
        return movement.reshape(x, shape)
    is_scalar = tuple(new_shape) == (0,)  # as old converters spell it
    return build.reshape(x, () if is_scalar else new_shape)


@lowers("movement", "tflite.CONCATENATION", keeps_codes=True)
def concatenation(*parts: Value, axis: int = 0) -> Value:
    return build.concat(parts, axis)


@lowers("movement", "tflite.SPLIT", keeps_codes=True)
def split(axis: Value, x: Value, *, num_splits: int) -> Any:
    return movement.split_evenly(axis, x, num_splits)


@lowers("indexing", "tflite.DYNAMIC_UPDATE_SLICE", keeps_codes=True)
def dynamic_update_slice(x: Value, update: Value, starts: Value) -> Any:
    """The starts are clamped, so that the update fits."""
    require_rank(update, "the update", x.rank, x.rank)
    covered: Any = True
    for axis, (size, length) in enumerate(zip(x.shape, update.shape, strict=True)):
        require_at_least(size, length, "the update must fit inside the tensor")
        if size != length:
            start = emit("minimum", emit("maximum", movement.element(starts, axis), 0), size - length)
            at = movement.run_from(-start, size)
            update = emit("gather", update, emit("minimum", emit("maximum", at, 0), length - 1), axis=axis)
            inside = build.unsqueeze((at >= 0) & (at < length), *range(1, x.rank - axis))
            covered = inside if covered is True else covered & inside
    return update if covered is True else emit("where", covered, update, x)


@lowers(
    "control",
    "tflite.STABLEHLO_COMPOSITE",
    ignores="name version composite_attributes composite_attributes_format",
    keeps_codes=True,
    any_rank=True,
)
def composite(*arguments: Value, decomposition: Graph) -> list[Value]:
    return inline(decomposition, arguments)
