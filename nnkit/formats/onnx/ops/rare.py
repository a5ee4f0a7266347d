"""Rare ops that are no plain decomposition.

All but Det wait for their inputs: lowering is tried again in each run, with the arrays at hand, and
then NumPy computes the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import Ints, if_late, number, present
from nnkit.ir import Array, Type, Value, axis_from_front, emit
from nnkit.ops import build, static
from nnkit.ops.define import float_dtype, require_choice, require_rank
from nnkit.ops.movement import with_size
from nnkit.shapes import require_equal, require_same_shape


def _det_type(x: Value) -> Type:
    if x.shape is None:
        return x.type
    require_rank(x, "the input", 2)
    require_equal(x.shape[-2], x.shape[-1], "the matrices must be square")
    return Type(float_dtype(x), x.shape[:-2])


@lowers(
    "matmul",
    "onnx.Det",
    size_blind=True,
    any_rank=True,
    infer=_det_type,
    kernel=lambda xp, x: xp.linalg.det(xp.widen(x)),
)
def determinant(x: Value) -> Any:
    return emit("onnx.Det", x)


@lowers("indexing", "onnx.Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    along = 0 if axis is None else axis_from_front(axis, x.rank)
    shape = (x.size,) if axis is None else x.shape
    with if_late(with_size(shape, along, None), [None], [shape[along]], [None]):  # type: ignore[arg-type]
        data = static(x).reshape(shape)
    _, first, inverse, counts = np.unique(data, True, True, True, axis=along if data.ndim > 1 else None)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    indices = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return [build.constant(data.take(first[order], along)), *(build.constant(i, np.int64) for i in indices)]


@lowers("indexing", "onnx.NonMaxSuppression")
def non_max_suppression(
    boxes: Value, scores: Value, most: Any = None, overlap: Any = None, least: Any = None, *,
    center_point_box: int = 0,
) -> Value:  # fmt: skip
    require_rank(scores, "the scores", 3, 3)
    require_same_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4), "there must be one box per score")
    with if_late((None, 3)):
        corners, ratings = static(boxes), static(scores)
        most, overlap, least = (number(present(operand)) for operand in (most, overlap, least))
    a, b = corners[..., :2], corners[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    chosen = []
    for image, kind in np.ndindex(ratings.shape[:2]):
        order = np.argsort(-ratings[image, kind], kind="stable")
        order = order if least is None else order[ratings[image, kind, order] > least]
        kept = _unsuppressed(low[image], high[image], order, overlap or 0)
        chosen += [(image, kind, box) for box in itertools.islice(kept, max(most or 0, 0))]
    return build.constant(np.array(chosen, np.int64).reshape(-1, 3))


def _unsuppressed(low: Array, high: Array, order: Array, overlap: float) -> Any:
    areas = (high - low).prod(-1)
    while order.size:
        best, order = order[0], order[1:]
        yield best
        shared = (np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])).clip(0).prod(-1)
        with np.errstate(all="ignore"):
            order = order[~(shared / (areas[best] + areas[order] - shared) > overlap)]


@lowers("pool", "onnx.RoiAlign")
def roi_align(
    x: Value, rois: Value, images: Value, *, mode: str = "avg", output_height: int = 1, output_width: int = 1,
    sampling_ratio: int = 0, spatial_scale: float = 1.0, coordinate_transformation_mode: str = "half_pixel",
    opset: int,
) -> Value:  # fmt: skip
    require_choice(mode, "the mode", ("avg", "max"))
    require_rank(x, "the input", 4, 4)
    shape = (rois.shape[0], x.shape[1], output_height, output_width)
    with if_late(shape):
        data, boxes, owners = static(x), static(rois).astype(np.float32) * spatial_scale, static(images)
    _require_images(owners, len(data))
    centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    y = np.zeros(shape, x.dtype)
    for index, (owner, box) in enumerate(zip(owners, boxes - 0.5 * centred, strict=True)):
        width, height = box[2:] - box[:2] if centred else np.maximum(box[2:] - box[:2], 1)
        rows, row_weights = _bin_taps(box[1], height, output_height, sampling_ratio, x.shape[2])
        columns, column_weights = _bin_taps(box[0], width, output_width, sampling_ratio, x.shape[3])
        terms = data[owner][:, rows[..., None, None], columns] * row_weights[..., None, None] * column_weights
        if terms.size:  # [channels, bins down, taps, bins across, taps]; each sample has four terms
            y[index] = terms.max((2, 4)) if mode == "max" else terms.mean((2, 4)) * 4
    return build.constant(y)


def _require_images(indices: Array, count: int) -> None:
    if not ((indices >= 0) & (indices < count)).all():
        raise ShapeError(f"a region's batch index cannot be negative or above {count - 1}")


def _bin_taps(start: float, length: float, bins: int, samples: int, size: int) -> tuple[Array, Array]:
    """The cells on one axis that each bin's samples lie between, and their weights: [bins, 2 * samples]."""
    samples = samples if samples > 0 else max(math.ceil(length / bins), 0)
    if samples > 64 * size:
        raise ShapeError(f"a region of length {length} is far larger than the image, whose size is {size}")
    at = start + (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples) * (length / bins)
    counted, at = (at >= -1) & (at <= size), at.clip(0, size - 1)
    low = at.astype(int)
    return np.hstack([low, np.minimum(low + 1, size - 1)]), np.hstack(
        [(1 - at + low) * counted, (at - low) * counted]
    )


