"""Random numbers."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import numpy as np

from nnkit.errors import UnsupportedError
from nnkit.formats.dialects import lowers
from nnkit.formats.tensorflow.shared_ops.movement import shape_operand
from nnkit.ir import Value, current_builder, emit
from nnkit.ops import build, static_sizes
from nnkit.ops.define import require_rank


def _draws(distribution: str, shape: Any, dtype: Any, *seeds: int) -> Any:
    if any(seeds):
        raise UnsupportedError(
            "its seed fixes draws that only LiteRT's generator gives. "
            "Convert the model without a seed, and use program.run(feeds, seed=)"
        )
    stream = zlib.crc32(current_builder().stem.encode())
    return emit("random", shape=shape, dtype=dtype, distribution=distribution, stream=stream)


def _random(distribution: str, shape: Value, *, out: Value, seed: int = 0, seed2: int = 0) -> Any:
    return _draws(distribution, shape_operand(shape), out.dtype, seed, seed2)


lowers("other", "tflite.RANDOM_UNIFORM")(functools.partial(_random, "uniform"))
lowers("other", "tflite.RANDOM_STANDARD_NORMAL")(functools.partial(_random, "normal"))


@lowers("other", "tflite.MULTINOMIAL")
def multinomial(logits: Value, count: Value, *, out: Value, seed: int = 0, seed2: int = 0) -> Value:
    """A uniform draw falls between two running sums of the chances."""
    require_rank(logits, "the logits", 2, 2)
    sums = emit("cumulative", emit("softmax", build.cast(logits, np.float64), axis=1), axis=1)
    draws = _draws("uniform", (logits.shape[0], *static_sizes(count), 1), np.float64, seed, seed2)
    passed = build.unsqueeze(build.slice_axis(sums, 1, stop=-1), 1) <= draws
    return build.cast(emit("reduce_sum", build.cast(passed, np.int32), axes=(2,)), out.dtype)
