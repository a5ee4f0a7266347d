"""Choosing a node's kernel: one op serves floats and codes, which only its tensors tell apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.errors import ShapeError, UnsupportedError
from nnkit.formats.tensorflow.lite.scaling import CLAMPS, dequantize, is_quantized, quantize
from nnkit.formats.tensorflow.ops.dialect import LOWERINGS, F, Lowering, call, keywords
from nnkit.ir import UNKNOWN, Node, Value, dtype_name, emit
from nnkit.ops.define import require_choice

INTEGER_KERNELS: dict[str, Lowering] = {}
"""By op. A kernel returns None to leave a node to the float function."""

STATE_OPERANDS = {
    "tflite.BIDIRECTIONAL_SEQUENCE_LSTM": slice(35, 39),
    "tflite.BIDIRECTIONAL_SEQUENCE_RNN": slice(4, 9, 4),
    "tflite.LSTM": slice(18, 20),
    "tflite.RNN": slice(4, 5),
    "tflite.SVDF": slice(4, 5),
    "tflite.UNIDIRECTIONAL_SEQUENCE_LSTM": slice(18, 20),
    "tflite.UNIDIRECTIONAL_SEQUENCE_RNN": slice(4, 5),
}
"""The operands that LiteRT overwrites. Here their next values are further results of the node."""

_KEEP_CODES = {"movement", "shape", "indexing", "control", "quantization"}
_ONLY_CHOOSE = "ARG_MAX ARG_MIN CAST MAXIMUM MINIMUM RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2 TOPK_V2"


def integer_kernel(names: str) -> Callable[[F], F]:
    """The decorated function lowers these ops where their tensors are quantised."""

    def define(function: F) -> F:
        INTEGER_KERNELS.update((f"tflite.{name}", function) for name in names.split())
        return function

    return define


def keeps_codes(op: str) -> bool:
    """Whether an op only moves or picks elements, so that its float function serves for codes too."""
    return LOWERINGS[op][0] in _KEEP_CODES or op.removeprefix("tflite.") in _ONLY_CHOOSE.split()


def lower_node(function: Lowering, node: Node) -> Any:
    if any(value.dtype == UNKNOWN for value in (*node.inputs, *node.outputs)):
        raise UnsupportedError(
            "strings, resources, lists of tensors, 8-bit floats, int2 and uint4 are not supported"
        )
    if "unknown_options" in node.attrs:
        raise UnsupportedError(
            "it has options that are newer than the installed schema, and that may change its result. "
            "Convert the model with an older converter"
        )
    inner = (inner for graph in node.subgraphs for inner in graph.walk())
    if "WHILE" in node.op and (holder := next((n for n in inner if n.op in STATE_OPERANDS), None)):
        raise UnsupportedError(
            f"{holder.name!r} keeps state from one trip of the loop to the next. Convert it without fusing it"
        )
    with np.errstate(divide="raise", over="raise", invalid="raise"):  # scales that make no sense
        results = _lower(function, node)
    results = [results] if isinstance(results, Value) else results
    for declared, result in zip(node.outputs, results, strict=False):
        if result.dtype not in (declared.dtype, UNKNOWN):
            raise ShapeError(
                f"the result is {dtype_name(result.dtype)}, but the file says {dtype_name(declared.dtype)}"
            )
    return results


def _lower(function: Lowering, node: Node) -> Any:
    coded = is_quantized(node.output) or all(map(is_quantized, node.inputs))
    if coded and node.op in INTEGER_KERNELS and (result := call(INTEGER_KERNELS[node.op], node)):
        return result
    if coded and not keeps_codes(node.op):
        result = _on_floats(function, node.rewired(tuple(map(dequantize, node.inputs)), node.outputs))
        return quantize(result, node.output) if is_quantized(node.output) else result
    return _on_floats(function, node)


def _on_floats(function: Lowering, node: Node) -> Any:
    result = call(function, node)
    if "fused_activation_function" in keywords(function):
        return result
    return activated(result, node.attrs.get("fused_activation_function", "NONE"))


def activated(x: Value, activation: str) -> Any:
    """The schema also has TANH and SIGN_BIT, which LiteRT's kernels skip or refuse. They are refused here."""
    require_choice(activation, "the fused activation", tuple(CLAMPS))
    if activation == "RELU":
        return emit("relu", x)
    low, high = CLAMPS[activation]
    return x if activation == "NONE" else emit("clip", x, low=low, high=high)
