"""XLA's options for compiling one stage on a CPU."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from nnkit.ir import Graph, Value, find_op


def cpu_options(piece: Graph, weights: Collection[Value]) -> dict[str, Any]:
    """`weights` are the constants that arrive as arguments; the others are part of the code."""
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if jax.__version_info__ < (0, 13):  # the option is experimental, so newer versions keep their defaults
        # XLA's YNNPACK library gets products and reductions. Convolutions are quicker left to Eigen.
        kinds = ["INDIVIDUAL_DOT", "REDUCE"]
        if jax.__version_info__ < (0, 12) and _multiplies_by_one_repeated_number(piece, set(weights)):
            kinds.remove("REDUCE")  # fused with such a product, a reduction comes out wrong
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(f"LIBRARY_FUSION_TYPE_{k}" for k in kinds)
    return options


def _multiplies_by_one_repeated_number(piece: Graph, weights: set[Value]) -> bool:
    computed: set[Value] = set()

    def repeats(value: Value) -> bool:
        if value.is_constant and value not in weights:
            return np.unique(value.data).size == 1
        return value in computed or all(size == 1 for size in value.shape)

    for node in piece.nodes:
        op = find_op(node.op)
        if op and op.family in ("conv", "matmul", "attention") and any(map(repeats, node.inputs[:2])):
            return True
        if node.inputs and all(map(repeats, node.inputs)):
            computed.update(node.outputs)
    return False
