"""Defining source ops as plain functions: operands come in order, and attributes as keywords."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

from nnkit.errors import FormatError, LimitError
from nnkit.ir import ABSENT, UNKNOWN, Names, Node, Op, Type, Value, register
from nnkit.limits import MAX_RANK
from nnkit.ops import static
from nnkit.shapes import Shape, symbol, symbol_name

Lowering: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[str, tuple[str, Lowering]] = {}
"""By the op's full name: its family, and its function."""


def lowers(family: str, names: str) -> Callable[[F], F]:
    """The decorated function lowers these ops, as in `"tf.Reshape tflite.RESHAPE"`.

    It gets the attributes that it names. As `out`, it may ask for the result as the file declares it.
    A name in lower case is no op of the format's: a reader adds such nodes.
    """

    def define(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(names.split(), (family, function)))
        return function

    return define


@functools.cache
def keywords(function: Lowering) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def call(function: Lowering, node: Node) -> Any:
    offered = {**node.attrs, "out": node.output}
    operands = [None if value == ABSENT else value for value in node.inputs]
    return function(*operands, **{name: offered[name] for name in keywords(function) & offered.keys()})


def register_dialect(dialect: str, lower: Callable[[Lowering, Node], Any] = call) -> None:
    for name, (family, function) in LOWERINGS.items():
        if name.startswith(f"{dialect}."):
            own = functools.partial(lower, function)
            register(Op(name, family, lower=own, late_types=_late_types, any_rank=family == "control"))


def _late_types(node: Node) -> list[Type]:
    return [Type(node.inputs[0].dtype if v.dtype == UNKNOWN else v.dtype, None) for v in node.outputs]


def numbers(value: Value) -> list[Any]:
    """The elements of an operand that must be known before the op can be lowered."""
    return list(static(value).ravel().tolist())


def number(value: Value) -> Any:
    return static(value).item()


def holds_dims(value: Value) -> bool:
    """Whether a value is part of the arithmetic on symbolic sizes that inference follows."""
    return value.contents is not None and value.contents.dtype == object


def declared_shape(name: str, sizes: Sequence[int], symbols: Names) -> Shape:
    """A shape from a file, with a symbol of its own for each unknown dim."""
    if len(sizes) > MAX_RANK:
        raise LimitError(f"{name!r} has {len(sizes)} axes, and the limit is {MAX_RANK}.")
    stem = symbol_name(name.removeprefix("serving_default_").partition(":")[0][-40:])
    return tuple(
        size if size >= 0 else symbol(symbols.fresh(f"{stem}_{axis}" if axis else "batch"))
        for axis, size in enumerate(sizes)
    )


def symbol_names(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(str(size) for value in values for size in value.shape or () if not isinstance(size, int))


def require_package(module: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise FormatError(
            f"Reading {purpose} needs the package {package}. Run: pip install {package}"
        ) from error
