"""OpenCL C for each op on elements. A `width` of 1 means a single number, and any other a vector."""

from __future__ import annotations

import math
from collections.abc import Sequence

from nnkit.ir import DTYPES, DType
from nnkit.loops import Expr
from nnkit.loops.maths import spelled_out
from nnkit.loops.values import BOOL, F32, F64, I32

_IN_VECTORS = (F32, I32, DTYPES["u32"], BOOL)  # all as wide as a comparison's mask
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^",
    "shift_left": "<<", "shift_right": ">>", "equal": "==", "less": "<", "less_equal": "<=",
}  # fmt: skip
_INSTRUCTIONS = (
    "where", "pick", "checked", "fma", "not", "neg", "bitcast", "abs", "sqrt", "floor", "ceil", "round",
)  # fmt: skip
_WRAPPING = ("add", "sub", "mul", "shift_left")
_ON_BOOLEANS = {"add": "or", "mul": "and"}
_FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod"}  # any other has the name of its op


def type_of(dtype: DType, width: int = 1) -> str:
    """16-bit floats travel as their bits. True is 1 in a number, and -1 in a vector's lane."""
    if dtype in (F32, F64, BOOL):
        name = {F32: "float", F64: "double", BOOL: "int"}[dtype]
    else:
        name = "u" * (dtype.kind != "i") + _INTEGERS[dtype.itemsize]
    return name if width == 1 else f"{name}{width}"


def stored_type(dtype: DType) -> str:
    return "uchar" if dtype == BOOL else type_of(dtype)


def is_loaded_in_vectors(dtype: DType) -> bool:
    return dtype in _IN_VECTORS and dtype != BOOL


def works_on_vectors(value: Expr) -> bool:
    dtypes = [value.dtype, *(x.dtype for x in value.operands if isinstance(x, Expr))]
    if not all(dtype in _IN_VECTORS for dtype in dtypes):
        return False
    if value.op == "cast":
        return value.dtype == F32 and BOOL not in dtypes
    if dtypes[-1] == BOOL:
        return value.op in ("and", "or", "xor", "not", "where")
    # In PoCL's library a large lane spoils the sines of the others, so only instructions get vectors.
    is_instruction = value.op in _INSTRUCTIONS or (value.op in _SIGNS and value.op != "rem")
    return is_instruction or spelled_out(value) is not None


def literal(number: float, dtype: DType) -> str:
    if dtype in (F32, F64):
        size = "NAN" if math.isnan(number) else "INFINITY" if math.isinf(number) else None
        size = size or str(dtype.type(abs(number))) + "f" * (dtype == F32)
        return f"(-{size})" if math.copysign(1, number) < 0 else size
    if dtype in (I32, BOOL) and abs(number) < 2**31:
        return f"({number})" if number < 0 else str(number)
    return f"({type_of(dtype)}){number % 2**64:#x}UL"


def splat(x: str, dtype: DType, width: int) -> str:
    return f"({type_of(dtype, width)})({'-' * (dtype == BOOL)}{x})"


def operation(value: Expr, operands: Sequence[str], width: int) -> str:
    """The outermost op of a value, on operands that are names or literals."""
    dtype, x = value.operands[-1].dtype, operands[0]
    op = _ON_BOOLEANS.get(value.op, value.op) if dtype == BOOL else value.op
    match op:
        case "where":
            return "{} ? {} : {}".format(*operands)
        case "fma":
            return "{} * {} + {}".format(*operands)
        case "not":
            return f"!{x}" if dtype == BOOL else f"~{x}"
        case "neg":
            return f"-{x}" if dtype.kind == "f" else _wrapping("-", "0", x, dtype, width)
        case "bitcast":
            return f"as_{type_of(value.dtype, width)}({x})"
        case "cast":
            return _cast(x, dtype, value.dtype, width)
    if op in _WRAPPING and dtype.kind != "f":
        return _wrapping(_SIGNS[op], x, operands[1], dtype, width)
    if op in _SIGNS and not (op == "rem" and dtype.kind == "f"):
        return f"{x} {_SIGNS[op]} {operands[1]}"
    return _call(_FUNCTIONS.get(op, op), operands, dtype, width)


def _wrapping(sign: str, a: str, b: str, dtype: DType, width: int) -> str:
    """C leaves the overflow of a signed number undefined."""
    unsigned = "ulong" if dtype.itemsize == 8 else "uint"
    return f"({unsigned}){a} {sign} ({unsigned}){b}" if width == 1 else f"{a} {sign} {b}"


def _cast(x: str, old: DType, new: DType, width: int) -> str:
    if width > 1:
        return _call(f"convert_{type_of(new, min(width, 8))}", [x], new, width)
    if new == BOOL:
        return f"{x} != 0"
    if old.kind != "f" or new.kind == "f":
        return f"({type_of(new)}){x}"
    # Numbers that are too large for a narrow type, or negative for an unsigned one, wrap around.
    if new.kind == "u" and new.itemsize == 8:
        return f"{x} < 0 ? (ulong)(long){x} : (ulong){x}"
    return f"(long){x}" if new.itemsize >= (4 if new.kind == "u" else 8) else f"(int){x}"


def _call(function: str, operands: Sequence[str], dtype: DType, width: int) -> str:
    """PoCL 3 may take its library for other vectors than its kernels, and the two agree up to 8 lanes."""
    if width <= 8:
        return f"{function}({', '.join(operands)})"
    halves = (_call(function, [f"({x}).{half}" for x in operands], dtype, 8) for half in ("lo", "hi"))
    return f"({type_of(dtype, width)})({', '.join(halves)})"
