"""The `jax` dialect: a node lowers to core ops if it can, and else to an opaque node that XLA runs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax

from nnkit.errors import ShapeError
from nnkit.formats.jax import jaxprs
from nnkit.ir import OPS, Array, Node, Op, Trait, Type, Value, emit, register
from nnkit.ops import Arrays
from nnkit.shapes import Size, substitute, symbol

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


class NoCoreOp(Exception):
    """Raised by a lowering for a use of its primitive that core ops cannot express."""


@dataclass(frozen=True, eq=False, repr=False)
class Equation:
    """What JAX recorded for a node, the symbols that it may mention, and whether 64-bit types were on."""

    eqn: Any
    symbols: tuple[str, ...]
    x64: bool

    @property
    def attributes(self) -> dict[str, Any]:
        """Those of a node that runs the equation as it is."""
        return {"equation": self, "sizes": tuple(map(symbol, self.symbols))}

    def __repr__(self) -> str:
        return f"<JAX's {self.eqn.primitive.name}>"


def lowers(*primitives: str) -> Callable[[Lowering], Lowering]:
    """Register `function(node, *inputs, **attributes)`. The node's outputs have the types that JAX found.

    It gets only the attributes that it names: each version of JAX adds hints for its compiler.
    """

    def define(function: Lowering) -> Lowering:
        wanted = inspect.getfullargspec(function).kwonlyargs

        def lower(node: Node) -> Any:
            return function(node, *node.inputs, **{k: v for k, v in node.attrs.items() if k in wanted})

        for name in primitives:
            register(Op(f"jax.{name}", "jax", lower=functools.partial(_core_or_opaque, lower)))
        return function

    return define


def source_op(primitive: str) -> str:
    """The name of a primitive's op, which is registered now if it has no lowering."""
    name = f"jax.{primitive}"
    return name if name in OPS else register(Op(name, "jax", lower=_opaque)).name


def _core_or_opaque(lower: Callable[[Node], Any], node: Node) -> Any:
    equation = node.annotation(Equation)
    if equation is None or node.subgraphs:
        return lower(node)
    if not jaxprs.is_real(equation.eqn):
        return _opaque(node)
    try:
        return lower(node)
    except (NoCoreOp, ShapeError):  # JAX allows what some core ops refuse, such as a window past the end
        return _opaque(node)


def _opaque(node: Node) -> Any:
    equation = node.annotation(Equation)
    assert equation is not None
    name = f"jax.opaque.{equation.eqn.primitive.name}"
    if name not in OPS:
        doc = "A primitive of JAX that has no core op. XLA runs it."
        # A callback may be there to raise an error, so it must run only if its branch is taken.
        pure = not name.endswith("callback")
        register(Op(name, "opaque", doc, opaque_types, run_opaque, traits=Trait.OPAQUE, pure=pure))
    return emit(name, *node.inputs, **equation.attributes)


def opaque_types(*inputs: Value, equation: Equation, sizes: Sequence[Size]) -> list[Type]:
    meaning = dict(zip(equation.symbols, sizes, strict=True))
    types = [jaxprs.type_of(variable.aval) for variable in equation.eqn.outvars]
    return [Type(t.dtype, tuple(substitute(size, meaning) for size in t.shape)) for t in types]


def run_opaque(xp: Arrays, *arrays: Array, equation: Equation, sizes: Sequence[int]) -> tuple[Array, ...]:
    eqn = equation.eqn
    with jax.enable_x64(equation.x64):
        operands = [jaxprs.wrap_keys(array, v.aval) for array, v in zip(arrays, eqn.invars, strict=True)]
        results = jaxprs.run_equation(eqn, operands, dict(zip(equation.symbols, sizes, strict=True)))
        return tuple(map(jaxprs.unwrap_keys, results))
