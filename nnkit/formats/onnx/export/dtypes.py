"""Which dtypes ONNX Runtime's CPU kernels have, and how a node gets by in the others.

float16 stays, because ONNX Runtime widens it by itself. Nothing is ever narrowed: an op that has no
float64 kernel and no other spelling is written as it is.
"""

from __future__ import annotations

from typing import Any

from onnx import helper

from nnkit.errors import UnsupportedError
from nnkit.ir import DTYPES, OPS, DType, Node, dtype_name, emit
from nnkit.ops.build import cast

_FLOATS = "f16 f32 f64"
_COMMON = f"{_FLOATS} i32 i64"
_NUMBERS = f"{_COMMON} i8 i16 u8 u16 u32 u64"

# Core ops that are not listed take any dtype, or see to it themselves.
_KERNELS = {
    op: frozenset(dtypes.split())
    for ops, dtypes in {
        "exp expm1 log log1p sqrt rsqrt sin cos tanh sigmoid silu softmax log_softmax": _FLOATS,
        "layer_norm rms_norm batch_norm attention avg_pool": _FLOATS,
        "erf tan sinh cosh asin acos atan asinh acosh atanh": "f16 f32",
        "gelu softplus leaky_relu hard_sigmoid": "f16 f32",
        "relu": _FLOATS,
        "abs sign rem mod add sub mul div less less_equal floor ceil round": _NUMBERS,
        "equal": f"{_NUMBERS} bool",
        "neg": f"{_COMMON} i8",
        "maximum minimum clip matmul linear conv conv_transpose": f"{_COMMON} u32 u64",
        "pow einsum reduce_sum reduce_prod reduce_mean cumulative top_k range": _COMMON,
        "reduce_max reduce_min argmax argmin": f"{_COMMON} i8 u8",
        "where": f"{_COMMON} u8",
        "pad": f"{_COMMON} bool i8 u8 u32 u64",
        "tile": f"{_NUMBERS} bool",
        "max_pool": f"{_FLOATS} i8 u8",
    }.items()
    for op in ops.split()
}
_WIDER = {
    "bf16": ("f32",),
    "bool": ("u8", "i32"),
    **dict.fromkeys(("i8", "u8", "i16", "u16"), ("i32", "f32")),
    "i32": ("f64",),
    "u32": ("i64", "f64"),
}
_SIGN_BLIND = ("neg", "where", "einsum", "reduce_sum", "reduce_prod", "cumulative")  # u64 may pass as i64


def onnx_dtype(dtype: DType) -> int:
    try:
        return int(helper.np_dtype_to_tensor_dtype(dtype))
    except (KeyError, ValueError):
        raise UnsupportedError(f"ONNX has no dtype {dtype_name(dtype)}") from None


def in_supported_dtype(node: Node, opset: int) -> Any:
    """The node's results, emitted in a wider dtype or in simpler ops; None if it can be written as it is."""
    supported = _KERNELS.get(node.op)
    if supported is None:
        return None
    dtype = node.inputs[-1].dtype
    name = dtype_name(dtype)
    narrow_arithmetic = opset < 14 and node.op in ("add", "sub", "mul", "div") and dtype.kind in "iu"
    if (name in supported and not (narrow_arithmetic and dtype.itemsize < 4)) or dtype.kind in "OTU":
        return None
    decompose = OPS[node.op].decompose
    if decompose and name != "bf16":
        return decompose(*node.inputs, **node.attrs)
    options = ("i64",) if name == "u64" and node.op in _SIGN_BLIND else _WIDER.get(name, ())
    wider = next((o for o in options if o in supported and not (o == "u8" and node.op != "where")), None)
    if wider is None:
        if name == "f64":
            return None
        raise UnsupportedError(f"ONNX cannot compute it in {name}")
    operands = [cast(value, DTYPES[wider]) if value.dtype == dtype else value for value in node.inputs]
    if node.op == "where":
        operands[0] = node.inputs[0]
    results = emit(node.op, *operands, **node.attrs)
    results = results if isinstance(results, tuple) else (results,)
    return [cast(result, value.dtype) for result, value in zip(results, node.outputs, strict=True)]
