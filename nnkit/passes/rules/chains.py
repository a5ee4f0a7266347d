"""Two ops of one kind in a row, which one can do."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from nnkit.ir import DType, Node, is_float, is_integer
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.matching import made_by, made_only_for
from nnkit.shapes import at_least, known, same

rule = family("chains")
REDUCTIONS = ("reduce_sum", "reduce_mean", "reduce_max", "reduce_min", "reduce_prod")


@rule(
    "reshape", example="(x: f32[n, 6]) { a = reshape(x, shape=(n, 2, 3)); y = reshape(a, shape=(2 * n, 3)) }"
)
def merge_reshapes(graph: Neighbourhood, node: Node) -> Answer:
    """A reshape of a reshape is one reshape, or none."""
    if isinstance(inner := made_by(graph, node.inputs[0], "reshape"), Declined):
        return inner
    return build.reshape(inner.inputs[0], node.output.shape)


@rule(
    "transpose",
    example="(x: f32[2, 3, 4]) { a = transpose(x, perm=(1, 0, 2)); y = transpose(a, perm=(0, 2, 1)) }",
)
def merge_transposes(graph: Neighbourhood, node: Node) -> Answer:
    """A transpose of a transpose is one transpose, or none."""
    if isinstance(inner := made_by(graph, node.inputs[0], "transpose"), Declined):
        return inner
    return build.transpose(inner.inputs[0], [inner.attrs["perm"][axis] for axis in node.attrs["perm"]])


@rule(
    "broadcast", "reshape", "transpose", "slice",
    example="(x: f32[1, 4]) { a = broadcast(x, shape=(3, 4)); y = broadcast(a, shape=(2, 3, 4)) }",
)  # fmt: skip
def merge_broadcasts(graph: Neighbourhood, node: Node) -> Answer:
    """A broadcast of a broadcast is one broadcast, and so is any rearrangement of one repeated number."""
    if isinstance(inner := made_by(graph, node.inputs[0], "broadcast"), Declined):
        return inner
    (x,) = inner.inputs
    if node.op != "broadcast" and x.size != 1:
        return Declined(f"{x!r} is more than one number")
    return build.broadcast(x if x.rank <= node.output.rank else build.reshape(x, ()), node.output.shape)


@rule("cast", example="(x: f16[4]) { a = cast(x, dtype=f32); y = cast(a, dtype=f64) }")
def merge_casts(graph: Neighbourhood, node: Node) -> Answer:
    """Of two casts in a row, the first goes if it loses nothing."""
    if isinstance(inner := made_by(graph, node.inputs[0], "cast"), Declined):
        return inner
    (x,), middle, last = inner.inputs, inner.output.dtype, node.output.dtype
    if not holds_all(middle, x.dtype):
        return Declined(f"{inner.output!r} cannot hold every value of {x!r}")
    if is_integer(x.dtype) and is_float(middle) and is_integer(last) and not holds_all(last, x.dtype):
        return Declined(f"a float that does not fit in {last} need not wrap around as an integer does")
    return build.cast(x, last)


def holds_all(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` to `wide` is exact."""
    if narrow.kind == "b" or wide == narrow:
        return True
    if is_integer(narrow) and is_integer(wide):
        return np.can_cast(narrow, wide)
    if is_integer(narrow) and is_float(wide):
        return bool(8 * narrow.itemsize <= ml_dtypes.finfo(wide).nmant + 1)
    return is_float(narrow) and is_float(wide) and wide.itemsize > narrow.itemsize


@rule(
    "pad",
    example="(x: f32[n, 4]) { a = pad(x, pads=((0, 0), (1, 0))); y = pad(a, pads=((1, 1), (2, 0))) }",
)
def merge_pads(graph: Neighbourhood, node: Node) -> Answer:
    """Two pads that fill with one number are one pad."""
    if isinstance(inner := made_only_for(graph, node.inputs[0], "pad"), Declined):
        return inner
    fills = {(pad.attrs["mode"], float(pad.attrs["value"]).hex()) for pad in (inner, node)}
    if len(fills) > 1 or node.attrs["mode"] != "constant" or inner.attrs["value"] != node.attrs["value"]:
        return Declined(f"{inner.name!r} does not fill with the same constant")
    if not all(known(at_least(amount, 0)) for pair in inner.attrs["pads"] for amount in pair):
        return Declined(f"{inner.name!r} may crop")
    pads = [(a + c, b + d) for (a, b), (c, d) in zip(inner.attrs["pads"], node.attrs["pads"], strict=True)]
    return node.replace(inner.inputs[0], pads=pads)


@rule(
    *REDUCTIONS,
    example="(x: f32[n, 3, 4]) { a = reduce_mean(x, axes=(1,)); y = reduce_mean(a, axes=(1,)) }",
)
def merge_reductions(graph: Neighbourhood, node: Node) -> Answer:
    """Two means, sums, maxima, minima or products in a row are one, over the axes of both."""
    if isinstance(inner := made_only_for(graph, node.inputs[0], node.op), Declined):
        return inner
    (x,), first = inner.inputs, inner.attrs["axes"]
    if node.op == "reduce_mean" and not is_float(x.dtype):
        return Declined(f"{inner.output!r} is rounded to whole numbers")
    left = [axis for axis in range(x.rank) if inner.attrs["keepdims"] or axis not in first]
    axes = sorted({*first, *(left[axis] for axis in node.attrs["axes"])})
    keepdims = inner.attrs["keepdims"] and node.attrs["keepdims"]
    return build.reshape(node.replace(x, axes=axes, keepdims=keepdims), node.output.shape)


@rule("reshape", example="(x: f32[n, 4]) { a = reduce_sum(x, axes=(1,)); y = reshape(a, shape=(n, 1)) }")
def merge_reshape_into_reduction(graph: Neighbourhood, node: Node) -> Answer:
    """A reshape that only drops or restores the reduced axes becomes the reduction's `keepdims`."""
    if isinstance(inner := made_only_for(graph, node.inputs[0], *REDUCTIONS, "argmax", "argmin"), Declined):
        return inner
    axes, keepdims = inner.attrs.get("axes", (inner.attrs.get("axis"),)), not inner.attrs["keepdims"]
    shape = [1 if i in axes else n for i, n in enumerate(inner.inputs[0].shape) if keepdims or i not in axes]
    if len(shape) != node.output.rank or not all(map(same, shape, node.output.shape)):
        return Declined(f"it does more than drop or restore axes {list(axes)}")
    return inner.replace(keepdims=keepdims)
