"""Ops that combine or order elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import (
    AsDefined,
    Operand,
    by_definition,
    fixed,
    if_late,
    ints,
    never_negative,
    number,
    present,
)
from nnkit.formats.onnx.ops.movement import flip, unknown_shape
from nnkit.ir import Value, axis_from_front, emit, is_float
from nnkit.ops import build
from nnkit.ops.movement import with_size

lowers("reduction", "onnx.LogCumSumExp onnx.SoftmaxCrossEntropyLoss", size_blind=True)(by_definition)


@lowers("reduction", "onnx.NegativeLogLikelihoodLoss", size_blind=True)
def likelihood_loss(
    x: Value, target: Value, *weights: Value, ignore_index: int | None = None, reduction: str = "mean"
) -> AsDefined:
    return AsDefined(x, never_negative(target, but=ignore_index), *weights)


def reduce(kind: str, x: Value, axes: Any, keepdims: Any = True) -> Value:
    """Over no axes, nothing changes."""
    return emit(f"reduce_{kind}", x, axes=tuple(axes), keepdims=bool(keepdims)) if axes else x


def widened(x: Value) -> Value:
    """As floats that are wide enough for the steps in between."""
    return build.cast(x, np.float32 if is_float(x.dtype) and x.dtype.itemsize <= 4 else np.float64)


def _reduction(name: str, formula: Callable[..., Value], wide: bool = False) -> None:
    @lowers("reduction", f"onnx.Reduce{name}", size_blind=True)
    def lower(
        x: Value, axes: Operand | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        with if_late([None] * x.rank if keepdims else unknown_shape(x.rank, axes, -1)):
            chosen = sorted({axis_from_front(axis, x.rank) for axis in fixed(present(axes) or ())})
        chosen = chosen or ([] if noop_with_empty_axes else list(range(x.rank)))
        return build.cast(formula(widened(x) if wide else x, chosen, keepdims), x.dtype)


def _plain(kind: str) -> Callable[..., Value]:
    return lambda x, *over: reduce(kind, x, *over)


def _log_sum_exp(x: Value, axes: list[int], keepdims: int) -> Any:
    top = reduce("max", x, axes)
    top = emit("where", emit("abs", top) < math.inf, top, 0)
    result = emit("log", reduce("sum", emit("exp", x - top), axes)) + top
    return result if keepdims else build.squeeze(result, *axes)


for _name in ("Max", "Mean", "Min", "Prod", "Sum"):
    _reduction(_name, _plain(_name.lower()))
_reduction("L1", lambda x, *over: reduce("sum", emit("abs", x), *over))
_reduction("SumSquare", lambda x, *over: reduce("sum", x * x, *over))
_reduction("L2", lambda x, *over: emit("sqrt", reduce("sum", x * x, *over)), wide=True)
_reduction("LogSum", lambda x, *over: emit("log", reduce("sum", x, *over)), wide=True)
_reduction("LogSumExp", _log_sum_exp, wide=True)


def _arg_reduction(name: str) -> None:
    @lowers("reduction", f"onnx.{name}", size_blind=True)
    def lower(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        found = emit(
            name.lower(), flip(x, axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims)
        )
        return build.sizes(x.shape[axis] - 1) - found if select_last_index else found


def _cumulative(name: str, combine: str, neutral: int) -> None:
    @lowers("reduction", f"onnx.{name}", size_blind=True)
    def lower(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Any:
        with if_late(x.shape):
            along = axis_from_front(number(axis), x.rank)
        if exclusive:
            shift = (-1, 1) if reverse else (1, -1)
            x = emit("pad", x, pads=[shift if i == along else (0, 0) for i in range(x.rank)], value=neutral)
        return emit("cumulative", x, axis=along, combine=combine, reverse=bool(reverse))


_arg_reduction("ArgMax")
_arg_reduction("ArgMin")
_cumulative("CumSum", "add", 0)
_cumulative("CumProd", "mul", 1)


@lowers("reduction", "onnx.TopK", ignores="sorted", size_blind=True)
def top_k(x: Value, k: Value | int, *, axis: int = -1, largest: int = 1) -> Any:
    """Unsorted results may come in any order, so they come sorted too."""
    axis = axis_from_front(axis, x.rank)
    with if_late(*[with_size(x.shape, axis, None)] * 2):  # type: ignore[arg-type]
        (count,) = ints(k) if isinstance(k, Value) else [k]
    return emit("top_k", x, k=count, axis=axis, largest=bool(largest))
