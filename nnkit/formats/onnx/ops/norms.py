"""Softmax and the normalisations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nnkit.errors import UnsupportedError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import Ints, runnable
from nnkit.formats.onnx.ops.movement import flatten
from nnkit.formats.onnx.ops.reductions import reduce, widened
from nnkit.formats.onnx.ops.sources import positions
from nnkit.ir import Value, axis_from_front, emit
from nnkit.ops import build
from nnkit.ops.define import require_choice, require_rank
from nnkit.shapes import product


def _along_axis(name: str, formula: Callable[[Value, int], Value]) -> Callable[..., Value]:
    @lowers("norm", f"onnx.{name}", size_blind=True)
    def lower(x: Value, *, axis: int | None = None, opset: int) -> Value:
        """Before opset 13, the op ran over all the axes from `axis` on."""
        axis = axis_from_front((-1 if opset >= 13 else 1) if axis is None else axis, x.rank)
        if opset >= 13 or product(x.shape[axis + 1 :]) == 1:
            return formula(x, axis)
        return build.reshape(formula(flatten(x, axis=axis), 1), x.shape)

    return lower


def _hardmax(x: Value, axis: int) -> Value:
    first = emit("argmax", x, axis=axis, keepdims=True)
    return build.cast(emit("equal", first, positions(x.shape[axis], axis - x.rank)), x.dtype)


softmax = _along_axis("Softmax", lambda x, axis: emit("softmax", x, axis=axis))
_along_axis("LogSoftmax", lambda x, axis: emit("log_softmax", x, axis=axis))
_along_axis("Hardmax", _hardmax)


def per_channel(vector: Value, rank: int) -> Value:
    """A vector shaped to broadcast along axis 1."""
    return build.reshape(vector, (vector.size, *(1,) * (rank - 2)))


def _variance(x: Value, mean: Value, axes: Any) -> Value:
    centred = x - mean
    return reduce("mean", centred * centred, axes)


@lowers("norm", "onnx.BatchNormalization", size_blind=True)
def batch_norm(
    x: Value, *vectors: Value, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1,
    training_mode: int = 0, outputs: int,
) -> list[Value]:  # fmt: skip
    if outputs > 1 and not training_mode:
        raise UnsupportedError("training statistics need opset 14 or later. Export the model in eval mode")
    given = x.shape
    if not spatial or x.rank == 1:  # then each cell has statistics of its own, or there is one channel
        x = flatten(x, axis=1)
        vectors = tuple(build.reshape(vector, (vector.size,)) for vector in vectors)
    wide = max((value.dtype for value in (x, *vectors)), key=lambda dtype: dtype.itemsize)
    scale, bias, mean, variance = (build.cast(vector, wide) for vector in vectors)
    y, running = build.cast(x, wide), []
    if training_mode:
        axes = [0, *range(2, x.rank)]
        centre = reduce("mean", y, axes)
        found = [build.reshape(stat, mean.shape) for stat in (centre, _variance(y, centre, axes))]
        running = [
            old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), found, strict=True)
        ]
        mean, variance = found
    y = emit("batch_norm", y, scale, bias, mean, variance, axis=1, epsilon=epsilon)
    return [
        build.reshape(build.cast(y, x.dtype), given),
        *(build.cast(stat, vectors[2].dtype) for stat in running),
    ]


def normalize(op: str, x: Value, scale: Value, bias: Value | None, axes: Any, epsilon: float) -> Value:
    """`layer_norm` or `rms_norm`, whose result has the scale's dtype."""
    if scale.dtype == x.dtype:
        return emit(op, x, *filter(None, (scale, bias)), axes=tuple(axes), epsilon=epsilon)
    y = build.cast(emit(op, x, axes=tuple(axes), epsilon=epsilon), scale.dtype) * scale
    return y if bias is None else y + bias


def trailing_axes(x: Value, axis: int) -> range:
    return range(axis_from_front(axis, x.rank), x.rank)


@lowers("norm", "onnx.LayerNormalization", size_blind=True)
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: int = 1, outputs: int,
) -> list[Value]:  # fmt: skip
    axes = trailing_axes(x, axis)
    y = normalize("layer_norm", x, scale, bias, axes, epsilon)
    return [y] if outputs == 1 else [y, *statistics(build.cast(x, runnable(stash_type)), axes, epsilon)]


def statistics(x: Value, axes: Any, epsilon: float) -> list[Value]:
    """The mean, and one over the standard deviation."""
    mean = reduce("mean", x, axes)
    return [mean, emit("rsqrt", _variance(x, mean, axes) + epsilon)]


@lowers("norm", "onnx.RMSNormalization", ignores="stash_type", size_blind=True)
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    return normalize("rms_norm", x, scale, None, trailing_axes(x, axis), epsilon)


@lowers("norm", "onnx.InstanceNormalization", size_blind=True)
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    require_rank(x, "the input", 3)
    scale, bias = per_channel(scale, x.rank), per_channel(bias, x.rank)
    return normalize("layer_norm", x, scale, bias, range(2, x.rank), epsilon)


@lowers("norm", "onnx.GroupNormalization", ignores="stash_type", size_blind=True)
def group_norm(x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    """Scale and bias hold one value per channel, or at opset 18 one per group."""
    require_rank(x, "the input", 2)
    grouped = build.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, product(x.shape[2:])))
    scale, bias = (build.reshape(vector, (num_groups, -1, 1)) for vector in (scale, bias))
    return build.reshape(normalize("layer_norm", grouped, scale, bias, (2, 3), epsilon), x.shape)


@lowers("norm", "onnx.MeanVarianceNormalization", size_blind=True)
def mean_variance_norm(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    y, axes = widened(x), axes or range(x.rank)
    mean = reduce("mean", y, axes)
    return build.cast((y - mean) / (emit("sqrt", _variance(y, mean, axes)) + epsilon), x.dtype)


@lowers("norm", "onnx.LpNormalization", size_blind=True)
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Any:
    require_choice(p, "p", (1, 2))
    y = widened(x)
    norm = reduce("sum", emit("abs", y), [axis]) if p == 1 else emit("sqrt", reduce("sum", y * y, [axis]))
    return build.cast(emit("where", emit("equal", norm, 0), 0, y / norm), x.dtype)


@lowers("norm", "onnx.LRN", size_blind=True)
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    """The mean square of nearby channels is an average pool, with the channels as a spatial axis."""
    require_rank(x, "the input", 2)
    y = widened(x)
    squares = build.reshape(y * y, (x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    pads = (((size - 1) // 2, size // 2), (0, 0))
    mean = emit(
        "avg_pool", squares, window=(size, 1), strides=(1, 1), dilations=(1, 1), pads=pads, counted_pads=pads
    )
    return build.cast(y / emit("pow", build.reshape(mean, x.shape) * alpha + bias, beta), x.dtype)
