"""XLA's options for compiling one stage on a CPU."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from nnkit.ir import Graph, Value, find_op

_LARGE_FILTER = 2**17  # weights; from here up Eigen's convolutions are the quicker


def cpu_options(piece: Graph, weights: Collection[Value]) -> dict[str, Any]:
    """`weights` are the constants that arrive as arguments; the others are part of the code."""
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if jax.__version_info__ < (0, 13):  # the option is experimental, so newer versions keep their defaults
        kinds = ["INDIVIDUAL_DOT", "REDUCE"]  # what XLA's YNNPACK library gets; Eigen does the rest
        filters = (node.inputs[1].size for node in piece.nodes if node.op == "conv")
        if all(not isinstance(size, int) or size < _LARGE_FILTER for size in filters):
            kinds.append("INDIVIDUAL_CONVOLUTION")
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
