"""Short spellings for lowerings and rules. Each emits core ops, and nothing where nothing would change."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.ir import Value, axis_from_front, current_builder, emit
from nnkit.shapes import Size, fill_wildcard, require_equal


def constant(array: Any, dtype: Any = None, name: str = "") -> Value:
    """A constant. `name` is a wish: a suffix is added if it is taken."""
    return current_builder().constant(np.asarray(array, dtype), name)


def sizes(values: Any, dtype: Any = np.int64) -> Value:
    """A tensor of dims: a constant if they are all numbers."""
    numbers = np.array(values).dtype != object
    return constant(values, dtype) if numbers else _value("sizes", values=values, dtype=dtype)


def full(shape: Sequence[Size], value: Any, dtype: Any) -> Value:
    return broadcast(constant(value, dtype), shape)


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else _value("cast", x, dtype=dtype)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """One dim may be -1."""
    shape = fill_wildcard(x.shape, shape)
    return x if shape == x.shape else _value("reshape", x, shape=shape)


def unsqueeze(x: Value, *axes: int) -> Value:
    """Axes of size 1 at these positions of the result."""
    rank, old = x.rank + len(axes), iter(x.shape)
    new = {axis_from_front(axis, rank) for axis in axes}
    return reshape(x, [1 if axis in new else next(old) for axis in range(x.rank + len(new))])


def squeeze(x: Value, *axes: int) -> Value:
    gone = {axis_from_front(axis, x.rank) for axis in axes}
    for axis in gone:
        require_equal(x.shape[axis], 1, "only an axis of size 1 can be dropped")
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


def along(x: Value, axis: int, *vectors: Value) -> list[Value]:
    """Vectors with a number for each index of `axis`, shaped to broadcast against `x`."""
    shape = (x.shape[axis], *(1,) * (x.rank - axis - 1))
    return [_value("reshape", vector, shape=shape) for vector in vectors]


def transpose(x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == list(range(x.rank)) else _value("transpose", x, perm=perm)


def move_axis(x: Value, source: int, target: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != axis_from_front(source, x.rank)]
    perm.insert(axis_from_front(target, x.rank), source % x.rank)
    return transpose(x, perm)


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    return x if tuple(shape) == x.shape else _value("broadcast", x, shape=shape)


def slice_axis(
    x: Value, axis: int, start: Size | None = None, stop: Size | None = None, step: int = 1
) -> Value:
    """Python's `[start:stop:step]` on one axis."""
    return _value("slice", x, axes=(axis,), starts=(start,), stops=(stop,), steps=(step,))


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else _value("concat", *parts, axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def _value(op: str, *inputs: Any, **attrs: Any) -> Value:
    result: Value = emit(op, *inputs, **attrs)
    return result
