"""Matrix products, all on the one kernel in gemm.cl."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnkit.backends.opencl.elementwise import ACTIVATIONS, apply, copy, reshape
from nnkit.backends.opencl.recipe import Recipe, dtypes_among, factory, only_float32, source
from nnkit.backends.opencl.reductions import softmax
from nnkit.backends.opencl.view import View, merged_axes
from nnkit.ir import Array, Node

PANEL = 32
"""Columns in one panel of packed weights."""
BLOCK = 24
"""Rows that one work item takes: a whole number of tiles on each kind of device."""


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    *batch, depth, columns = shape
    return (*batch, math.ceil(columns / PANEL), depth, PANEL)


def pack_array(matrices: Array) -> Array:
    """[..., depth, columns] as [..., panels, depth, PANEL], with zeros in the spare columns."""
    *batch, panels, depth, _ = packed_shape(matrices.shape)
    spare = panels * PANEL - matrices.shape[-1]
    matrices = np.pad(matrices, [(0, 0)] * (matrices.ndim - 1) + [(0, spare)]) if spare else matrices
    return matrices.reshape(*batch, depth, panels, PANEL).swapaxes(-2, -3)


def pack(recipe: Recipe, w: View, layout: str = "", as_matrices: Callable[..., Any] | None = None) -> View:
    """Pack an input: once if it is a constant, else on the device at each call.

    `as_matrices(w, reshape)` gives [..., depth, columns], from an array or from a view alike.
    """
    as_matrices = as_matrices or (lambda w, _: w)
    if recipe.is_constant(w):
        shape = as_matrices(np.broadcast_to(0, w.shape), np.reshape).shape
        name = f"{layout} in panels of {PANEL} columns".strip()
        return recipe.arranged(w, name, lambda w: pack_array(as_matrices(w, np.reshape)), packed_shape(shape))
    return _pack_view(recipe, as_matrices(w, functools.partial(reshape, recipe)))


def _pack_view(recipe: Recipe, matrices: View) -> View:
    packed = recipe.temporary(packed_shape(matrices.shape))
    whole, rest = divmod(matrices.shape[-1], PANEL)
    panels = matrices.expanded(-2, packed.shape[-3], PANEL * matrices.strides[-1]).sliced(-1, slice(PANEL))
    if whole:
        copy(recipe, packed.sliced(-3, slice(whole)), panels.sliced(-3, slice(whole)))
    if rest:
        last = packed.sliced(-3, slice(whole, None))
        copy(recipe, last, recipe.constant(0))
        copy(
            recipe,
            last.sliced(-1, slice(rest)),
            panels.sliced(-3, slice(whole, None)).sliced(-1, slice(rest)),
        )
    return packed


def multiply(
    recipe: Recipe, y: View, x: View, packed: View, bias: View | None = None, activation: str | None = None
) -> None:
    """`y[*batch, *rows, columns] = x[*batch, *rows, *depth] @ packed[*batch, panels, depth, PANEL] + bias`.

    Rows and depth may each span several axes of any strides. The bias is [*batch, columns].
    """
    batch, rows = packed.ndim - 3, y.ndim - 1  # where those axes end
    bias = (bias or recipe.constant(0)).broadcast((*y.shape[:batch], y.shape[-1]))
    packed = packed.broadcast((*y.shape[:batch], *packed.shape[batch:]))
    matrices = np.stack([view.offsets(0, batch) for view in (y, x, packed, bias)], axis=1)
    row_starts = np.stack([y.offsets(batch, rows), x.offsets(batch, rows)], axis=1)
    depth = x.transpose(range(rows, x.ndim))
    run_length, x_step = merged_axes(depth)[-1]
    runs = depth.offsets(0, depth.ndim)[:: max(run_length, 1)]

    # The first axis of the grid varies fastest. It sweeps the smaller operand, which stays in the cache.
    panels, blocks = packed.shape[-3], math.ceil(len(row_starts) / BLOCK)
    panel_axis = int(len(row_starts) < y.shape[-1])
    recipe.launch(
        source("gemm", panel=PANEL, block=BLOCK, activation=ACTIVATIONS[activation]),
        (blocks, panels, len(matrices)) if panel_axis else (panels, blocks, len(matrices)),
        *(y, x, packed, bias, matrices, row_starts, runs),
        *(len(row_starts), y.shape[-1], len(runs), run_length),
        *(y.strides[-1], x_step, bias.strides[-1], panel_axis),
    )


def _batched(recipe: Recipe, y: View, x: View, packed: View) -> None:
    """`multiply` with NumPy's broadcasting. Where all share one right matrix, the batch counts as rows."""
    if packed.ndim > 3:
        packed = packed.broadcast((*y.shape[:-2], *packed.shape[-3:]))
    multiply(recipe, y, x.broadcast((*y.shape[:-1], x.shape[-1])), packed)


