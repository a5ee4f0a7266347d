"""An op that is defined once, by its parts. Its shape rule, array kernel and element all follow from them.

The parts are a function of values, as a lowering is, so building them gives a graph to run and its type.
`interpret` is the shortcut for single elements and for the ops that run most: where `emit` would add a node,
it works out that op's result at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from nnkit.ir import (
    DTYPES,
    OPS,
    Array,
    Builder,
    DType,
    Graph,
    Trait,
    Type,
    Value,
    axis_from_front,
    is_float,
    map_leaves,
)
from nnkit.ir.ambient import contained
from nnkit.ir.value import emitter
from nnkit.loops import Expr, number
from nnkit.ops.arrays import Arrays
from nnkit.ops.define import core_op
from nnkit.ops.elements import on_elements, pointwise
from nnkit.ops.evaluate import run_graph
from nnkit.shapes.facts import current_facts

Parts = TypeVar("Parts", bound=Callable[..., Any])


def composite(
    name: str,
    family: str,
    infer: Callable[..., Any] | None = None,
    *,
    under_jax: Callable[..., Array] | None = None,
    run: Callable[..., Array] | None = None,
    **fields: Any,
) -> Callable[[Parts], Parts]:
    """Register the decorated `parts(*values, **attrs)` as a core op with one result.

    `infer` is for an op that demands more of its inputs than its parts do, or says it better.
    `under_jax(xp, *arrays, **attrs)` is for one whose parts are slow there, or have a poor derivative.
    The op does just what its parts say. An elementwise one computes `in_float32` on every backend.
    `run` is that, or `of_arrays`, for another op whose own `@element` does not round its steps either.
    """
    is_elementwise = Trait.ELEMENTWISE in fields.get("traits", Trait.NONE)
    run_parts = run or (in_float32 if is_elementwise else _as_a_graph)

    def define(parts: Parts) -> Parts:
        @functools.wraps(parts)
        def type_of_parts(*values: Value, **attrs: Any) -> Type:
            return _built(parts, values, attrs).outputs[0].type

        def kernel(xp: Arrays, *arrays: Array, **attrs: Any) -> Array:
            if under_jax and xp.lax:
                return under_jax(xp, *arrays, **attrs)
            return run_parts(xp, parts, *arrays, **attrs)

        kernel.__doc__ = parts.__doc__
        core_op(name, family, infer or type_of_parts, decompose=parts, **fields)(kernel)
        if is_elementwise:
            pointwise(name)(functools.partial(interpret, parts, _element_freely, number))
        return parts

    return define


@contained
def _built(parts: Callable[..., Value], inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Graph:
    builder = Builder()
    builder.facts = current_facts()  # what the parts demand, the op demands
    builder.value_names.taken.update(map(str, inputs))
    with builder:
        result = parts(*inputs, **attrs)
    return Graph("parts", tuple(inputs), tuple(builder.nodes), (result,))


def _as_a_graph(xp: Arrays, parts: Callable[..., Value], /, *arrays: Array, **attrs: Any) -> Array:
    inputs = [Value(f"input {place}", array.dtype, array.shape) for place, array in enumerate(arrays)]
    return run_graph(xp, _built(parts, inputs, attrs), arrays)[0]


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
        """It reads numbers, axes and dtypes as a builder does. The op has an operand and one result."""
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
    """Each part runs as its kernel, whose result may be wider than the part's dtype."""
    return interpret(parts, functools.partial(_run_kernel, xp), np.asarray, *arrays, **attrs)


def in_float32(xp: Arrays, parts: Callable[..., Value], /, *arrays: Array, **attrs: Any) -> Array:
    """Or wider. It may also multiply by a reciprocal where the parts divide."""
    return interpret(parts, functools.partial(_run_freely, xp), np.asarray, *map(xp.widen, arrays), **attrs)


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
