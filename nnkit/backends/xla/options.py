"""XLA's options for compiling one stage on a CPU."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from nnkit.ir import Graph, Trait, Value, find_op, has_trait
from nnkit.shapes import evaluate

_LARGE_MATRIX = 2**17  # weights
_WORTH_SHARING = 2**21  # FLOPs


def cpu_options(
    piece: Graph, weights: Collection[Value], sizes: Mapping[str, int], lowered: Any
) -> dict[str, Any]:
    """`weights` are the constants that arrive as arguments; the others are part of the code."""
    narrow = jax.__version_info__ < (0, 12) and _calls_jaxs_atan(piece, lowered)
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 128 if narrow else 512}
    if jax.__version_info__ < (0, 13):  # the option is experimental, so newer versions keep their defaults
        kinds = ["INDIVIDUAL_CONVOLUTION", "REDUCE"]  # what XLA's YNNPACK library gets; Eigen does the rest
        if not _has_mostly_small_matrices(piece, sizes):
            kinds.append("INDIVIDUAL_DOT")
        if jax.__version_info__ < (0, 12) and _multiplies_by_one_repeated_number(piece, set(weights)):
            kinds.remove("REDUCE")  # fused with such a product, a reduction comes out wrong
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(f"LIBRARY_FUSION_TYPE_{k}" for k in kinds)
    return options


def _calls_jaxs_atan(piece: Graph, lowered: Any) -> bool:
    """It is wrong from 256 or 512 bits up, depending on the build. The core's own `atan` avoids it."""
    ops = (find_op(node.op) for node in piece.walk())
    return any(op is None or not op.core for op in ops) and "atan" in lowered.as_text()


def _has_mostly_small_matrices(piece: Graph, sizes: Mapping[str, int]) -> bool:
    """Eigen shares a small product among threads better, but copies the weights on each call."""
    small = other = 0
    for node in piece.nodes:
        if (
            (op := find_op(node.op))
            and Trait.PRODUCT in op.traits
            and "strides" not in node.attrs
            and op.flops
        ):
            right, work = node.inputs[-1 if node.op == "einsum" else 1], evaluate(op.flops(node), sizes)
            if right.rank == 2 and evaluate(right.size, sizes) < _LARGE_MATRIX and work >= _WORTH_SHARING:
                small += work
            else:
                other += work
    return small > other


def _multiplies_by_one_repeated_number(piece: Graph, weights: set[Value]) -> bool:
    computed: set[Value] = set()

    def repeats(value: Value) -> bool:
        if value.is_constant and value not in weights:
            return np.unique(value.data).size == 1
        return value in computed or all(size == 1 for size in value.shape)

    for node in piece.nodes:
        if has_trait(node, Trait.PRODUCT) and any(map(repeats, node.inputs[:2])):
            return True
        if node.inputs and all(map(repeats, node.inputs)):
            computed.update(node.outputs)
    return False
