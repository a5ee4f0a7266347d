"""Resize, and Upsample before it."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import Ints, Operand, fixed, if_late, present
from nnkit.formats.onnx.ops.movement import paired
from nnkit.ir import Late, Value, axis_from_front, emit
from nnkit.ops import partial_sizes
from nnkit.ops.define import require_choice
from nnkit.shapes import Dim, Size, same


@lowers("resize", "onnx.Upsample")
def upsample(x: Value, scales: Operand, *, mode: str = "nearest") -> Any:
    """Also Resize at opset 10, which rounds up where it shrinks."""
    with if_late([None] * x.rank):
        factors = fixed(scales)
    mode = "linear" if mode == "bilinear" else mode
    passes = {"floor": [max(f, 1) for f in factors], "ceil": [min(f, 1) for f in factors]}
    for rounding, part in passes.items() if mode == "nearest" else [("floor", factors)]:
        x = _resize(
            x, None, part, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
        )
    return x


@lowers("resize", "onnx.Resize")
def resize(x: Value, *operands: Any, opset: int, **attrs: Any) -> Any:
    return (upsample if opset < 11 else _resize)(x, *operands, **attrs)


def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Operand | None = None,
    sizes: Value | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Any:
    axes = [axis_from_front(axis, x.rank) for axis in axes or range(x.rank)]
    old, crops = [x.shape[axis] for axis in axes], coordinate_transformation_mode == "tf_crop_and_resize"
    new: list[Any] = [None] * len(axes)
    try:
        if present(sizes) is not None:
            new, factors = by_sizes(old, partial_sizes(present(sizes)), keep_aspect_ratio_policy)
        elif present(scales) is not None:
            factors = [float(_as_meant(scale)) for scale in fixed(present(scales))]
            new = list(map(_scaled_size, old, factors))
        else:
            raise ShapeError("either scales or sizes must be given")
        if len(factors or new) != len(axes):
            raise ShapeError(f"there must be one scale or size for each of the {len(axes)} axes")
        region = paired(fixed(present(roi))) if crops and present(roi) is not None else [(0, 1)] * len(axes)
        if None in new:
            raise Late
    except Late:
        raise Late([new[axes.index(i)] if i in axes else size for i, size in enumerate(x.shape)]) from None
    changed = [
        i
        for i in range(len(axes))
        if not same(old[i], new[i]) or region[i] != (0, 1) or (factors and factors[i] != 1)
    ]
    if not changed:
        return x
    return emit(
        "resize",
        x,
        axes=[axes[i] for i in changed],
        sizes=[new[i] for i in changed],
        scales=factors and [factors[i] for i in changed],
        mode=mode,
        coordinates=coordinate_transformation_mode,
        rounding=nearest_mode,
        cubic_a=cubic_coeff_a,
        exclude_outside=bool(exclude_outside),
        antialias=bool(antialias),
        region=[region[i] for i in changed] if crops else None,
        fill=extrapolation_value,
        in_float32=mode == "nearest",
    )


def by_sizes(old: list[Any], wanted: list[Any], policy: str) -> tuple[list[Any], Any]:
    """The new sizes, and the scales where the sizes alone do not place the samples."""
    require_choice(policy, "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    if len(wanted) != len(old):
        raise ShapeError(f"there must be one size for each of the {len(old)} axes, not {len(wanted)}")
    if policy == "stretch":
        return wanted, None
    if not all(isinstance(size, int) for size in (*old, *wanted)):
        raise Late
    scale = (min if policy == "not_larger" else max)(
        new / size for new, size in zip(wanted, old, strict=True)
    )
    return [math.floor(size * scale + 0.5) for size in old], [scale] * len(old)


def _as_meant(scale: float) -> Fraction:
    """A float32 0.7 means 7 / 10, as it does in float32 arithmetic."""
    if not 0 < scale < math.inf:
        raise ShapeError(f"a scale must be above 0, not {scale}")
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(float(simple)) == np.float32(scale) else Fraction(scale)


def _scaled_size(size: Size, scale: float) -> Size:
    if not isinstance(size, Dim):
        return int(np.float32(size) * np.float32(scale))
    return size * _as_meant(scale).numerator // _as_meant(scale).denominator
