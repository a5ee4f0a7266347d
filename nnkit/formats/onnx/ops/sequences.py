"""Sequences of tensors, and optional values.

A sequence whose elements are known while lowering is only a list of values, and needs no node at run
time. Any other is a Python list, and its ops keep their ONNX names and run on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnkit.errors import InputError, ShapeError, UnsupportedError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import is_known, number, origin_of, runnable
from nnkit.ir import DTYPES, Array, Type, Value, axis_from_front, data_symbol, emit
from nnkit.ops import Arrays, build, partial_sizes
from nnkit.ops.define import common_dtype
from nnkit.shapes import Dim, same_shape

_MAX_UNROLLED = 1024


def _sequence_op(name: str, infer: Callable[..., Any], kernel: Callable[..., Any]) -> Any:
    return lowers("movement", f"onnx.{name}", any_rank=True, infer=infer, kernel=kernel, on_host=True)


def elements_of(sequence: Value) -> list[Value] | None:
    """The values that a sequence was built from, if that is known."""
    if not sequence.sequence:
        raise ShapeError(f"{sequence.name!r} must be a sequence, but is a tensor")
    node = origin_of(sequence)[1]
    return list(node.inputs) if node and node.op in ("onnx.SequenceConstruct", "onnx.SequenceEmpty") else None


def _list_type(*parts: Value) -> Type:
    alike = all(same_shape(parts[0].shape, part.shape) for part in parts)
    return Type(common_dtype(*parts), parts[0].shape if alike else None, sequence=True)


def _index(position: Any, count: int, room: int = 0) -> int:
    index = int(np.asarray(position).item())
    if not -count <= index < count + room:
        raise InputError(f"position {index} is out of range for a sequence of {count} tensors.")
    return index + count if index < 0 else index


def _resolved(sequence: Value, position: Value | None) -> list[Value] | None:
    return elements_of(sequence) if position is None or is_known(position) else None


@_sequence_op("SequenceConstruct", _list_type, lambda xp, *parts: list(parts))
def construct(*parts: Value) -> Any:
    return emit("onnx.SequenceConstruct", *parts)


@_sequence_op("SequenceEmpty", lambda *, dtype=1: Type(runnable(dtype), None, True), lambda xp, **_: [])
def empty(*, dtype: int = 1) -> Any:
    return emit("onnx.SequenceEmpty", dtype=dtype)


@_sequence_op("SequenceLength", lambda _: Type(DTYPES["i64"], ()), lambda xp, parts: np.int64(len(parts)))
def length(sequence: Value) -> Any:
    parts = elements_of(sequence)
    return emit("onnx.SequenceLength", sequence) if parts is None else build.sizes(len(parts))


def _at(xp: Any, parts: Sequence[Any], position: Any) -> Any:
    return parts[_index(position, len(parts))]


@_sequence_op("SequenceAt", lambda parts, _: Type(parts.dtype, parts.shape), _at)
def at(sequence: Value, position: Value) -> Any:
    parts = _resolved(sequence, position)
    return (
        emit("onnx.SequenceAt", sequence, position) if parts is None else _at(None, parts, number(position))
    )


def _insert(xp: Any, parts: Sequence[Any], tensor: Any, position: Any = None) -> list[Any]:
    index = len(parts) if position is None else _index(position, len(parts), room=1)
    return [*parts[:index], tensor, *parts[index:]]


@_sequence_op("SequenceInsert", lambda parts, tensor, *_: _list_type(parts, tensor), _insert)
def insert(sequence: Value, tensor: Value, position: Value | None = None) -> Any:
    parts = _resolved(sequence, position)
    if parts is None or len(parts) >= _MAX_UNROLLED:
        return emit("onnx.SequenceInsert", sequence, tensor, *filter(None, [position]))
    return construct(*_insert(None, parts, tensor, position and number(position)))


def _erase(xp: Any, parts: Sequence[Any], position: Any = None) -> list[Any]:
    index = _index(-1 if position is None else position, len(parts))
    return [*parts[:index], *parts[index + 1 :]]


@_sequence_op("SequenceErase", lambda parts, *_: parts.type, _erase)
def erase(sequence: Value, position: Value | None = None) -> Any:
    parts = _resolved(sequence, position)
    if parts is None or len(parts) < 2:
        return emit("onnx.SequenceErase", sequence, *filter(None, [position]))
    return construct(*_erase(None, parts, position and number(position)))


def _part_sizes(size: int, step: int) -> list[int]:
    if step < 1:
        raise InputError(f"the parts of a split must have at least one element, not {step}.")
    return [step] * (size // step) + [size % step] * (size % step > 0)


def _split_type(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Type:
    if split is not None or x.shape is None:
        return Type(x.dtype, None, sequence=True)
    axis = axis_from_front(axis, x.rank)
    return Type(x.dtype, (*x.shape[:axis], *(1,) * bool(keepdims), *x.shape[axis + 1 :]), sequence=True)


def _split(xp: Arrays, x: Array, split: Array = None, *, axis: int, keepdims: int) -> list[Array]:
    step = np.asarray(1 if split is None else split)
    sizes = step.tolist() if step.ndim else _part_sizes(x.shape[axis], int(step))
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise InputError(f"the parts {sizes} must add up to the axis that is split, of size {x.shape[axis]}.")
    parts = np.split(np.asarray(x), np.cumsum(sizes[:-1], dtype=int), axis)[: len(sizes)]
    return [part.squeeze(axis) for part in parts] if split is None and not keepdims else parts


@_sequence_op("SplitToSequence", _split_type, _split)
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    sizes = None if x.shape is None else _known_parts(x.shape[axis_from_front(axis, x.rank)], split)
    if not sizes:
        return emit("onnx.SplitToSequence", x, *filter(None, [split]), axis=axis, keepdims=keepdims)
    parts = emit("split", x, axis=axis, sizes=sizes)
    return construct(
        *(build.squeeze(part, axis) if split is None and not keepdims else part for part in parts)
    )


def _known_parts(size: Any, split: Value | None) -> list[Any] | None:
    if split is not None and split.contents is None:
        return None
    sizes = [1] if split is None else partial_sizes(split)
    if None in sizes:
        return None
    if split is not None and split.rank:
        return sizes
    countable = Dim not in (type(size), type(sizes[0])) and size <= sizes[0] * _MAX_UNROLLED
    return _part_sizes(size, sizes[0]) if countable else None


def _concat_type(parts: Value, *, axis: int, new_axis: int) -> Type:
    if parts.shape is None:
        return Type(parts.dtype, None)
    axis = axis_from_front(axis, parts.rank + bool(new_axis))
    return Type(
        parts.dtype, (*parts.shape[:axis], data_symbol("joined"), *parts.shape[axis + (not new_axis) :])
    )


def _concat(xp: Arrays, parts: Sequence[Array], *, axis: int, new_axis: int) -> Array:
    try:
        return (np.stack if new_axis else np.concatenate)(parts, axis)
    except ValueError as error:
        raise InputError(f"the tensors of the sequence cannot be joined: {error}.") from None


@_sequence_op("ConcatFromSequence", _concat_type, _concat)
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Any:
    parts = elements_of(sequence)
    if not parts or any(part.shape is None for part in parts):
        return emit("onnx.ConcatFromSequence", sequence, axis=axis, new_axis=new_axis)
    return (build.stack if new_axis else build.concat)(parts, axis)


@lowers("movement", "onnx.OptionalGetElement", any_rank=True)
@lowers("movement", "onnx.Optional", any_rank=True)
def optional(x: Value | None = None, *, type: str = "") -> Value:
    """An optional value is the value itself, so it is never empty."""
    if x is None:
        raise UnsupportedError("an optional value must hold something")
    return x


lowers("movement", "onnx.OptionalHasElement", any_rank=True)(lambda x=None: build.constant(x is not None))
