"""Constant scales and shifts, folded into the weights of the layer before them."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.ir import Array, Node, Value, is_float
from nnkit.ops import build
from nnkit.ops.windows import FIRST
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.matching import freed_bytes, made_only_for, per_channel, with_constant

rule = family("affine")
_LAYERS = ("conv", "conv_transpose", "linear")
_CONV = "w: f32[4, 3, 3] = const; a = conv(x, w, strides=(1,), pads=((0, 0),), dilations=(1,))"


@rule(
    "batch_norm",
    example=f"""(x: f32[n, 3, 8]) {{ {_CONV}; gain: f32[4] = const; shift: f32[4] = const
        mean: f32[4] = const; variance: f32[4] = const [1, 2, 3, 4]
        y = batch_norm(a, gain, shift, mean, variance, axis=1) }}""",
)
def fold_batch_norm(graph: Neighbourhood, node: Node) -> Answer:
    """BatchNorm becomes part of the weights and bias of a conv, transposed conv or linear."""
    x, *vectors = node.inputs
    if isinstance(layer := _open_layer(graph, x), Declined):
        return layer
    if node.attrs["axis"] != _channel_axis(layer):
        return Declined(f"axis {node.attrs['axis']} is not the channel axis of {layer.name!r}")
    if computed := [vector for vector in vectors if not vector.is_constant]:
        return Declined(f"{computed[0].name!r} is not a constant")
    gain, shift, mean, variance = (vector.data.astype(np.float64) for vector in vectors)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.attrs["epsilon"])
        return _rescaled(graph, layer, scale, shift - mean * scale)


def _open_layer(graph: Neighbourhood, x: Value) -> Node | Declined:
    """The layer that makes `x`, if its result may change."""
    layer = made_only_for(graph, x, *_LAYERS)
    if isinstance(layer, Declined):
        return layer
    if layer.attrs["activation"]:
        return Declined(f"{layer.name!r} ends in {layer.attrs['activation']}")
    if not is_float(x.dtype):
        return Declined(f"{x!r} does not hold floats")
    if not isinstance(x.shape[_channel_axis(layer)], int):
        return Declined(f"{x!r} has no fixed number of channels")
    if len(layer.inputs) > 2 and not layer.inputs[2].is_constant:
        return Declined(f"the bias {layer.inputs[2].name!r} is not a constant")
    return layer


def _channel_axis(layer: Node) -> int:
    return 1 if layer.attrs.get("layout") == FIRST else layer.output.rank - 1


def _rescaled(graph: Neighbourhood, layer: Node, scale: Array | None, shift: Array) -> Answer:
    """`layer * scale + shift` as one layer. Both hold a number per output channel."""
    x, weights, *bias = layer.inputs
    if not np.isfinite(shift).all() or (scale is not None and not np.isfinite(scale).all()):
        return Declined("the scale or shift holds NaN or infinity")
    if scale is not None and not weights.is_constant:
        return Declined(f"the weights {weights.name!r} are not a constant")
    if scale is not None and not graph.may_grow(weights.data.nbytes - freed_bytes(graph, weights)):
        return Declined(f"{weights!r} is shared, and too large to copy")
    try:
        with np.errstate(over="raise", under="raise" if x.dtype == np.float16 else "ignore"):
            if scale is not None:
                weights = build.constant(_scaled(layer, scale), x.dtype, f"{weights.name}/scaled")
            if bias:
                shift = shift + bias[0].data.astype(np.float64) * (1 if scale is None else scale)
            if bias or shift.any():
                bias = [build.constant(shift, x.dtype, f"{layer.name}/bias")]
    except FloatingPointError:
        return Declined(f"the new weights of {layer.name!r} would not fit in {x.dtype}")
    return layer.replace(x, weights, *bias)  # type: ignore[no-any-return]


def _scaled(layer: Node, scale: Array) -> Any:
    """The layer's weights, each times the scale of the output channel that it feeds."""
    weights, first = layer.inputs[1].data, layer.attrs.get("layout") == FIRST
    scale = scale.astype(np.promote_types(weights.dtype, np.float32))
    if layer.op == "conv_transpose":  # a group's input channels each feed all of the group's outputs
        groups = layer.attrs["groups"]
        scale = np.repeat(scale.reshape(groups, -1), weights.shape[0 if first else -1] // groups, axis=0)
        scale = scale if first else scale.T
    return weights * (scale.reshape(scale.shape + (1,) * (weights.ndim - scale.ndim)) if first else scale)
