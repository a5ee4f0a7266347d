"""Slices, splits and concats that undo or repeat one another."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, TypeAlias

from nnkit.ir import Node, Value, emit
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.matching import made_by, read_by
from nnkit.shapes import Size, at_least, known, maximum, minimum, same, same_shape, slice_span

Spans: TypeAlias = dict[int, tuple[Any, Any, int]]

rule = family("chains")
_MOST_PARTS = 64  # a long chain of concats would otherwise be copied once per link


def spans(node: Node) -> Spans:
    """A slice's start, stop and step by axis."""
    columns = (node.attrs[key] for key in ("axes", "starts", "stops", "steps"))
    return {axis: (start, stop, step) for axis, start, stop, step in zip(*columns, strict=True)}


def sliced(x: Value, by_axis: Spans) -> Any:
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
def slice_before_joining(graph: Neighbourhood, node: Node) -> Answer:
    """A slice of a concat, pad or broadcast reads only the inputs that it needs."""
    if isinstance(inner := made_by(graph, node.inputs[0], "concat", "pad", "broadcast"), Declined):
        return inner
    by_axis, x = spans(node), inner.inputs[0]
    if inner.op == "concat":
        return _slice_of_concat(graph, inner, by_axis)
    if inner.op == "broadcast":
        if graph.uses(inner.output) > 1:
            return Declined(f"{inner.output.name!r} has other readers")
        added, whole = node.output.rank - x.rank, inner.output.shape
        if not all(size == 1 or same(size, whole[axis + added]) for axis, size in enumerate(x.shape)):
            return Declined(f"whether {x!r} is stretched depends on the sizes")
        real = {a - added: span for a, span in by_axis.items() if a >= added and x.shape[a - added] != 1}
        return build.broadcast(sliced(x, real), node.output.shape)
    for axis, (before, after) in enumerate(inner.attrs["pads"]):
        if (before, after) != (0, 0):
            first, stop = _extent(inner.output, axis, by_axis) or (-1, 0)
            if (
                not _ordered(0, first)
                or not _ordered(0, first - before)
                or not _ordered(stop - before, x.shape[axis])
            ):
                return Declined(f"it may read cells that {inner.name!r} added on axis {axis}")
            by_axis[axis] = first - before, stop - before, 1
    return sliced(x, by_axis)


def _extent(x: Value, axis: int, by_axis: Spans) -> tuple[Size, Size] | None:
    """Where a slice starts and stops along an axis, counted from the front, if it skips nothing."""
    span = by_axis.get(axis, (None, None, 1))
    first, count = slice_span(x.shape[axis], *span)
    return (first, first + count) if span[2] == 1 else None


def _ordered(*sizes: Size) -> bool:
    return all(known(at_least(b, a)) for a, b in pairwise(sizes))


def _slice_of_concat(graph: Neighbourhood, concat: Node, by_axis: Spans) -> Answer:
    axis = concat.attrs["axis"]
    if not (extent := _extent(concat.output, axis, by_axis)):
        return Declined(f"it steps along axis {axis}, on which {concat.name!r} joins")
    (first, stop), pieces, cuts = extent, [], 0
    for part in concat.inputs:
        size = part.shape[axis]
        if not (_ordered(size, first) or _ordered(stop, 0)):
            span = maximum(first, 0), minimum(stop, size)
            if not _ordered(0, *span, size):
                return Declined(f"how much of {part!r} it reads depends on the sizes")
            own = {a: s for a, s in by_axis.items() if a != axis}
            own |= {} if same_shape(span, (0, size)) else {axis: (*span, 1)}
            pieces.append((part, own))
            cuts += bool(own)
        first, stop = first - size, stop - size
    if not pieces or (len(pieces) > 1 and (cuts > 1 or graph.uses(concat.output) > 1)):
        return Declined(f"it reads from {len(pieces)} inputs of {concat.name!r}, so nothing would be saved")
    return build.concat([sliced(part, own) for part, own in pieces], axis)


@rule(
    "slice",
    example="""(x: f32[n, 6]) { a = slice(x, axes=(1,), starts=(0,), stops=(2,), steps=(1,))
        b = slice(x, axes=(1,), starts=(2,), stops=(None,), steps=(1,)); return a, b }""",
)
def slices_as_split(graph: Neighbourhood, node: Node) -> Answer:
    """Slices that cut a whole axis into parts become one split."""
    (x,), axes = node.inputs, node.attrs["axes"]
    if len(axes) != 1 or not isinstance(x.shape[axes[0]], int) or not (own := _fixed_extent(node)):
        return Declined("it does not cut one fixed axis at fixed places")
    if own[0] != 0:
        return None  # the first part answers for all
    siblings = [other for other in read_by(graph, x, "slice") if other.attrs["axes"] == axes]
    by_start = {extent[0]: (extent[1], n) for n in (*siblings, node) if (extent := _fixed_extent(n))}
    parts, stop = [], 0
    while stop in by_start:
        stop, part = by_start[stop]
        parts.append(part.output)
    if len(parts) < 2 or stop != x.shape[axes[0]]:
        return Declined(f"no slice of {x.name!r} goes on from {stop} along axis {axes[0]}")
    sizes = [part.shape[axes[0]] for part in parts]
    return dict(zip(parts, emit("split", x, axis=axes[0], sizes=sizes), strict=True))


def _fixed_extent(node: Node) -> tuple[int, int] | None:
    first, stop = _extent(node.inputs[0], node.attrs["axes"][0], spans(node)) or (0, 0)
    return (first, stop) if isinstance(first, int) and isinstance(stop, int) and first < stop else None


@rule(
    "concat",
    example="(a: f32[2], b: f32[3], c: f32[n]) { ab = concat(a, b, axis=0); y = concat(ab, c, axis=0) }",
)
def merge_concats(graph: Neighbourhood, node: Node) -> Answer:
    """A concat takes in the parts of a concat along the same axis, and rejoins what a split cut up."""
    parts: list[Value] = []
    axis, place = node.attrs["axis"], 0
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
