"""Reductions in which ONNX leaves NaN and empty axes open, and ONNX Runtime gives a plausible number.

A graph that came from ONNX keeps the plain ops, and so behaves in each runtime as its file did.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.formats.onnx.export.dtypes import onnx_dtype
from nnkit.formats.onnx.export.layers import reduction
from nnkit.formats.onnx.export.movement import never_zero
from nnkit.formats.onnx.export.writer import Writer, exports
from nnkit.ir import Node, emit, is_float
from nnkit.ops.build import cast
from nnkit.shapes import product


def _applies(w: Writer, node: Node) -> bool:
    return is_float(node.inputs[0].dtype) and not w.from_onnx and node.attrs.get("axes") != ()


@exports("reduce_max", "reduce_min", first=True)
def _extreme(w: Writer, node: Node) -> Any:
    """A sum of magnitudes is NaN only if one of them is."""
    if not _applies(w, node):
        return None
    over = node.inputs[0], node.attrs["axes"], node.attrs["keepdims"]
    total = reduction(w, "ReduceL1", *over)
    return w.add("Where", w.add("IsNaN", total), total, reduction(w, node.op.title().replace("_", ""), *over))


@exports("argmax", "argmin", first=True)
def _place_of_extreme(w: Writer, node: Node) -> Any:
    """The first NaN wins, as in NumPy and JAX."""
    if not _applies(w, node):
        return None
    (x,), axis, keepdims = node.inputs, node.attrs["axis"], node.attrs["keepdims"]
    flags = w.add("Cast", w.add("IsNaN", x), to=onnx_dtype(np.dtype(np.int32)))
    first_nan, plain = (
        w.add(op, operand, axis=axis, keepdims=int(keepdims))
        for op, operand in (("ArgMax", flags), ("ArgMax" if node.op == "argmax" else "ArgMin", x))
    )
    return w.add("Where", w.add("IsNaN", reduction(w, "ReduceL1", x, [axis], keepdims)), first_nan, plain)


@exports("reduce_mean", first=True)
def _mean(w: Writer, node: Node) -> Any:
    """Of no elements it is NaN, where ONNX Runtime's own gives 0."""
    (x,), sizes = node.inputs, [node.inputs[0].shape[axis] for axis in node.attrs["axes"]]
    if not _applies(w, node) or never_zero(sizes):
        return None
    wide = cast(x, np.promote_types(x.dtype, np.float32))
    return cast(emit("reduce_sum", wide, **node.attrs) / product(sizes), x.dtype)
