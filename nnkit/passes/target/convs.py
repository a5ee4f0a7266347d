"""Convolutions as the things that XLA does well on a CPU: matrix products and fused multiply-adds.

Each rule first checks that it may apply, and then that it pays. A `forced` rule skips the second
check: tuning measures that instead.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from nnkit.ir import Node, Value, emit, is_float
from nnkit.ops import build
from nnkit.ops.activations import emit_activation
from nnkit.ops.windows import LAST, taps
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.shapes import Pads, ceil_div, product

T = TypeVar("T")
rule = family("target")

_MOST_TAPS = 49  # XLA's compile time grows with each
_FEW_CELLS = 100


def example(x: str, w: str, op: str = "conv", strides: str = "(1, 1)", pad: int = 1, groups: int = 1) -> str:
    attrs = f"strides={strides}, pads=(({pad}, {pad}), ({pad}, {pad})), dilations=(1, 1), groups={groups}"
    return f'(x: f32[{x}]) {{ w: f32[{w}] = const; y = {op}(x, w, {attrs}, layout="channels_last") }}'


def misfit(conv: Node, grouped: bool = False) -> Declined | None:
    """Why none of these rules can take a conv."""
    w = conv.inputs[1]
    if conv.attrs["layout"] != LAST:
        return Declined("the channels are not last")
    if not w.has_fixed_shape or not w.size:
        return Declined(f"the filter {w!r} is empty or varies in size")
    if conv.attrs["groups"] != 1 and not grouped:
        return Declined(f"it has {conv.attrs['groups']} groups")
    return None


def padded(x: Value, pads: Pads) -> Value:
    return emit("pad", x, pads=((0, 0), *pads, (0, 0))) if any(map(any, pads)) else x


def finished(y: Value, conv: Node) -> Value:
    """With the conv's bias and activation."""
    return emit_activation(y + conv.inputs[2] if len(conv.inputs) > 2 else y, conv.attrs["activation"])


def views(x: Value, node: Node, window: Sequence[int]) -> list[Value]:
    """What each cell of a node's window sees of its padded input, at the output's spatial size."""
    counts, axes, seen = node.output.shape[1:-1], range(1, x.rank - 1), []
    for _, spans in taps(window, counts, node.attrs["strides"], node.attrs["dilations"]):
        starts, stops, steps = zip(*((span.start, span.stop, span.step) for span in spans), strict=True)
        whole = x.shape[1:-1] == counts and not any(starts) and set(steps) == {1}
        seen.append(x if whole else emit("slice", x, axes=axes, starts=starts, stops=stops, steps=steps))
    return seen


def _views(conv: Node) -> list[Value]:
    return views(padded(conv.inputs[0], conv.attrs["pads"]), conv, conv.inputs[1].shape[:-2])


def _as_matmul(conv: Node) -> Value:
    w = conv.inputs[1]
    rows, matrix = build.concat(_views(conv), -1), build.reshape(w, (-1, w.shape[-1]))
    return emit("linear", rows, matrix, *conv.inputs[2:], activation=conv.attrs["activation"])


@rule("conv", example=example("n, 8, 8, 4", "1, 1, 4, 6", pad=0))
def pointwise_conv_as_matmul(graph: Neighbourhood, conv: Node, forced: bool = False) -> Answer:
    """A 1×1 conv is one matrix product over the pixels."""
    if (declined := misfit(conv)) is not None:
        return declined
    if product(conv.inputs[1].shape[:-2]) != 1:
        return Declined(f"the window of {conv.inputs[1]!r} has more than one cell")
    return _as_matmul(conv)


@rule("conv", example=example("n, 4, 4, 64", "3, 3, 64, 8"))
def conv_as_matmul(graph: Neighbourhood, conv: Node, forced: bool = False) -> Answer:
    """Copying each window into a row (im2col) leaves one matrix product, which wins if the copy is small."""
    if (declined := misfit(conv)) is not None:
        return declined
    w, cells = conv.inputs[1], product(conv.output.shape[1:-1])
    if not 1 < math.prod(w.shape[:-2]) <= _MOST_TAPS:
        return Declined(f"the window of {w!r} does not have from 2 to {_MOST_TAPS} cells")
    few_cells = isinstance(cells, int) and cells <= _FEW_CELLS
    if not forced and (w.shape[-2] < 64 or not (few_cells or math.prod(w.shape[:-1]) <= w.shape[-1])):
        return Declined(
            f"it pays from 64 channels up, with at most {_FEW_CELLS} output cells "
            "or windows no larger than the pixels that they make"
        )
    return _as_matmul(conv)


