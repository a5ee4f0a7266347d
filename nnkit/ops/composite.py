"""An op that is defined once, by its parts. Its shape rule, array kernel and element all follow from them.

The parts are a function of values, as a lowering is. Where `emit` would add a node, `interpret` has it
work out the op's result at once: from arrays, from single elements, or from types.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from nnkit.ir import DTYPES, OPS, Array, DType, Trait, Type, Value, axis_from_front, is_float, map_leaves
from nnkit.ir.ambient import contained
from nnkit.ir.value import emitter
from nnkit.loops import Expr, number
from nnkit.ops.arrays import Arrays
from nnkit.ops.define import core_op
from nnkit.ops.elements import on_elements, pointwise

Parts = TypeVar("Parts", bound=Callable[..., Any])


def composite(
    name: str,
    family: str,
    infer: Callable[..., Any] | None = None,
    *,
    under_jax: Callable[..., Array] | None = None,
    stepwise: bool = False,
    **fields: Any,
) -> Callable[[Parts], Parts]:
    """Register the decorated `parts(*values, **attrs)` as a core op with one result.

    `infer` is for an op that demands more of its inputs than its parts do, or says it better.
    `under_jax(xp, *arrays, **attrs)` is for one whose parts are slow there, or have a poor derivative.
    The op computes in at least float32, and may multiply by a reciprocal where its parts divide.
    A `stepwise` one does just what its parts say.
    """

    def define(parts: Parts) -> Parts:
        @functools.wraps(parts)
        def type_of_parts(*values: Value, **attrs: Any) -> Type:
            return interpret(parts, _result_type, _constant_type, *values, **attrs).type

        def kernel(xp: Arrays, *arrays: Array, **attrs: Any) -> Array:
            if under_jax and xp.lax:
                return under_jax(xp, *arrays, **attrs)
            if stepwise:
                return of_arrays(xp, parts, *arrays, **attrs)
            compute = functools.partial(_run_freely, xp)
            return interpret(parts, compute, np.asarray, *map(xp.widen, arrays), **attrs)

        kernel.__doc__ = parts.__doc__
        core_op(name, family, infer or type_of_parts, decompose=parts, **fields)(kernel)
        if Trait.ELEMENTWISE in OPS[name].traits:
            compute = on_elements if stepwise else _element_freely
            pointwise(name)(functools.partial(interpret, parts, compute, number))
        return parts

    return define


@contained
def interpret(
    parts: Callable[..., Value],
    compute: Callable[..., Any],
    constant: Callable[[Any, DType], Any],
    /,
    *operands: Any,
    **attrs: Any,
) -> Any:
    """What the parts make of operands of any kind, each of which travels as the `data` of a value.

    `compute(op, *operands, **attrs)` gives one op's result, and `constant` makes an operand of a number.
    """

    def carrying(x: Any) -> Value:
        return Value("", getattr(x, "dtype", DTYPES["f64"]), getattr(x, "shape", ()), x)

    def emit_at_once(op: str, /, *inputs: Any, **attrs: Any) -> Value:
        """It reads its arguments as a builder would."""
        dtype = [x.dtype for x in inputs if hasattr(x, "dtype")][-1]
        given = [x.data if isinstance(x, Value) else constant(x, getattr(x, "dtype", dtype)) for x in inputs]
        for key in attrs.keys() & {"axis", "axes"}:
            attrs[key] = map_leaves(attrs[key], lambda axis: axis and axis_from_front(axis, inputs[0].rank))
        if "dtype" in attrs:
            attrs["dtype"] = np.dtype(attrs["dtype"])
        return carrying(compute(op, *given, **{**OPS[op].defaults, **attrs}))

    emitter.set(emit_at_once)
    return parts(*map(carrying, operands), **attrs).data


def of_arrays(xp: Arrays, parts: Callable[..., Value], /, *arrays: Array, **attrs: Any) -> Array:
    """Each part runs as its kernel."""
    return interpret(parts, functools.partial(_run_kernel, xp), np.asarray, *arrays, **attrs)


def of_elements(parts: Callable[..., Value], /, *elements: Expr, **attrs: Any) -> Expr:
    """Parts that are all elementwise, said of single elements."""
    return interpret(parts, on_elements, number, *elements, **attrs)


def _element_freely(op: str, /, *elements: Expr, **attrs: Any) -> Expr:
    a, b = elements[0], elements[-1]
    if op == "div" and is_float(b.dtype) and b.op == "number" and 1e-30 < abs(b.number) < 1e30:
        return a * (1 / b.number)
    return on_elements(op, *elements, **attrs)


def _run_kernel(xp: Arrays, op: str, /, *arrays: Array, **attrs: Any) -> Array:
    kernel: Any = xp.ops.get(op, OPS[op]).kernel
    return kernel(xp, *arrays, **attrs)


def _run_freely(xp: Arrays, op: str, /, *arrays: Array, **attrs: Any) -> Array:
    """The kernel of `div` keeps XLA from using a reciprocal, which a composite may."""
    if op == "div" and is_float(arrays[0].dtype):
        return xp.divide(*arrays)
    return _run_kernel(xp, op, *arrays, **attrs)


def _result_type(op: str, /, *values: Value, **attrs: Any) -> Value:
    infer: Any = OPS[op].infer
    return Value.of("", infer(*values, **attrs))


def _constant_type(constant: Any, dtype: DType) -> Value:
    return Value("", dtype, np.shape(constant))
