"""Defining the ops of a format: one function for each, which emits core ops.

The function takes a node's inputs in order, with None for one that is left out, and its attributes as
keywords. No attribute is dropped in silence: one that the function neither takes nor declares is a problem
of its node.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from nnkit.errors import UnsupportedError
from nnkit.ir import Late, Node, Op, Value, register

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Lowering:
    family: str
    function: Callable[..., Any]

    ignores: str = ""
    """Attributes that cannot change a result, or that only repeat what the tensors' types say."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """Attributes that are accepted at just this value."""
    passes_on: str = ""
    """Attributes that the function takes through its `**attrs`."""

    any_rank: bool = False  # it copes with inputs whose shape is None
    any_dtype: bool = False  # it copes with dtypes that no core op takes
    keeps_codes: bool = False  # it only moves or picks elements, so it serves for quantised tensors too
    reads_sizes: bool = False  # it may turn sizes into data, or data into sizes
    size_blind: bool = False  # it never measures one tensor against another, or moves elements by a size
    op_fields: Mapping[str, Any] = field(default_factory=dict)  # for the Op, such as a kernel of its own

    def require_known(self, attrs: Mapping[str, Any], taken: Collection[str]) -> None:
        """Refuse the attributes that are neither `taken` nor declared."""
        if not attrs:
            return
        declared = {*taken, *self.ignores.split(), *self.passes_on.split(), *self.only}
        if unknown := sorted(attrs.keys() - declared):
            raise UnsupportedError(
                f"nnkit knows no attribute {', '.join(unknown)} of this op, and it may change the result. "
                "Export the model without it, or with an older version of the tool that wrote it"
            )
        for name, value in self.only.items():
            if attrs.get(name, value) != value:
                raise UnsupportedError(
                    f"{name} is not supported unless it is {value!r}, but it is {attrs[name]!r:.60}"
                )

    def require_ranks(self, node: Node) -> None:
        """A node with an input of unknown rank is lowered at each run."""
        if not self.any_rank and any(value.shape is None for value in node.inputs):
            raise Late

    def call(self, node: Node, /, **offers: Any) -> Any:
        operands, attrs = self.arguments(node, **offers)
        return self.function(*operands, **attrs)

    def arguments(self, node: Node, /, **offers: Any) -> tuple[list[Value | None], dict[str, Any]]:
        """The inputs, and those of the attributes and of the dialect's `offers` that the function takes."""
        taken = keywords(self.function).union(self.passes_on.split())
        attrs = {name: item for name, item in {**node.attrs, **offers}.items() if name in taken}
        return [value if value.name else None for value in node.inputs], attrs


LOWERINGS: dict[str, Lowering] = {}
"""By the op's full name."""


def lowers(family: str, names: str, **declarations: Any) -> Callable[[Function], Function]:
    """The decorated function lowers these ops, as in `"tf.Reshape tflite.RESHAPE"`.

    `declarations` are fields of `Lowering`, or else of the `Op`.
    """
    own = {each.name: declarations.pop(each.name) for each in fields(Lowering) if each.name in declarations}

    def define(function: Function) -> Function:
        for name in names.split():
            LOWERINGS[name] = Lowering(family, function, **own, op_fields=declarations)
        return function

    return define


def register_dialect(prefixes: str, lower: Callable[[Lowering, Node], Any], **op_fields: Any) -> None:
    """Make ops of the lowerings whose names start so. `lower` checks a node, and calls its lowering."""
    for name, lowering in LOWERINGS.items():
        if name.partition(".")[0] in prefixes.split():
            own = {**op_fields, **lowering.op_fields, "lower": functools.partial(lower, lowering)}
            register(Op(name, lowering.family, any_rank=True, **own))


@functools.cache
def keywords(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def holds_dims(value: Value) -> bool:
    """Whether a value is part of the arithmetic on symbolic sizes that inference follows."""
    return value.contents is not None and value.contents.dtype == object
