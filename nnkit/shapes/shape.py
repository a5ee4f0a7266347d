"""Whole shapes: broadcasting, the reshape wildcard, slices and sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from nnkit.errors import ShapeError
from nnkit.shapes.bounds import flatten
from nnkit.shapes.constraints import at_least, equal
from nnkit.shapes.dim import Size, ceil_div, function_atom, product
from nnkit.shapes.facts import known, maximum, minimum, require, require_at_least, require_equal, same

Shape: TypeAlias = "tuple[Size, ...]"
Pads: TypeAlias = "tuple[tuple[Size, Size], ...]"


def shape_text(shape: Sequence[Size] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def same_shape(a: Sequence[Size] | None, b: Sequence[Size] | None) -> bool:
    """Whether two shapes are certainly equal."""
    return a is not None and b is not None and len(a) == len(b) and all(map(same, a, b))


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting: align on the right, and stretch axes of size 1."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            rank = max(len(result), len(shape))
            left, right = ((1,) * (rank - len(s)) + tuple(s) for s in (result, shape))
            result = tuple(map(broadcast_sizes, left, right))
    return result


def broadcast_sizes(a: Size, b: Size) -> Size:
    if b == 1 or a == b:
        return a
    if a == 1:
        return b
    if same(a, b):
        return min(a, b, key=lambda size: len(str(size)))
    reason = "dims that broadcast must be equal or 1"
    for whole, other in ((a, b), (b, a)):
        if same(other, 1):
            return whole
        caps = flatten("min", [other]) - {whole}
        if whole in flatten("min", [other]) and all(known(at_least(cap, 2)) for cap in caps):
            # A table cut to length, min(n, 512), fits n only while nothing was cut off.
            require_at_least(minimum(*caps), whole, "a table that is cut to this length has no more rows")
            return whole
    parts = flatten("broadcast", [a, b])
    for whole in (a, b):
        if flatten("broadcast", [whole]) == parts:
            return whole
    require(reason, equal(a, b), equal(a, 1), equal(b, 1), got=f"they are {a} and {b}")
    for whole in sorted((a, b), key=lambda size: len(str(size))):
        if known(equal(whole, 1)) is False or same(a, b):
            return whole
    return function_atom("broadcast", parts)


def fill_wildcard(shape: Shape, target: Sequence[Size]) -> Shape:
    """The target of a reshape, with its one -1 replaced by whatever keeps the element count."""
    wildcards = [axis for axis, size in enumerate(target) if size == -1]
    if not wildcards:
        return tuple(target)
    if len(wildcards) > 1:
        raise ShapeError(f"a reshape can infer only one dim, but {shape_text(target)} has several -1")
    count, rest = product(shape), product(size for size in target if size != -1)
    for size in target:
        if size != -1:
            require_at_least(size, 1, "a reshape can infer a dim only if the others are not 0")
    require(
        "a reshape must keep the element count",
        equal(count % rest, 0),
        got=f"the {count} elements of {shape_text(shape)} do not divide into {shape_text(target)}",
    )
    return tuple(count // rest if size == -1 else size for size in target)


def require_same_shape(a: Shape, b: Shape, reason: str) -> Shape:
    if len(a) != len(b):
        raise ShapeError(f"{reason}, but they are {shape_text(a)} and {shape_text(b)}")
    return tuple(require_equal(x, y, reason) for x, y in zip(a, b, strict=True))


def slice_span(size: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, Size]:
    """The first index and the length of Python's `[start:stop:step]`.

    The first index means nothing where the length is 0.
    """
    if step > 0:
        first = 0 if start is None else maximum(_from_front(start, size), 0)
        end = size if stop is None else minimum(_from_front(stop, size), size)
        return first, maximum(ceil_div(end - first, step), 0)
    first = size - 1 if start is None else minimum(_from_front(start, size), size - 1)
    end = -1 if stop is None else maximum(_from_front(stop, size), -1)
    return first, maximum(ceil_div(first - end, -step), 0)


def _from_front(index: Size, size: Size) -> Size:
    is_negative = minimum(maximum(-index, 0), 1)
    return index + size * is_negative


def window_count(size: Size, window: Size, stride: int, dilation: int, pad: tuple[Size, Size]) -> Size:
    """How many places a sliding window takes along one axis."""
    reach, padded = (window - 1) * dilation + 1, size + pad[0] + pad[1]
    require_at_least(padded, reach, "the padded input must be at least as large as the window")
    return (padded - reach) // stride + 1


def same_pads(
    sizes: Shape, window: Shape, strides: Sequence[int], dilations: Sequence[int], odd_first: bool = False
) -> Pads:
    """The padding that gives `ceil(size / stride)` windows. An odd cell goes last, unless `odd_first`."""
    pads = []
    for size, width, stride, dilation in zip(sizes, window, strides, dilations, strict=True):
        total = maximum((ceil_div(size, stride) - 1) * stride + (width - 1) * dilation + 1 - size, 0)
        half = total // 2
        pads.append((total - half, half) if odd_first else (half, total - half))
    return tuple(pads)
