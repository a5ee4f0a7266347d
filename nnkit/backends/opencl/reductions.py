"""Ops that look at a whole row: reductions, softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.backends.opencl.elementwise import apply, copy, reshape
from nnkit.backends.opencl.recipe import Recipe, Source, factory, source
from nnkit.backends.opencl.view import View

_REDUCTIONS = {
    "reduce_sum": {"combine": "ADD", "neutral": "0.0f", "finish": "result"},
    "reduce_mean": {"combine": "ADD", "neutral": "0.0f", "finish": "result / row.length"},
    "reduce_prod": {"combine": "MULTIPLY", "neutral": "1.0f", "finish": "result"},
    "reduce_max": {"combine": "LARGER", "neutral": "-INFINITY", "finish": "result"},
    "reduce_min": {"combine": "SMALLER", "neutral": "INFINITY", "finish": "result"},
}
_SOFTMAXES = {"softmax": "exp(a - top) / sum", "log_softmax": "a - top - log(sum)"}


def _row_kernel(name: str, **blanks: Any) -> Source:
    return source(name, "rows", "fold", tensors=2, **blanks)


def _as_rows(x: View, axes: Sequence[int]) -> tuple[View, tuple[int, ...]]:
    """`x` with `axes` moved last, and the shape in which those are one axis."""
    x, kept = x.moved_last(sorted(axes)), x.ndim - len(axes)
    return x, (*x.shape[:kept], math.prod(x.shape[kept:]))


def _launch_per_row(recipe: Recipe, kernel: Source, y: View, x: View, *arguments: float) -> None:
    axes = np.array([x.shape, y.strides, x.strides]).T[::-1]
    recipe.launch(kernel, [math.prod(x.shape[:-1])], axes, x.ndim, y, x, *arguments)


def _rewrite_rows(recipe: Recipe, kernel: Source, y: View, x: View, axes: Any, *arguments: float) -> None:
    (x, shape), (y, _) = _as_rows(x, axes), _as_rows(y, axes)
    in_place = y.reshaped(shape)
    result = y if in_place else recipe.temporary(y.shape)
    _launch_per_row(recipe, kernel, reshape(recipe, result, shape), reshape(recipe, x, shape), *arguments)
    if not in_place:
        copy(recipe, y, result)


@factory(*_REDUCTIONS)
def _reduce(recipe: Recipe, y: View, x: View, *, axes: Sequence[int], keepdims: bool) -> None:
    x, shape = _as_rows(x, axes)
    kernel = _row_kernel("reduce", **_REDUCTIONS[recipe.node.op])
    _launch_per_row(recipe, kernel, reshape(recipe, y, (*shape[:-1], 1)), reshape(recipe, x, shape))


@factory(*_SOFTMAXES)
def softmax(recipe: Recipe, y: View, x: View, *, axis: int) -> None:
    formula = _SOFTMAXES["log_softmax" if recipe.node.op == "log_softmax" else "softmax"]
    _rewrite_rows(recipe, _row_kernel("softmax", formula=formula), y, x, [axis])


@factory("layer_norm", "rms_norm")
def _norm(recipe: Recipe, y: View, x: View, *affine: View, axes: Sequence[int], epsilon: float) -> None:
    kernel = _row_kernel("norm", centred=int(recipe.node.op == "layer_norm"))
    _rewrite_rows(recipe, kernel, y, x, axes, float(epsilon))
    if affine:
        apply(recipe, y, "a * b + c" if len(affine) == 2 else "a * b", y, *affine)
