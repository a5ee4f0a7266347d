"""The bridge between our dims and JAX's symbolic sizes."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import jax

from nnkit.shapes import Dim, Shape, Size, maximum, minimum, product, symbol
from nnkit.shapes.dim import Atom

_OPERATIONS: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.USub: operator.neg,
    ast.Pow: lambda base, exponent: product([base] * exponent),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": maximum,
    "min": minimum,
}


def is_symbolic(size: object) -> bool:
    return bool(jax.export.is_symbolic_dim(size))  # type: ignore[arg-type]


def from_jax_size(size: Any, meaning: Callable[[str], Size] = symbol) -> Size:
    """One of JAX's sizes as ours. `meaning` gives what each of its variables stands for."""

    def value(tree: ast.expr) -> Any:
        match tree:
            case ast.Name(name):
                return meaning(name)
            case ast.BinOp(left, op, right):
                return _OPERATIONS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand):
                return _OPERATIONS[type(op)](value(operand))
            case ast.Call(ast.Name(name), args):
                return _OPERATIONS[name](*map(value, args))
        return ast.literal_eval(tree)

    # A formula's text is the only public view of it.
    found: Size = value(_syntax(str(size))) if is_symbolic(size) else operator.index(size)
    return found


def to_jax_shape(shape: Shape, variable: Callable[[Atom], Any]) -> tuple[Any, ...]:
    """Our dims as JAX's. `variable` gives JAX's size for each factor of a formula."""
    return tuple(
        sum(functools.reduce(operator.mul, map(variable, m), c) for m, c in size.terms.items())
        if isinstance(size, Dim)
        else size
        for size in shape
    )


def atoms_of(shapes: Iterable[Shape]) -> list[Atom]:
    """The factors of the formulas in some shapes, each once."""
    dims = [size for shape in shapes for size in shape if isinstance(size, Dim)]
    return list(dict.fromkeys(atom for dim in dims for monomial in dim.terms for atom in monomial))


@functools.lru_cache(maxsize=1024)
def _syntax(text: str) -> ast.expr:
    return ast.parse(text.replace("^", "**"), mode="eval").body
