"""Ops that work element by element, with NumPy's broadcasting and no promotion between dtypes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nnkit import loops
from nnkit.errors import ShapeError
from nnkit.ir import DTYPES, Array, DType, Trait, Type, Value, dtype_name, emit, is_float, is_integer
from nnkit.loops import Expr, Operand, apply, number
from nnkit.ops import contents, miscompiles
from nnkit.ops.arrays import Arrays
from nnkit.ops.contents import MOVES, each
from nnkit.ops.define import common_dtype, core_op, float_dtype, per_element, unchanged
from nnkit.ops.elements import IN_PLACE, VIEW, Place, element, pointwise
from nnkit.shapes import broadcast_shapes


def _of_floats(x: Value) -> Type:
    return Type(float_dtype(x), x.shape)


def _binary(a: Value, b: Value) -> Type:
    return Type(common_dtype(a, b), broadcast_shapes(a.shape, b.shape))


def _number(x: Value) -> Type:
    if x.dtype == bool:
        raise ShapeError("the input must hold numbers, not booleans; cast it first")
    return x.type


def _binary_numbers(a: Value, b: Value) -> Type:
    _number(a)
    return _binary(a, b)


def _comparison(a: Value, b: Value) -> Type:
    return Type(DTYPES["bool"], _binary(a, b).shape)


def _bits(x: Value) -> Type:
    if x.dtype.kind not in "biu":
        raise ShapeError(f"the input must hold booleans or integers, not {dtype_name(x.dtype)}")
    return x.type


def _binary_bits(a: Value, b: Value) -> Type:
    _bits(a)
    return _binary(a, b)


def _elementwise(name: str, infer: Callable[..., Type], symbolic: Any = None, doc: str = "") -> Any:
    return core_op(
        name,
        "elementwise",
        infer,
        traits=Trait.ELEMENTWISE,
        symbolic=symbolic and each(symbolic),
        doc=doc,
        flops=per_element(1),
    )


def _rounding(name: str) -> Callable[[Expr], Expr]:
    return lambda x: apply(name, x) if is_float(x.dtype) else x


def _magnitude(x: Expr) -> Expr:
    return abs(x) if is_float(x.dtype) else loops.where(x < 0, -x, x)


def _sign(x: Expr) -> Expr:
    return loops.where(x > 0, 1, loops.where(x < 0, -1, x + 0))


def _safe_divisor(b: Expr) -> Expr:
    """A CPU traps on a division by 0, and on that of the lowest integer by -1."""
    return loops.where(b.equals(0) | b.equals(-1) if b.dtype.kind == "i" else b.equals(0), 1, b)


def _remainder(a: Expr, b: Expr) -> Expr:
    return apply("rem", a, b if is_float(b.dtype) else _safe_divisor(b))


def _modulo(a: Expr, b: Expr) -> Expr:
    rest = _remainder(a, b)
    zero = loops.where(b < 0, -0.0, number(0, b.dtype))
    return loops.where(rest.equals(0), zero, loops.where((rest < 0) ^ (b < 0), rest + b, rest))


def _shift(name: str) -> Callable[[Expr, Expr], Expr]:
    def shift(a: Expr, b: Expr) -> Expr:
        width = 8 * a.dtype.itemsize
        all_out = a >> width - 1 if name == "shift_right" and a.dtype.kind == "i" else 0
        return loops.where((b >= 0) & (b < width), apply(name, a, b & width - 1), all_out)

    return shift


# For any other op of the library, the loop IR has an op of the same name and meaning.
_NOT_INSTRUCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: _rounding(name) for name in ("floor", "ceil", "round")},
    **{name: _shift(name) for name in ("shift_left", "shift_right")},
    "abs": _magnitude,
    "sign": _sign,
    "rem": _remainder,
    "mod": _modulo,
}


def _from_library(
    name: str, function: str, infer: Callable[..., Type], doc: str, symbolic: Any = None
) -> None:
    _elementwise(name, infer, symbolic, doc)(lambda xp, *arrays: getattr(xp, function)(*arrays))
    pointwise(name)(_NOT_INSTRUCTIONS.get(name, partial(apply, name)))


for _name in ("exp", "expm1", "log", "log1p", "sqrt", "erf", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _from_library(_name, _name, _of_floats, f"`{_name}(x)`.")
for _name in ("sin", "cos", "sinh", "cosh", "tanh"):
    _from_library(f"a{_name}", f"arc{_name}", _of_floats, f"The inverse of `{_name}`.")
_from_library("neg", "negative", _number, "`-x`.", contents.neg)
_from_library("abs", "abs", unchanged, "The magnitude.", contents.absolute)
_from_library("sign", "sign", _number, "-1, 0 or 1.")
_from_library("floor", "floor", unchanged, "Rounds down.", contents.floor)
_from_library("ceil", "ceil", unchanged, "Rounds up.", contents.ceil)
_from_library("round", "round", unchanged, "Rounds to the nearest whole number, and ties to the even one.")
_from_library("not", "invert", _bits, "Logical for booleans, bitwise for integers.")
_from_library("and", "bitwise_and", _binary_bits, "Logical for booleans, bitwise for integers.")
_from_library("or", "bitwise_or", _binary_bits, "Logical for booleans, bitwise for integers.")
_from_library("xor", "bitwise_xor", _binary_bits, "Logical for booleans, bitwise for integers.")
_from_library("shift_left", "left_shift", _binary_bits, "`a << b`.")
_from_library("shift_right", "right_shift", _binary_bits, "`a >> b`, keeping the sign of signed integers.")
_from_library("add", "add", _binary, "`a + b`.", contents.add)
_from_library("sub", "subtract", _binary_numbers, "`a - b`.", contents.sub)
_from_library("mul", "multiply", _binary, "`a * b`.", contents.mul)
_from_library("rem", "fmod", _binary_numbers, "The remainder with the sign of `a`.", contents.rem)
_from_library("mod", "mod", _binary_numbers, "The remainder with the sign of `b`.", contents.mod)
_from_library("maximum", "maximum", _binary, "The larger; NaN if either is.", contents.larger)
_from_library("minimum", "minimum", _binary, "The smaller; NaN if either is.", contents.smaller)
_from_library("equal", "equal", _comparison, "`a == b`.", contents.is_equal)
_from_library("less", "less", _comparison, "`a < b`.", contents.is_less)
_from_library("less_equal", "less_equal", _comparison, "`a <= b`.", contents.is_less_equal)


@_elementwise("atan", _of_floats)
def atan(xp: Arrays, x: Array) -> Array:
    """The inverse of `tan`."""
    return miscompiles.atan(xp, x) if xp.lax else np.arctan(x)


pointwise("atan")(partial(apply, "atan"))


@_elementwise("rsqrt", _of_floats)
def rsqrt(xp: Arrays, x: Array) -> Array:
    """`1 / sqrt(x)`."""
    return xp.lax.rsqrt(x) if xp.lax else 1 / np.sqrt(xp.widen(x))


pointwise("rsqrt")(lambda x: 1 / apply("sqrt", x))


@_elementwise("div", _binary_numbers, contents.div)
def div(xp: Arrays, a: Array, b: Array) -> Array:
    """`a / b`. Integers round toward zero, and give 0 where `b` is 0."""
    if not is_integer(a.dtype):
        return miscompiles.divide(xp, a, b) if xp.lax else np.divide(a, b)
    if xp.lax:
        return xp.where(b == 0, np.zeros((), a.dtype), xp.lax.div(*xp.broadcast_arrays(a, b)))
    return (a - np.fmod(a, b)) // b


@pointwise("div")
def div_element(a: Expr, b: Expr) -> Expr:
    if is_float(a.dtype):
        return a / b
    whole = a / _safe_divisor(b)
    return loops.where(b.equals(0), 0, loops.where(b.equals(-1), -a, whole) if a.dtype.kind == "i" else whole)


@_elementwise("pow", _binary_numbers)
def power(xp: Arrays, a: Array, b: Array) -> Array:
    """`a ** b`. Integers round toward zero."""
    if a.dtype.kind != "i":
        return xp.power(a, b)
    return xp.where((b < 0) & (xp.abs(a) != 1), 0, xp.power(a, xp.where(b < 0, b & 1, b)))


@pointwise("pow")
def _power_element(a: Expr, b: Expr) -> Expr:
    if b.op == "number" and b.number in (2, 3):
        return a * a if b.number == 2 else a * a * a
    if is_float(a.dtype):
        return apply("pow", a, b)
    result, square, count = number(1, a.dtype), a, _magnitude(b)
    for bit in range(8 * a.dtype.itemsize):
        result, square = loops.where((count >> bit & 1).equals(0), result, result * square), square * square
    return loops.where((b < 0) & ~_magnitude(a).equals(1), 0, result)


def _where_type(condition: Value, yes: Value, no: Value) -> Type:
    if condition.dtype != bool:
        raise ShapeError(f"the condition must hold booleans, not {dtype_name(condition.dtype)}")
    return Type(common_dtype(yes, no), broadcast_shapes(condition.shape, yes.shape, no.shape))


@core_op(
    "where",
    "elementwise",
    _where_type,
    traits=Trait.ELEMENTWISE,
    symbolic=contents.choose,
    flops=per_element(1),
)
def where(xp: Arrays, condition: Array, yes: Array, no: Array) -> Array:
    """`yes` where the condition holds, else `no`."""
    return xp.where(condition, yes, no)


pointwise("where")(loops.where)


def _clip_type(x: Value, *, low: float | None = None, high: float | None = None) -> Type:
    for bound in (low, high) if is_integer(x.dtype) else ():
        if isinstance(bound, int | float) and not np.iinfo(x.dtype).min <= bound <= np.iinfo(x.dtype).max:
            raise ShapeError(f"the bound {bound} does not fit in {dtype_name(x.dtype)}")
    return x.type


@_elementwise("clip", _clip_type)
def clip(xp: Arrays, x: Array, *, low: float | None, high: float | None) -> Array:
    """`min(max(x, low), high)`. A bound of None is no bound."""
    x = x if low is None else xp.maximum(x, np.asarray(low, x.dtype))
    return x if high is None else xp.minimum(x, np.asarray(high, x.dtype))


@pointwise("clip")
def _clip_element(x: Expr, *, low: float | None, high: float | None) -> Expr:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


def _cast_type(x: Value, *, dtype: DType) -> Type:
    return Type(dtype, x.shape)


@core_op("cast", "elementwise", _cast_type, traits=Trait.ELEMENTWISE, symbolic=each(contents.cast))
def cast(xp: Arrays, x: Array, *, dtype: DType) -> Array:
    """Converts. Floats round toward zero, and integers that do not fit keep their low bits."""
    if is_float(x.dtype) and is_integer(dtype) and dtype.itemsize < 4:
        x = x.astype(np.int32)  # alone, XLA would saturate where C wraps around
    return (x.real if x.dtype.kind == "c" and dtype.kind in "fiu" else x).astype(dtype)


pointwise("cast")(Expr.cast)


def _bitcast_type(x: Value, *, dtype: DType) -> Type:
    if dtype.itemsize != x.dtype.itemsize:
        raise ShapeError(f"{dtype_name(x.dtype)} and {dtype_name(dtype)} must have the same width")
    return Type(dtype, x.shape)


@core_op("bitcast", "elementwise", _bitcast_type, traits=Trait.ELEMENTWISE)
def bitcast(xp: Arrays, x: Array, *, dtype: DType) -> Array:
    """The same bits, read as another dtype of the same width."""
    return x.view(dtype)


@element("bitcast", IN_PLACE)
def _bitcast_element(at: Place, x: Operand, *, dtype: DType) -> Expr:
    return x[at].cast(dtype) if "b" in (x.dtype.kind, dtype.kind) else x[at].cast(x.dtype).bitcast(dtype)


@core_op("identity", "movement", unchanged, traits=Trait.MOVES, symbolic=MOVES, any_rank=True)
def identity(xp: Arrays, x: Array) -> Array:
    """The input under another name."""
    return x


@core_op(
    "stop_gradient",
    "other",
    unchanged,
    traits=Trait.MOVES,
    track=None,
    decompose=lambda x: emit("identity", x),
)
def stop_gradient(xp: Arrays, x: Array) -> Array:
    """The input, with a derivative of 0 under `nk.to_jax`."""
    return xp.lax.stop_gradient(x) if xp.lax else x


for _name in ("identity", "stop_gradient"):
    element(_name, VIEW, moves_to=lambda at: at)(lambda at, x: x[at])
