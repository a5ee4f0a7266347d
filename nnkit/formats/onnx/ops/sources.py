"""Ops that make tensors from sizes, and random ones."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np

from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import Ints, is_known, number, runnable
from nnkit.formats.onnx.ops.elementwise import scaled
from nnkit.ir import DTYPES, Array, DType, Late, Value, current_builder, emit, is_integer
from nnkit.ops import build, partial_sizes
from nnkit.ops.define import require_rank
from nnkit.shapes import Dim, Shape, Size, ceil_div, maximum


@lowers("shape", "onnx.Shape", reads_sizes=True)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Any:
    return emit("shape", x, start=start, stop=end)


@lowers("shape", "onnx.Size", reads_sizes=True, any_rank=True)
def size_of(x: Value) -> Value:
    if x.shape is None:
        raise Late(())
    return build.sizes(x.size)


@lowers("shape", "onnx.ConstantOfShape", reads_sizes=True)
def constant_of_shape(shape: Value, *, value: Array = None) -> Value:
    fill = np.float32(0) if value is None else value.reshape(())
    sizes = partial_sizes(shape)
    if None in sizes:
        raise Late(sizes)
    return build.full(sizes, fill, runnable(fill.dtype))


@lowers("shape", "onnx.Range", ignores="stash_type", reads_sizes=True)
def value_range(start: Value, limit: Value, delta: Value) -> Any:
    first, stop, step = (partial_sizes(bound)[0] for bound in (start, limit, delta))
    if all(map(_is_whole, (first, stop, step))) and step and not isinstance(step, Dim):
        first, stop = (bound if isinstance(bound, Dim) else int(bound) for bound in (first, stop))
        step = int(step)
        count = ceil_div(stop - first, step) if step > 0 else ceil_div(first - stop, -step)
        return emit("iota", size=maximum(count, 0), start=first, step=step, dtype=start.dtype)
    if all(map(is_known, (start, limit, delta))) and step and not is_integer(start.dtype):
        wide = DTYPES["f32"] if start.dtype.itemsize < 4 else start.dtype
        steps = emit("iota", size=max(math.ceil((stop - first) / step), 0), dtype=wide)
        return build.cast(steps * step + first, start.dtype)
    return emit("range", *(build.reshape(bound, ()) for bound in (start, limit, delta)))


def _is_whole(bound: Any) -> bool:
    return isinstance(bound, int | Dim) or (isinstance(bound, float) and bound.is_integer())


def positions(size: Size, axis: int = -1, dtype: Any = np.int64) -> Value:
    """0, 1, 2 and so on, shaped to broadcast along an axis that is counted from the back."""
    return build.reshape(emit("iota", size=size, dtype=dtype), (size, *(1,) * (-axis - 1)))


@lowers("shape", "onnx.EyeLike", reads_sizes=True)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require_rank(x, "the input", 2, 2)
    diagonal = emit("equal", positions(x.shape[0], -2) + k, positions(x.shape[1]))
    return build.cast(diagonal, runnable(dtype or x.dtype))


def _draws(distribution: str, shape: Shape, dtype: DType | int, seed: float | None) -> Any:
    stream = zlib.crc32(current_builder().stem.encode())
    whole_seed = None if seed is None else int(np.float32(seed).view(np.uint32))
    return emit(
        "random",
        shape=shape,
        dtype=runnable(dtype),
        distribution=distribution,
        stream=stream,
        seed=whole_seed,
    )


def _shifted(x: Value, offset: float) -> Value:
    return x + offset if offset else x


@lowers("other", "onnx.RandomNormal", pure=False)
def random_normal(
    *, shape: Ints, dtype: Any = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _shifted(scaled(_draws("normal", tuple(shape), dtype, seed), scale), mean)


@lowers("other", "onnx.RandomUniform", pure=False)
def random_uniform(
    *, shape: Ints, dtype: Any = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _shifted(scaled(_draws("uniform", tuple(shape), dtype, seed), high - low), low)


@lowers("other", "onnx.RandomNormalLike", pure=False)
def random_normal_like(x: Value, *, dtype: int | None = None, **attrs: Any) -> Value:
    return random_normal(shape=x.shape, dtype=dtype or x.dtype, **attrs)


@lowers("other", "onnx.RandomUniformLike", pure=False)
def random_uniform_like(x: Value, *, dtype: int | None = None, **attrs: Any) -> Value:
    return random_uniform(shape=x.shape, dtype=dtype or x.dtype, **attrs)


@lowers("other", "onnx.Bernoulli", pure=False)
def bernoulli(chance: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    return build.cast(random_uniform_like(chance, seed=seed) < chance, runnable(dtype or chance.dtype))


@lowers("other", "onnx.Multinomial", pure=False)
def multinomial(logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    """The largest of the logits plus Gumbel noise is a draw from their softmax."""
    require_rank(logits, "the input", 2, 2)
    batch, classes = logits.shape
    noise = -emit(
        "log", -emit("log", _draws("uniform", (batch, sample_size, classes), np.dtype(float), seed))
    )
    scores = build.unsqueeze(build.cast(logits, noise.dtype), 1) + noise
    return build.cast(emit("argmax", scores, axis=-1), runnable(dtype))


@lowers("other", "onnx.Dropout", pure=False)
def dropout(
    x: Value, ratio: Any = 0.5, training_mode: Value | None = None, *, seed: int | None = None,
    opset: int, outputs: int,
) -> list[Value]:  # fmt: skip
    if training_mode is None or (is_known(training_mode) and not number(training_mode)):
        return [x, build.full(x.shape, 1, np.bool_ if opset >= 10 else x.dtype)] if outputs > 1 else [x]
    given = build.cast(ratio, np.float32) if isinstance(ratio, Value) else np.float32(0.5)
    rate = build.reshape(emit("where", training_mode, given, 0), ())
    kept = _draws("uniform", x.shape, rate.dtype, seed) >= rate
    return [x * build.cast(build.cast(kept, rate.dtype) / (1 - rate), x.dtype), kept]