@lowers("pool", "onnx.MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Value:
    require_rank(x, "the input", 4, 4)
    shape = (rois.shape[0], x.shape[1], *pooled_shape)
    with if_late(shape):
        data, boxes = static(x), static(rois).astype(np.float32)
    _require_images(boxes[:, 0], len(data))

    def bins(first: int, last: int, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * np.float32(max(last - first + 1, 1) / count)
        return [
            slice(max(first + math.floor(a), 0), max(first + math.ceil(b), 0))
            for a, b in itertools.pairwise(edges)
        ]

    y = np.zeros(shape, x.dtype)
    for index, box in enumerate(boxes):
        scaled = box[1:] * spatial_scale
        left, top, right, bottom = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int)
        rows, columns = bins(top, bottom, pooled_shape[0]), bins(left, right, pooled_shape[1])
        for (i, down), (j, across) in itertools.product(enumerate(rows), enumerate(columns)):
            cells = data[int(box[0]), :, down, across]
            y[index, :, i, j] = cells.max((1, 2)) if cells.size else 0
    return build.constant(y)


@lowers("other", "onnx.TfIdfVectorizer")
def tf_idf(
    x: Value, *, mode: str, min_gram_length: int, max_gram_length: int, max_skip_count: int,
    ngram_counts: Ints, ngram_indexes: Ints, pool_int64s: Ints, weights: Sequence[float] = (),
) -> Value:  # fmt: skip
    require_choice(mode, "the mode", ("TF", "IDF", "TFIDF"))
    shape = (*x.shape[:-1], max(ngram_indexes) + 1)
    with if_late(shape):
        data = static(x)
    spans = enumerate(itertools.pairwise([*ngram_counts, len(pool_int64s)]), start=1)
    grams = [tuple(pool_int64s[i : i + n]) for n, (start, stop) in spans for i in range(start, stop, n)]
    columns = dict(zip(grams, ngram_indexes, strict=True))
    counts = np.zeros(shape, np.float32)
    for row in np.ndindex(shape[:-1]):
        words = data[row].tolist()
        for n in range(min_gram_length, min(max_gram_length, len(words)) + 1):
            for gap in range(1, 2 + (min(max_skip_count, len(words)) if n > 1 else 0)):
                for gram in zip(*(words[i * gap :] for i in range(n)), strict=False):
                    if gram in columns:
                        counts[(*row, columns[gram])] += 1
    counts = np.minimum(counts, 1) if mode == "IDF" else counts
    return build.constant(counts * np.array(weights, np.float32) if weights and mode != "TF" else counts)
