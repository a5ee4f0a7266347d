"""Two ops of one kind in a row, which one can do."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from nnkit.ir import DType, Node, emit, is_float, is_integer
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.matching import made_by, made_only_for
from nnkit.shapes import Size, at_least, known, same, same_shape, slice_span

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


def spans(node: Node) -> dict[int, tuple[Any, Any, int]]:
    """A slice's start, stop and step by axis."""
    columns = (node.attrs[key] for key in ("axes", "starts", "stops", "steps"))
    return {axis: (start, stop, step) for axis, start, stop, step in zip(*columns, strict=True)}


def sliced(x: Any, by_axis: dict[int, tuple[Any, Any, int]]) -> Any:
    if not by_axis:
        return x
    axes = sorted(by_axis)
    starts, stops, steps = zip(*(by_axis[axis] for axis in axes), strict=True)
    return emit("slice", x, axes=axes, starts=starts, stops=stops, steps=steps)


@rule(
    "slice",
    example="""(x: f32[n, 8]) { a = slice(x, axes=(1,), starts=(2,), stops=(7,), steps=(1,))
        y = slice(a, axes=(1,), starts=(1,), stops=(None,), steps=(2,)) }""",
)
def merge_slices(graph: Neighbourhood, node: Node) -> Answer:
    """A slice of a slice is one slice."""
    if isinstance(inner := made_by(graph, node.inputs[0], "slice"), Declined):
        return inner
    (x,), merged = inner.inputs, spans(inner)
    for axis, span in spans(node).items():
        if axis in merged:
            size = x.shape[axis]
            if not all(isinstance(n, int | None) for n in (size, *merged[axis], *span)):
                return Declined(f"both cut axis {axis} of {x!r}, at places that depend on the sizes")
            kept = range(size)[slice(*merged[axis])][slice(*span)]
            span = (kept.start, kept.stop if kept.stop >= 0 else None, kept.step) if kept else (0, 0, 1)
        merged[axis] = span
    return sliced(x, merged)


@rule(
    "slice",
    example="""(a: f32[n, 2], b: f32[n, 3]) { c = concat(a, b, axis=1)
        y = slice(c, axes=(1,), starts=(2,), stops=(4,), steps=(1,)) }""",
)
def slice_from_part(graph: Neighbourhood, node: Node) -> Answer:
    """A slice that lies within one part of a concat, or within what was padded, reads that directly."""
    if isinstance(inner := made_by(graph, node.inputs[0], "concat", "pad"), Declined):
        return inner
    options: list[tuple[Any, dict[int, Size]]] = []  # a part, and where it starts on each axis that grew
    if inner.op == "pad":
        starts = {axis: pad[0] for axis, pad in enumerate(inner.attrs["pads"]) if pad != (0, 0)}
        options.append((inner.inputs[0], starts))
    else:
        start: Size = 0
        for part in inner.inputs:
            options.append((part, {inner.attrs["axis"]: start}))
            start += part.shape[inner.attrs["axis"]]
    for part, starts in options:
        by_axis = spans(node)
        for axis, start in starts.items():
            span = by_axis.get(axis, (None, None, 1))
            first, count = slice_span(inner.output.shape[axis], *span)
            first, stop = first - start, first - start + count
            if span[2] != 1 or not (known(at_least(first, 0)) and known(at_least(part.shape[axis], stop))):
                break
            by_axis[axis] = first, stop, 1
        else:
            return sliced(part, by_axis)
    return Declined(f"it is not certain to lie within one input of {inner.name!r}")


@rule(
    "concat",
    example="(a: f32[2], b: f32[3], c: f32[n]) { inner = concat(a, b, axis=0); y = concat(inner, c, axis=0) }",
)
def merge_concats(graph: Neighbourhood, node: Node) -> Answer:
    """A concat takes in the parts of a concat along the same axis, and rejoins what a split cut up."""
    axis, parts, place = node.attrs["axis"], [], 0
    while place < len(node.inputs):
        part, inner = node.inputs[place], graph.producer(node.inputs[place])
        along = inner and inner.op in ("concat", "split") and inner.attrs["axis"] == axis
        if (
            inner
            and along
            and inner.op == "split"
            and node.inputs[place:][: len(inner.outputs)] == inner.outputs
        ):
            parts, place = [*parts, inner.inputs[0]], place + len(inner.outputs)
            continue
        opens = inner and along and inner.op == "concat" and len(inner.inputs) < _MOST_PARTS
        parts += inner.inputs if inner and opens and graph.uses(part) == 1 else [part]
        place += 1
    if tuple(parts) == node.inputs:
        return Declined(f"no part is a concat of its own along axis {axis}, or a whole split")
    return build.concat(parts, axis)


_MOST_PARTS = 64  # a long chain of concats would otherwise be copied once per link


@rule(
    "split",
    example="""(a: f32[n, 2], b: f32[n, 3]) { c = concat(a, b, axis=1); p, q = split(c, axis=1, sizes=(2, 3))
        y = exp(q) }""",
)
def cancel_split_of_concat(graph: Neighbourhood, node: Node) -> Answer:
    """A split at the seams of a concat gives back the parts."""
    if isinstance(inner := made_by(graph, node.inputs[0], "concat"), Declined):
        return inner
    sizes = [part.shape[inner.attrs["axis"]] for part in inner.inputs]
    if inner.attrs["axis"] != node.attrs["axis"] or not same_shape(sizes, node.attrs["sizes"]):
        return Declined(f"it does not cut where {inner.name!r} joined")
    return inner.inputs[: len(node.outputs)]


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