@factory("linear")
def _linear(recipe: Recipe, y: View, x: View, w: View, b: View | None = None, *, activation: Any) -> None:
    multiply(recipe, y, x, pack(recipe, w), b, activation)


@factory("matmul")
def _matmul(recipe: Recipe, y: View, a: View, b: View) -> None:
    if b.ndim == 1:
        column = pack(recipe, b, "one column", lambda b, reshape: reshape(b, (*b.shape, 1)))
        multiply(recipe, y.expanded(y.ndim), a, column)
    else:
        _batched(recipe, y.expanded(-1) if a.ndim == 1 else y, a, pack(recipe, b))


def _can_attend(node: Node) -> str | None:
    return dtypes_among(("f32",), node.inputs[:3], node.op)  # the mask has their dtype, or is boolean


@factory("attention", check=_can_attend)
def _attention(
    recipe: Recipe, y: View, q: View, k: View, v: View, mask: View | None = None, *, scale: float,
    fill: float, zero_nans: bool,
) -> None:  # fmt: skip
    scores = recipe.temporary((*y.shape[:-1], v.shape[-2]))
    keys = k.broadcast((*k.shape[:-2], v.shape[-2], k.shape[-1])).moved_last([k.ndim - 2])
    _batched(recipe, scores, q, _pack_view(recipe, keys))
    operands = scores, recipe.constant(scale), mask or recipe.constant(0)
    if mask and mask.dtype == bool:
        apply(recipe, scores, "convert_int16(c) != 0 ? a * b : d", *operands, recipe.constant(fill))
    else:
        apply(recipe, scores, "a * b + c", *operands)
    softmax(recipe, scores, scores, axis=scores.ndim - 1)
    if zero_nans:
        apply(recipe, scores, "a == a ? a : 0.0f", scores)
    _batched(recipe, y, scores, pack(recipe, v))


def _is_one_product(node: Node) -> str | None:
    terms = node.attrs["equation"].partition("->")[0].split(",")
    if len(terms) != 2 or any(len(set(term)) != len(term) for term in terms):
        return f"it runs an einsum of two operands without a diagonal, and not {node.attrs['equation']!r}"
    return only_float32(node)


@factory("einsum", check=_is_one_product)
def _einsum(recipe: Recipe, y: View, a: View, b: View, *, equation: str) -> None:
    """Sort the letters into batch, rows, columns and depth, and it is a matrix product."""
    left, right, result = equation.replace("->", ",").split(",")
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch = [letter for letter in result if letter in left and letter in right]
    rows = [letter for letter in result if letter not in right]
    columns = [letter for letter in result if letter not in left]
    depth = [letter for letter in sizes if letter not in result]

    def ordered(view: View, term: str, letters: list[str]) -> View:
        strides = dict(zip(term, view.strides, strict=True))
        shape = tuple(sizes[letter] for letter in letters)
        return View(view.slot, view.dtype, shape, tuple(strides.get(letter, 0) for letter in letters))

    deep, wide = (math.prod(sizes[letter] for letter in letters) for letters in (depth, columns))
    matrices = ordered(b, right, batch + depth + columns)
    packed = _pack_view(recipe, reshape(recipe, matrices, (*matrices.shape[: len(batch)], deep, wide)))
    y = ordered(y, result, batch + rows + columns)
    product = recipe.temporary(y.shape)
    flat = reshape(recipe, product, (*y.shape[: len(batch + rows)], wide))
    multiply(recipe, flat, ordered(a, left, batch + rows + depth), packed)
    copy(recipe, y, product)
