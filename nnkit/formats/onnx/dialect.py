"""Defining an ONNX op: one function that takes its inputs, and its attributes as keyword arguments.

An optional input that is left out arrives as None. Where an attribute became an input in a later
opset, one parameter takes both forms, and `ints` or `number` reads either. A function may also ask
for `opset`, and for `outputs`, the number of outputs that the node has. If it returns None, the
node is lowered as the function body by which ONNX defines its op.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from nnkit.errors import ShapeError, UnsupportedError
from nnkit.formats.onnx.schemas import (
    breach_of_schema,
    inline_definition,
    opset_of,
    output_types,
    require_attribute_types,
)
from nnkit.formats.onnx.tensors import dtype_of
from nnkit.ir import ABSENT, DTYPES, DType, Late, Node, Op, Value, current_builder, emit, register
from nnkit.ops import static, static_sizes
from nnkit.ops.indexing import REFUSED_INDEX
from nnkit.shapes import Size

Function = TypeVar("Function", bound=Callable[..., Any])
Ints: TypeAlias = "Sequence[int]"
Operand: TypeAlias = "Value | Sequence[Any]"
"""An input, or the attribute that it was in older opsets."""

_RUNNABLE = frozenset(DTYPES.values()) - {DTYPES["c64"], DTYPES["c128"]}


class AsDefined:
    """What a lowering returns to be lowered by ONNX's function body, but on these inputs."""

    def __init__(self, *inputs: Value | None) -> None:
        self.inputs = tuple(value or ABSENT for value in inputs)


def onnx_op(
    name: str, family: str, *, any_rank: bool = False, any_dtype: bool = False, **fields: Any
) -> Callable[[Function], Function]:
    """Register a lowering. A name without a domain is in the default one. `fields` go to the Op."""

    def define(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

        def lower(node: Node) -> Any:
            if not takes_any and not node.attrs.keys() <= parameters.keys():
                unknown = ", ".join(sorted(node.attrs.keys() - parameters.keys()))
                raise UnsupportedError(
                    f"nnkit knows no attribute {unknown} of this op at opset {opset_of(node)}"
                )
            require_attribute_types(node)
            _require_lowerable(node, any_rank, any_dtype)
            results = call(function, node)
            if isinstance(results, AsDefined):
                return inline_definition(node.rewired(results.inputs, node.outputs))
            return inline_definition(node) if results is None else results

        def call(callee: Callable[..., Any], node: Node) -> Any:
            extra = {"opset": opset_of(node)} if "opset" in parameters else {}
            if "outputs" in parameters:
                extra["outputs"] = len(node.outputs)
            return callee(*[value if value.name else None for value in node.inputs], **node.attrs, **extra)

        def misuse(node: Node) -> str | None:
            try:
                call(inspect.signature(function).bind, node)
            except TypeError as misfit:
                return breach_of_schema(node) or f"the inputs or attributes do not fit the op: {misfit}"
            return breach_of_schema(node)

        fields["misuse"] = misuse
        fields.setdefault("late_types", output_types)
        register(Op(name if "." in name else f"onnx.{name}", family, lower=lower, any_rank=True, **fields))
        return function

    return define


def by_definition(family: str, *names: str) -> None:
    """Register ops that always lower to the function body by which ONNX defines them."""
    for name in names:
        onnx_op(name, family)(lambda *inputs, **attrs: None)


def _require_lowerable(node: Node, any_rank: bool, any_dtype: bool) -> None:
    for value in node.inputs:
        if value.dtype not in _RUNNABLE and not any_dtype:
            runnable(value.dtype)
    if not any_rank:
        for value in node.inputs:
            if value.sequence:
                raise ShapeError(f"{value.name!r} is a sequence, and the op takes tensors")
            if value.shape is None:
                raise Late


def runnable(dtype: DType | int) -> DType:
    """A dtype, or ONNX's number for one, if nnkit can compute with it."""
    dtype = dtype_of(dtype) if isinstance(dtype, int) else dtype
    if dtype not in _RUNNABLE:
        raise UnsupportedError(
            f"nnkit cannot compute with {'strings or maps' if dtype.kind == 'O' else dtype.name}, only with "
            "booleans, integers of 8 to 64 bits and floats of 16 to 64 bits. Cut this part off with inputs= "
            "or outputs="
        )
    return dtype


def ints(operand: Operand) -> list[Any]:
    """A list of numbers and dims. If only a run can tell them, the node is lowered then."""
    return static_sizes(operand) if isinstance(operand, Value) else list(operand)


def fixed(operand: Operand) -> list[Any]:
    """A list of plain numbers, such as axes."""
    return static(operand).ravel().tolist() if isinstance(operand, Value) else list(operand)


def number(operand: Value | float) -> Any:
    if not isinstance(operand, Value):
        return operand
    if (array := static(operand)).size != 1:
        raise ShapeError(f"{operand.name!r} must hold one number, not {array.size}")
    return array.item()


def is_known(value: Value) -> bool:
    """Whether `static` can tell a value's array now."""
    return value.is_constant or (value.contents is not None and value.contents.dtype != object)


def never_negative(indices: Value, but: int | None = None) -> Any:
    """For an op whose indices do not count from the end: each negative one is put out of range."""
    if indices.is_constant:
        if ((indices.data < 0) & (indices.data != but)).any():
            raise ShapeError(f"{indices.name!r} holds a negative index, which this op does not allow")
        return indices
    negative = indices < 0 if but is None else (indices < 0) & ~emit("equal", indices, but)
    return emit("where", negative, REFUSED_INDEX, indices)


def lengths_up_to(most: Size, lengths: Value) -> Any:
    """The lengths, read from a table of the legal ones, so that any other is an error."""
    return emit("gather", emit("iota", size=most + 1, dtype=lengths.dtype), never_negative(lengths), axis=0)


def present(operand: Any) -> Any:
    """None for an optional operand that is left out or, as exporters also write it, empty."""
    is_empty = operand.shape == (0,) if isinstance(operand, Value) else operand == ()
    return None if is_empty else operand


@contextmanager
def if_late(*shapes: Sequence[Any] | None) -> Iterator[None]:
    """What is known of the outputs if the block needs an operand that arrives as data. None is any size."""
    try:
        yield
    except Late:
        raise Late(*shapes) from None


def origin_of(value: Value) -> tuple[Value, Node | None]:
    """What a value is a plain copy of, and the node that wrote that."""
    while (node := current_builder().producer(value)) and node.op == "identity":
        value = node.inputs[0]
    return value, node