@rule("conv", example=example("n, 8, 8, 4", "3, 3, 1, 4", groups=4))
def depthwise_conv_as_shifts(graph: Neighbourhood, conv: Node, forced: bool = False) -> Answer:
    """A depthwise conv is a sum of shifted copies of the input, which XLA fuses into one loop."""
    if (declined := misfit(conv, grouped=True)) is not None:
        return declined
    x, w = conv.inputs[:2]
    groups, count = conv.attrs["groups"], math.prod(w.shape[:-2])
    if groups == 1 or w.shape[-2] != 1:
        return Declined(f"{w!r} is not one filter per channel")
    if count > 2 * _MOST_TAPS:
        return Declined(f"the window has {count} cells, and more than {2 * _MOST_TAPS} compile too slowly")
    if is_float(x.dtype) and x.dtype.itemsize < 4:
        return Declined(f"a running sum in {x.dtype} would lose precision")
    seen, rows = _views(conv), build.reshape(w, (count, w.shape[-1]))
    if w.shape[-1] != groups:  # several filters per channel
        stretched = (*conv.output.shape[:-1], groups, w.shape[-1] // groups)
        seen = [
            build.reshape(build.broadcast(build.unsqueeze(v, -1), stretched), conv.output.shape) for v in seen
        ]
    weights = emit("split", rows, axis=0, sizes=(1,) * count)
    return finished(functools.reduce(operator.add, map(operator.mul, seen, weights)), conv)


@rule(
    "conv",
    example="(x: f32[1, n, 4]) { w: f32[3, 4, 6] = const; "
    'y = conv(x, w, strides=(1,), pads=((1, 1),), dilations=(1,), layout="channels_last") }',
)
def conv_1d_as_2d(graph: Neighbourhood, conv: Node, forced: bool = False) -> Answer:
    """A signal is an image of one row, and only for images does XLA have its fast kernels."""
    if (declined := misfit(conv)) is not None:
        return declined
    (x, w, *bias), attrs = conv.inputs, conv.attrs
    if x.rank != 3:
        return Declined(f"it runs along {x.rank - 2} axes")
    y = conv.replace(
        build.unsqueeze(x, 1),
        build.unsqueeze(w, 0),
        *bias,
        strides=(1, *attrs["strides"]),
        pads=((0, 0), *attrs["pads"]),
        dilations=(1, *attrs["dilations"]),
    )
    return build.reshape(y, conv.output.shape)


@rule("conv_transpose", example=example("n, 4, 4, 3", "4, 4, 2, 3", "conv_transpose", strides="(2, 2)"))
def transposed_conv_as_conv(graph: Neighbourhood, conv: Node, forced: bool = False) -> Answer:
    """Each phase of a transposed conv's output is a small plain conv, so no zeros need be multiplied."""
    if (declined := misfit(conv)) is not None:
        return declined
    (x, w), strides, count = conv.inputs[:2], conv.attrs["strides"], len(conv.attrs["strides"])
    if set(conv.attrs["dilations"]) != {1}:
        return Declined("the filter is dilated")
    *window, made, taken = w.shape
    reach = [ceil_div(size, stride) for size, stride in zip(window, strides, strict=True)]
    if any(size % stride for size, stride in zip(window, strides, strict=True)):
        return Declined("the phases differ in size, and zeros that filled them up would spread a NaN")
    if set(reach) != {1} and not (w.is_constant and np.isfinite(w.data).all()):
        return Declined(f"{w.name!r} may not be finite, and would then make NaN of the padding")
    # Filter cell `tap * stride + phase` carries input `i` to output `(i + tap) * stride + phase`.
    w = build.reshape(w, (*_interleaved(reach, strides), made, taken))
    w = build.transpose(w, (*range(0, 2 * count, 2), 2 * count + 1, *range(1, 2 * count, 2), 2 * count))
    w = build.reshape(w, (*reach, taken, -1))
    w = emit(
        "slice", w, axes=range(count), starts=(None,) * count, stops=(None,) * count, steps=(-1,) * count
    )
    ones = (1,) * count
    y = emit("conv", x, w, strides=ones, dilations=ones, pads=[(r - 1, r - 1) for r in reach], layout=LAST)
    batch, *space, _ = y.shape
    y = build.reshape(y, (batch, *space, *strides, made))
    y = build.transpose(
        y, (0, *_interleaved(range(1, count + 1), range(count + 1, 2 * count + 1)), 2 * count + 1)
    )
    y = build.reshape(y, (batch, *map(operator.mul, space, strides), made))
    return finished(padded(y, tuple((-before, -after) for before, after in conv.attrs["pads"])), conv)


def _interleaved(first: Iterable[T], second: Iterable[T]) -> list[T]:
    return [item for pair in zip(first, second, strict=True) for item in pair]
