"""Ops that read or write at indices held in a tensor. Negative indices count from the end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.ir import Array, DType, Trait, Type, Value, current_builder, dtype_name, is_integer
from nnkit.loops import (
    At,
    Expr,
    Operand,
    Stage,
    Tensor,
    Write,
    all_of,
    apply,
    checked,
    guarded,
    position,
    read_index,
    variables_in,
    where,
    within,
)
from nnkit.loops.values import I64
from nnkit.ops.arrays import Arrays
from nnkit.ops.contents import elements
from nnkit.ops.define import common_dtype, core_op, require_choice, require_rank
from nnkit.ops.elements import IN_PASSES, ONCE, Place, axes_for, element
from nnkit.shapes import Dim, Size, at_least, known, require_at_least, require_same_shape

REFUSED_INDEX = -(2**31)
"""What a lowering puts in place of a negative index, where its op allows none."""
_COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_COMBINING_OPS = {"max": "maximum", "min": "minimum"}


def _require_indices(indices: Value) -> None:
    if not is_integer(indices.dtype):
        raise ShapeError(f"indices must be integers, not {dtype_name(indices.dtype)}")


def checked_indices(xp: Arrays, indices: Array, size: int) -> Array:
    """Indices that count from the front. One that is out of range is an error, where XLA would clamp it."""
    if isinstance(indices, np.ndarray):
        xp = Arrays()  # constant indices are settled now, and not in the compiled code
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    fits = indices < size if indices.dtype.kind == "u" else (indices >= -size) & (indices < size)

    def message() -> str:
        worst = np.asarray(indices)[~np.asarray(fits)].flat[0]
        if worst == REFUSED_INDEX:
            return (
                "an index or a length is negative, and this op does not count from the end. Check the feeds."
            )
        return f"index {worst} is out of range for an axis of size {size}. Keep the indices below {size}."

    xp.check(xp.all(fits), message)
    indices = xp.where(indices < 0, indices + size, indices)
    # JAX would drop the gradient of a bad index, and with it the NaN that `nk.to_jax` marks the fault with.
    return xp.where(fits, indices, 0) if xp.lax else indices


def _looked_up(x: Operand | Tensor, at: Sequence[Any]) -> tuple[At, list[Expr]]:
    """A place in `x` of which some indices are values, and what must hold for it to lie inside."""
    place, fits = list(at), []
    for axis, index in enumerate(at):
        if isinstance(index, Expr):
            whole = index.cast(I64)
            from_front = where(whole < 0, whole + position(x.shape[axis]), whole)
            place[axis] = read_index(whole if index.dtype.kind == "u" else from_front)
            fits.append(within(place[axis], x.shape[axis]))
    return tuple(place), fits


def _picked(x: Operand, at: Sequence[Any]) -> Expr:
    place, fits = _looked_up(x, at)
    return checked(all_of(fits), guarded(fits, x[place]))


def _gather_type(x: Value, indices: Value, *, axis: int) -> Type:
    _require_indices(indices)
    for index in _extremes(indices):
        require_at_least(x.shape[axis], index + 1, "the axis must be long enough to hold each index")
        require_at_least(x.shape[axis], -index, "the axis must be long enough to hold each index")
    if (positions := _counted(indices)) is not None:
        first, count = positions
        if known(at_least(x.shape[axis], first)):  # or an empty count would be refused too
            require_at_least(x.shape[axis], first + count, "the table must have a row for each position")
    return Type(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _extremes(indices: Value) -> list[Size]:
    """Among these are the lowest and the highest of the indices that inference knows."""
    fixed = indices.data if indices.is_constant else indices.contents
    if fixed is None or not fixed.size:
        return []
    if fixed.dtype == object:
        return [index for index in fixed.flat if isinstance(index, int | Dim)]
    return [int(fixed.min()), int(fixed.max())]


def _counted(indices: Value) -> tuple[Size, Size] | None:
    """The first and the number of the indices, if they were made by counting, as positions are."""
    offset = 0
    while indices.dtype == np.int64 and (node := current_builder().producer(indices)):
        if node.op == "iota" and node.attrs["step"] == 1:
            return node.attrs["start"] + offset, node.attrs["size"]
        shift = node.inputs[1].contents if node.op == "add" else None
        if shift is not None and shift.size == 1 and isinstance(shift.item(), int | Dim):
            offset += shift.item()
        elif node.op not in ("reshape", "identity", "cast"):
            return None
        indices = node.inputs[0]
    return None


def _gather_contents(inputs: Sequence[Value], attrs: Mapping[str, Any], dtype: DType) -> Array:
    x, indices = inputs
    if indices.contents is None or indices.contents.dtype == object:
        return None
    return gather(Arrays(), elements(x), indices.contents, **attrs)


@core_op("gather", "indexing", _gather_type, traits=Trait.PICKS, symbolic=_gather_contents)
def gather(xp: Arrays, x: Array, indices: Array, *, axis: int) -> Array:
    """Whole slices of `x` along an axis, like `numpy.take`."""
    indices = checked_indices(xp, indices, x.shape[axis])
    if not x.shape[axis]:
        return xp.zeros((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)
    return xp.take(x, indices, axis)


@element("gather", ONCE)
def _gather_element(at: Place, x: Operand, indices: Operand, *, axis: int) -> Expr:
    end = axis + len(indices.shape)
    return _picked(x, (*at[:axis], indices[at[axis:end]], *at[end:]))


def _gather_elements_type(x: Value, indices: Value, *, axis: int) -> Type:
    _require_indices(indices)
    require_rank(indices, "the indices", x.rank, x.rank)
    for other in range(x.rank):
        if other != axis:
            require_at_least(x.shape[other], indices.shape[other], "the indices must not reach past the data")
    return Type(x.dtype, indices.shape)


def _element_index(xp: Arrays, x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = checked_indices(xp, indices, x.shape[axis])
    return tuple(grid)


@core_op("gather_elements", "indexing", _gather_elements_type, traits=Trait.PICKS)
def gather_elements(xp: Arrays, x: Array, indices: Array, *, axis: int) -> Array:
    """One element of `x` per index, like `numpy.take_along_axis`."""
    return _read(xp, x, _element_index(xp, x, indices, axis))


@element("gather_elements", ONCE)
def _gather_elements_element(at: Place, x: Operand, indices: Operand, *, axis: int) -> Expr:
    return _picked(x, at.along((axis, indices[at])))


def _gather_nd_type(x: Value, indices: Value, *, batch_dims: int = 0) -> Type:
    _require_indices(indices)
    require_rank(indices, "the indices", batch_dims + 1)
    depth = indices.shape[-1]
    if type(depth) is not int or not 1 <= depth <= x.rank - batch_dims:
        raise ShapeError(
            f"the indices' last dim must be a number from 1 to {x.rank - batch_dims}, not {depth}"
        )
    require_same_shape(x.shape[:batch_dims], indices.shape[:batch_dims], "the batch dims must be equal")
    return Type(x.dtype, (*indices.shape[:-1], *x.shape[batch_dims + depth :]))


def _nd_index(xp: Arrays, x: Array, indices: Array, batch_dims: int) -> tuple[Array, ...]:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    depth = range(indices.shape[-1])
    return (*batch, *(checked_indices(xp, indices[..., i], x.shape[batch_dims + i]) for i in depth))


@core_op("gather_nd", "indexing", _gather_nd_type, traits=Trait.PICKS)
def gather_nd(xp: Arrays, x: Array, indices: Array, *, batch_dims: int) -> Array:
    """Slices of `x` at the coordinates in the last axis of `indices`, after `batch_dims` shared axes."""
    return _read(xp, x, _nd_index(xp, x, indices, batch_dims))


def _coordinates(at: Place, indices: Operand, batch_dims: int = 0) -> tuple[Any, ...]:
    *outer, depth = indices.shape
    given = (indices[*at[: len(outer)], axis] for axis in range(depth))  # type: ignore[arg-type]
    return (*at[:batch_dims], *given, *at[len(outer) :])


@element("gather_nd", ONCE)
def _gather_nd_element(at: Place, x: Operand, indices: Operand, *, batch_dims: int) -> Expr:
    return _picked(x, _coordinates(at, indices, batch_dims))


def _read(xp: Arrays, x: Array, index: tuple[Array, ...]) -> Array:
    if not x.size:  # JAX refuses to index an empty array, even with no indices
        return xp.zeros((*np.broadcast_shapes(*map(np.shape, index)), *x.shape[len(index) :]), x.dtype)
    return xp.asarray(x)[index]


def _scatter_type(x: Value, read: Type, updates: Value, combine: str) -> Type:
    require_choice(combine, "combine", ("set", *_COMBINERS))
    require_same_shape(read.shape, updates.shape, "the updates must have the shape that the indices select")
    return Type(common_dtype(x, updates), x.shape)


def _scatter_elements_type(
    x: Value, indices: Value, updates: Value, *, axis: int, combine: str = "set"
) -> Type:
    return _scatter_type(x, _gather_elements_type(x, indices, axis=axis), updates, combine)


@core_op("scatter_elements", "indexing", _scatter_elements_type, traits=Trait.PICKS)
def scatter_elements(
    xp: Arrays, x: Array, indices: Array, updates: Array, *, axis: int, combine: str
) -> Array:
    """`x` with updates where `gather_elements` would read. `combine` is set, add, mul, max or min."""
    return _write(xp, x, _element_index(xp, x, indices, axis), updates, combine)


@element("scatter_elements", IN_PASSES)
def _scatter_elements_passes(
    outputs: Sequence[Tensor], x: Operand, indices: Operand, updates: Operand, *, axis: int, combine: str
) -> list[Stage]:
    at = axes_for(updates.shape)
    return _scattered(outputs[0], x, at, at.along((axis, indices[at])), updates, combine, at[axis : axis + 1])


def _scatter_nd_type(x: Value, indices: Value, updates: Value, *, combine: str = "set") -> Type:
    return _scatter_type(x, _gather_nd_type(x, indices), updates, combine)


@core_op("scatter_nd", "indexing", _scatter_nd_type, traits=Trait.PICKS)
def scatter_nd(xp: Arrays, x: Array, indices: Array, updates: Array, *, combine: str) -> Array:
    """`x` with updates where `gather_nd` would read. `combine` is set, add, mul, max or min."""
    return _write(xp, x, _nd_index(xp, x, indices, 0), updates, combine)


@element("scatter_nd", IN_PASSES)
def _scatter_nd_passes(
    outputs: Sequence[Tensor], x: Operand, indices: Operand, updates: Operand, *, combine: str
) -> list[Stage]:
    at = axes_for(updates.shape)
    return _scattered(
        outputs[0], x, at, _coordinates(at, indices), updates, combine, at[: len(indices.shape) - 1]
    )


def _scattered(
    y: Tensor, x: Operand, at: Place, to: Any, updates: Operand, combine: str, ordered: At
) -> list[Stage]:
    """Copy `x`, then update it. Steps along the `ordered` axes may hit the same element."""
    everywhere, (place, fits) = axes_for(x.shape), _looked_up(y, to)
    new = (
        updates[at]
        if combine == "set"
        else apply(_COMBINING_OPS.get(combine, combine), y.load(place), updates[at])
    )
    guard = checked(all_of(fits), all_of(fits))
    return [
        Stage(variables_in(everywhere), (Write(y, everywhere, x[everywhere]),)),
        Stage(variables_in(at), (Write(y, place, new),), (guard,), variables_in(ordered)),
    ]


def _write(xp: Arrays, x: Array, index: tuple[Array, ...], updates: Array, combine: str) -> Array:
    if not updates.size or not x.size:
        return x
    if xp.lax:
        return getattr(xp.asarray(x).at[index], "multiply" if combine == "mul" else combine)(updates)
    result = np.array(x)
    if combine == "set":
        result[index] = updates
    else:
        _COMBINERS[combine].at(result, index, updates)
    return result
