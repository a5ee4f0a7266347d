"""XLA's target rules on a CPU: convs as matrix products and fused multiply-adds, which it does well.

This file needs no JAX, so that the rules' names are always known.
"""

from __future__ import annotations

import functools
import math
import operator

from nnkit.ir import Node, Value, emit, is_float
from nnkit.ops import build
from nnkit.ops.activations import emit_activation
from nnkit.ops.windows import LAST, taps
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, Rule, family
from nnkit.passes.target import layout_rules

rule = family("target")

_MOST_CELLS = 98  # of a window, since XLA's compile time grows with each


def cpu_rules() -> list[Rule]:
    return [*layout_rules(LAST), pointwise_conv_as_matmul, depthwise_conv_as_shifts, conv_1d_as_2d]


def _example(w: str, groups: int = 1) -> str:
    attrs = f"strides=(1, 1), pads=((1, 1), (1, 1)), dilations=(1, 1), groups={groups}"
    return f'(x: f32[n, 8, 8, 4]) {{ w: f32[{w}] = const; y = conv(x, w, {attrs}, layout="channels_last") }}'


@rule("conv", example=_example("1, 1, 4, 6"))
def pointwise_conv_as_matmul(graph: Neighbourhood, conv: Node) -> Answer:
    """A 1×1 conv is one matrix product over the pixels."""
    if (declined := _misfit(conv)) is not None:
        return declined
    _, w, *bias = conv.inputs
    if math.prod(w.shape[:-2]) != 1:
        return Declined(f"the window of {w!r} has more than one cell")
    (pixels,) = _shifted_inputs(conv)
    return emit("linear", pixels, build.reshape(w, w.shape[-2:]), *bias, activation=conv.attrs["activation"])


@rule("conv", example=_example("3, 3, 1, 4", groups=4))
def depthwise_conv_as_shifts(graph: Neighbourhood, conv: Node) -> Answer:
    """A depthwise conv is a sum of shifted copies of the input, which XLA fuses into one loop."""
    if (declined := _misfit(conv, grouped=True)) is not None:
        return declined
    x, w, *bias = conv.inputs
    groups, count = conv.attrs["groups"], math.prod(w.shape[:-2])
    if groups == 1 or w.shape[-2] != 1:
        return Declined(f"{w!r} is not one filter per channel")
    if count > _MOST_CELLS:
        return Declined(f"the window has {count} cells, and more than {_MOST_CELLS} compile too slowly")
    if is_float(x.dtype) and x.dtype.itemsize < 4:
        return Declined(f"a running sum in {x.dtype} would lose precision")
    seen, rows = _shifted_inputs(conv), build.reshape(w, (count, w.shape[-1]))
    if w.shape[-1] != groups:  # several filters per channel
        stretched = (*conv.output.shape[:-1], groups, w.shape[-1] // groups)
        seen = [
            build.reshape(build.broadcast(build.unsqueeze(v, -1), stretched), conv.output.shape) for v in seen
        ]
    weights = emit("split", rows, axis=0, sizes=(1,) * count)
    y = functools.reduce(operator.add, [*map(operator.mul, seen, weights), *bias])
    return emit_activation(y, conv.attrs["activation"])


@rule(
    "conv",
    example="(x: f32[1, n, 4]) { w: f32[3, 4, 6] = const; "
    'y = conv(x, w, strides=(1,), pads=((1, 1),), dilations=(1,), layout="channels_last") }',
)
def conv_1d_as_2d(graph: Neighbourhood, conv: Node) -> Answer:
    """A signal is an image of one row, and only for images does XLA have its fast kernels."""
    if (declined := _misfit(conv)) is not None:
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


def _misfit(conv: Node, grouped: bool = False) -> Declined | None:
    """Why none of these rules can take a conv."""
    w = conv.inputs[1]
    if conv.attrs["layout"] != LAST:
        return Declined("the channels are not last")
    if not w.has_fixed_shape or not w.size:
        return Declined(f"the filter {w!r} is empty or varies in size")
    if conv.attrs["groups"] != 1 and not grouped:
        return Declined(f"it has {conv.attrs['groups']} groups")
    return None


def _shifted_inputs(conv: Node) -> list[Value]:
    """What each cell of the window sees of the padded input, at the output's spatial size."""
    (x, w), attrs = conv.inputs[:2], conv.attrs
    if any(map(any, attrs["pads"])):
        x = emit("pad", x, pads=((0, 0), *attrs["pads"], (0, 0)))
    counts, axes, seen = conv.output.shape[1:-1], range(1, x.rank - 1), []
    for _, spans in taps(w.shape[:-2], counts, attrs["strides"], attrs["dilations"]):
        starts, stops, steps = zip(*((span.start, span.stop, span.step) for span in spans), strict=True)
        whole = x.shape[1:-1] == counts and not any(starts) and set(steps) == {1}
        seen.append(x if whole else emit("slice", x, axes=axes, starts=starts, stops=stops, steps=steps))
    return seen
