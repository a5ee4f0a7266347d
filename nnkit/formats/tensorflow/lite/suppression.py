"""Non-maximum suppression: each step takes the best box that is left, and weakens those that it overlaps."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.formats.dialects import lowers
from nnkit.formats.tensorflow.shared_ops.movement import element
from nnkit.ir import Builder, Late, Value, current_builder, emit
from nnkit.ops import build, partial_sizes
from nnkit.shapes import require_same_shape


def _overlaps(low: Value, high: Value, index: Value) -> Any:
    """Each box's intersection with one of them, over their union."""

    def area(sides: Value) -> Any:
        return element(sides, 0, -1) * element(sides, 1, -1)

    its_low, its_high = (emit("gather", corners, index, axis=0) for corners in (low, high))
    shared = area(emit("relu", emit("minimum", high, its_high) - emit("maximum", low, its_low)))
    return emit("where", shared > 0, shared / (area(high - low) + area(its_high - its_low) - shared), 0)


@lowers("control", "tflite.NON_MAX_SUPPRESSION_V5", keeps_codes=True, any_rank=True)
def soft_suppression(
    boxes: Value, scores: Value, limit: Value, most_overlap: Value, least_score: Value, sigma: Value
) -> tuple[Value, Value, Value]:
    """The indices and scores of the boxes taken, with zeros up to `limit`, and how many were taken."""
    if boxes.shape is None or scores.shape is None:
        raise Late
    if (length := partial_sizes(limit)[0]) is None:
        raise Late((None,), (None,), ())
    require_same_shape(boxes.shape, (*scores.shape, 4), "each score must have a box of four coordinates")
    # A first box that is never good enough is what a step takes once no other is left.
    corners = emit("split", emit("pad", boxes, pads=[(1, 0), (0, 0)]), axis=1, sizes=(2, 2))
    scores = emit("pad", emit("where", scores > least_score, scores, -np.inf), pads=[(1, 0)], value=-np.inf)
    steepness = emit("where", sigma > 0, -0.5 / sigma, 0)
    given = scores, emit("minimum", *corners), emit("maximum", *corners), most_overlap, least_score, steepness
    with Builder("step", current_builder()) as builder:
        left, low, high, most_overlap, least_score, steepness = (builder.input(v.name, v.type) for v in given)
        best = emit("argmax", left, axis=0)
        overlaps = _overlaps(low, high, best)
        weakened = left * emit("exp", steepness * overlaps * overlaps)
        is_other = ~emit("equal", emit("iota", size=left.shape[0]), best)
        stays = is_other & (overlaps < most_overlap) & (weakened > least_score)
        results = [emit("where", stays, weakened, -np.inf), best, emit("gather", left, best, axis=0)]
    _, taken, strengths = emit(
        "scan", *given, body=builder.finish(results), carried=1, scanned=0, length=length
    )
    count = emit("reduce_sum", build.cast(taken > 0, np.int32), axes=(0,))
    indices = emit("maximum", build.cast(taken, np.int32) - 1, 0)
    return indices, emit("where", taken > 0, strengths, 0), count


@lowers("control", "tflite.NON_MAX_SUPPRESSION_V4", keeps_codes=True, any_rank=True)
def suppression(*operands: Any) -> tuple[Value, Value]:
    boxes, scores, limit, most_overlap, least_score = operands
    if partial_sizes(limit)[0] is None:
        raise Late((None,), ())
    sigma = build.constant(0, scores.dtype)
    indices, _, count = soft_suppression(boxes, scores, limit, most_overlap, least_score, sigma)
    return indices, count
