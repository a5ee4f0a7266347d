"""Ops that read, write or find indices."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.formats.onnx.export.writer import Writer, exports
from nnkit.ir import DTYPES, Node, Value
from nnkit.ops.build import cast, reshape


def _indices(node: Node, narrow_too: bool) -> Value:
    indices = node.inputs[1]
    return indices if narrow_too and indices.dtype == np.int32 else cast(indices, np.int64)


@exports("gather", "gather_elements")
def _gather(w: Writer, node: Node) -> Any:
    op = "Gather" if node.op == "gather" else "GatherElements"
    return w.add(op, node.inputs[0], _indices(node, True), axis=node.attrs["axis"])


@exports("gather_nd")
def _gather_nd(w: Writer, node: Node) -> Any:
    return w.add(
        "GatherND", node.inputs[0], _indices(node, False), batch_dims=node.attrs["batch_dims"] or None
    )


@exports("scatter_elements", "scatter_nd")
def _scatter(w: Writer, node: Node) -> Any:
    (x, indices, updates), combine = node.inputs, node.attrs["combine"]
    if combine != "set":
        w.need_opset(16 if combine in ("add", "mul") else 18, f"a scatter with {combine}")
        if x.dtype in (DTYPES["f16"], DTYPES["bf16"]):
            return cast(node.replace(cast(x, np.float32), indices, cast(updates, np.float32)), x.dtype)
    reduction = None if combine == "set" else combine
    if node.op == "scatter_nd":
        return w.add("ScatterND", x, _indices(node, False), updates, reduction=reduction)
    return w.add(
        "ScatterElements", x, _indices(node, True), updates, axis=node.attrs["axis"], reduction=reduction
    )


@exports("nonzero")
def _nonzero(w: Writer, node: Node) -> Any:
    (x,) = node.inputs
    x = x if x.dtype in (np.float32, np.int32, np.int64, np.uint8) else cast(x, bool)
    if x.rank:
        return w.add("NonZero", x)
    return w.add("Slice", w.add("NonZero", reshape(x, (1,))), *(w.dims.vector([0]),) * 3)  # no rows
