"""An operator's options as attributes: the builtin ones by the schema, the custom ones from a flexbuffer."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnkit.formats.tensorflow.lite.schema import (
    dtype_of,
    enum_name,
    newer_fields,
    schema,
    text,
    union,
    vector,
)
from nnkit.ir import Array

_ENUMS = {
    "padding": "Padding",
    "fused_activation_function": "ActivationFunctionType",
    "mode": "MirrorPadMode",
    "combiner": "CombinerType",
    "comparison_direction": "StablehloComparisonDirection",
    "compare_type": "StablehloComparisonType",
    "kernel_type": "LSTMKernelType",
    "reduce_function": "ReduceWindowFunction",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
}
_DTYPES = ("out_type", "output_type", "idx_out_type", "quantized_bias_type", "in_data_type", "out_data_type")
# LiteRT reads missing options as zeros. These are the ones for which TensorFlow has another default.
_WHEN_MISSING: dict[str, dict[str, Any]] = {
    "tflite.LEAKY_RELU": {"alpha": 0.0},
    "tflite.ONE_HOT": {"axis": 0},
    "tflite.SOFTMAX": {"beta": 0.0},
}


def builtin(op: str, operator: Any) -> dict[str, Any]:
    attrs: dict[str, Any] = dict(_WHEN_MISSING.get(op, {}))
    for group in ("BuiltinOptions", "BuiltinOptions2"):
        kind, table = enum_name(group, getattr(operator, f"{group}Type")()), getattr(operator, group)()
        if table and hasattr(schema(), kind):
            options = union(kind, table)
            for name, field in _fields(kind).items():
                attrs[name] = _option(options, name, field)
            if newer := newer_fields(options):  # as a later version of the op has
                attrs["unknown_options"] = newer
    return attrs


@functools.cache
def _fields(kind: str) -> dict[str, str]:
    """The accessors of an options table, by the schema's own spelling: `stride_w` for `StrideW`."""
    helpers = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|AsNumpy|Length|IsNone)")
    fields = (field for field in vars(getattr(schema(), kind)) if not helpers.fullmatch(field))
    return {re.sub(r"(?<=.)(?=[A-Z])", "_", field).lower(): field for field in fields}


def _option(options: Any, name: str, field: str) -> Any:
    if hasattr(options, f"{field}AsNumpy"):
        return tuple(vector(options, field).tolist())
    value = getattr(options, field)()
    if name in _ENUMS:
        return enum_name(_ENUMS[name], value)
    return dtype_of(value) if name in _DTYPES else text(value) if isinstance(value, bytes) else value


def custom(op: str, stored: Array) -> dict[str, Any]:
    """The entries of a flexbuffer's map. Options in any other form stay bytes, under the name `options`."""
    from flatbuffers import flexbuffers

    if op == "tflite.Convolution2DTransposeBias":  # MediaPipe stores a C struct
        padding, stride_w, stride_h = stored[:12].view("<i4").tolist()
        return {"padding": "SAME" if padding == 1 else "VALID", "stride_w": stride_w, "stride_h": stride_h}
    try:
        root = flexbuffers.GetRoot(stored.tobytes())
        if root.IsMap:
            # Offsets may point at one vector many times, so a few bytes could unfold without end.
            return dict(_plain(root, itertools.repeat(None, 2 * stored.size)))
    except Exception:  # the decoder has no error of its own for bytes that are no flexbuffer
        pass
    return {"options": stored}


def _plain(item: Any, budget: Iterator[None]) -> Any:
    """A flexbuffer's value as an attribute. A map becomes (key, value) pairs."""
    next(budget)
    if item.IsMap:
        keys = item.AsMap.Keys
        return tuple([(keys[i].AsKey, _plain(item.AsMap.Values[i], budget)) for i in range(len(keys))])
    if item.IsVector or item.IsTypedVector or item.IsFixedTypedVector:
        items = (
            item.AsVector
            if item.IsVector
            else item.AsTypedVector
            if item.IsTypedVector
            else item.AsFixedTypedVector
        )
        return tuple([_plain(items[i], budget) for i in range(len(items))])
    return np.frombuffer(item.AsBlob, np.uint8) if item.IsBlob else item.Value
