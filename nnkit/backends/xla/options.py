"""XLA's options for compiling one stage on a CPU."""

from __future__ import annotations

from typing import Any

import jax

from nnkit.ir import Graph, find_op


def cpu_options(piece: Graph, lowered: Any) -> dict[str, Any]:
    narrow = jax.__version_info__ < (0, 12) and _calls_jaxs_atan(piece, lowered)
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 128 if narrow else 512}
    if jax.__version_info__ < (0, 13):  # the option is experimental, so newer versions keep their defaults
        kinds = ("INDIVIDUAL_CONVOLUTION", "INDIVIDUAL_DOT")  # fused with one, a reduction may come out wrong
        options["xla_cpu_experimental_ynn_fusion_type"] = ",".join(f"LIBRARY_FUSION_TYPE_{k}" for k in kinds)
    return options


def _calls_jaxs_atan(piece: Graph, lowered: Any) -> bool:
    """It is wrong from 256 or 512 bits up, depending on the build. The core's own `atan` avoids it."""
    ops = (find_op(node.op) for node in piece.walk())
    return any(op is None or not op.core for op in ops) and "atan" in lowered.as_text()
