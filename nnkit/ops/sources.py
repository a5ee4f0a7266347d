"""Ops that make tensors out of sizes, and ops whose result's size depends on data."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nnkit.errors import InputError
from nnkit.ir import DTYPES, Array, DType, Trait, Type, Value, data_symbol, is_integer, map_leaves
from nnkit.loops import Expr, Operand, number, position, table
from nnkit.ops.arrays import Arrays
from nnkit.ops.contents import packed
from nnkit.ops.define import common_dtype, core_op, require_choice, require_rank
from nnkit.ops.elements import VIEW, Place, element
from nnkit.ops.movement import require_sizes
from nnkit.shapes import Dim, Shape, Size, evaluate

INT64 = DTYPES["i64"]


def _shape_type(x: Value, *, start: int = 0, stop: int | None = None) -> Type:
    return Type(INT64, (len(x.shape[start:stop]),))


def _shape_contents(inputs: Sequence[Value], types: Sequence[Type], attrs: Mapping[str, Any]) -> list[Array]:
    return [packed(np.array(inputs[0].shape[attrs["start"] : attrs["stop"]], object), INT64)]


@core_op("shape", "shape", _shape_type, traits=Trait.SIZES, track=_shape_contents)
def shape_of(xp: Arrays, x: Array, *, start: int, stop: int | None) -> Array:
    """The dims of the axes from `start` to `stop`, as a tensor."""
    return np.array(x.shape[start:stop], INT64)


def _sizes_type(*, values: Any, dtype: DType = INT64) -> Type:
    return Type(dtype, np.array(values, object).shape)


@core_op(
    "sizes",
    "shape",
    _sizes_type,
    traits=Trait.SIZES,
    symbolic=lambda _, attrs, dtype: _sizes_contents(attrs["values"], dtype),
)
def sizes(xp: Arrays, *, values: Any, dtype: DType) -> Array:
    """A tensor that holds formulas of the input sizes: one dim, or nested tuples of them."""
    return np.array(values).astype(dtype)


def _sizes_contents(values: Any, dtype: DType) -> Array:
    return np.array(values, object) if dtype.itemsize >= 4 and dtype.kind in "if" else None


@element("sizes", VIEW)
def _sizes_element(at: Place, *, values: Any, dtype: DType) -> Expr:
    if not at:
        return position(values).cast(dtype) if isinstance(values, Dim) else number(values, dtype)
    return table("sizes", dtype, at.shape, lambda sizes: map_leaves(values, partial(evaluate, sizes=sizes)))[
        at
    ]


@element("shape", VIEW)
def _shape_element(at: Place, x: Operand, *, start: int, stop: int | None) -> Expr:
    return _sizes_element(at, values=x.shape[start:stop], dtype=INT64)


def _iota_type(*, size: Size, start: Size = 0, step: Size = 1, dtype: DType = INT64) -> Type:
    return Type(dtype, require_sizes((size,)))


@core_op("iota", "shape", _iota_type, traits=Trait.SIZES)
def iota(xp: Arrays, *, size: int, start: int, step: int, dtype: DType) -> Array:
    """`size` whole numbers from `start` on, `step` apart."""
    return (xp.arange(size) * step + start).astype(dtype)


@element("iota", VIEW)
def _iota_element(at: Place, *, start: Size, step: Size, dtype: DType, **_: Any) -> Expr:
    return position(at[0] * step + start).cast(dtype)


def _range_type(start: Value, stop: Value, step: Value) -> Type:
    for bound in (start, stop, step):
        require_rank(bound, "a bound of a range", 0, 0)
    return Type(common_dtype(start, stop, step), (data_symbol("length"),))


@core_op("range", "shape", _range_type, traits=Trait.SIZES, on_host=True)
def value_range(xp: Arrays, start: Array, stop: Array, step: Array) -> Array:
    """From `start` up to but without `stop`. The length depends on the data."""
    dtype = start.dtype
    start, stop, step = (np.asarray(bound).item() for bound in (start, stop, step))
    if not step or not math.isfinite((stop - start) / step):
        raise InputError(f"a range from {start} to {stop} in steps of {step} never ends.")
    count = -((start - stop) // step) if is_integer(dtype) else math.ceil((stop - start) / step)
    return (start + np.arange(max(count, 0)) * step).astype(dtype)


def _nonzero_type(x: Value) -> Type:
    return Type(INT64, (x.rank, data_symbol("nonzeros")))


@core_op("nonzero", "indexing", _nonzero_type, traits=Trait.PICKS, on_host=True)
def nonzero(xp: Arrays, x: Array) -> Array:
    """The coordinates of the elements that are not 0, one row per axis."""
    return np.argwhere(np.asarray(x)).T


def _random_type(
    *, shape: Shape, dtype: DType, distribution: str, stream: int, seed: int | None = None
) -> Type:
    require_choice(distribution, "the distribution", ("uniform", "normal"))
    return Type(dtype, require_sizes(shape))


@core_op("random", "other", _random_type, pure=False, on_host=True)
def random(
    xp: Arrays, *, shape: Any, dtype: DType, distribution: str, stream: int, seed: int | None
) -> Array:
    """Uniform draws from [0, 1), or standard normal ones. Every backend gets the same draws from one seed."""
    generator = xp.generator(stream, seed)
    wide = np.float64 if dtype == np.float64 else np.float32
    if distribution == "normal":
        return np.asarray(generator.standard_normal(shape, wide), dtype)
    draws = np.asarray(generator.random(shape, wide)).astype(dtype)
    return np.where(draws < 1, draws, np.zeros((), dtype))  # a narrow float may round up to 1
