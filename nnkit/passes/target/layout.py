"""Choosing the layout of convolutions and pools. The `layout` family then cancels the transposes."""

from __future__ import annotations

from nnkit.ir import Node, Value
from nnkit.ops import build
from nnkit.ops.windows import FIRST, LAST, data_perm, filter_perm
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.folding import evaluated

rule = family("target")
_WINDOWED = ("conv", "conv_transpose", "max_pool", "avg_pool")
_POOL = "window=(2, 2), strides=(2, 2), pads=((0, 0), (0, 0)), dilations=(1, 1)"


@rule(*_WINDOWED, example=f"(x: f32[n, 3, 8, 8]) {{ y = max_pool(x, {_POOL}) }}")
def channels_last(graph: Neighbourhood, node: Node) -> Answer:
    """Convolutions and pools put channels last, so that a CPU's vectors run along them."""
    return _in_layout(node, LAST)


@rule(*_WINDOWED, example=f'(x: f32[n, 8, 8, 3]) {{ y = max_pool(x, {_POOL}, layout="channels_last") }}')
def channels_first(graph: Neighbourhood, node: Node) -> Answer:
    """Convolutions and pools put channels first, for a backend that asks for it."""
    return _in_layout(node, FIRST)


@rule(
    "transpose",
    example="(x: f32[n, 600]) { w: f32[600, 600] = const; t = transpose(w, perm=(1, 0)); h = matmul(x, w); "
    "y = matmul(h, t) }",
)
def transpose_weights_once(graph: Neighbourhood, node: Node) -> Answer:
    """A transposed constant becomes a constant even if it is shared, for a backend that packs its weights."""
    return evaluated(graph, node, at_any_size=True) if node.inputs[0].is_constant else None


def _in_layout(node: Node, layout: str) -> Value | Declined:
    old = node.attrs["layout"]
    if old == layout:
        return Declined(f"the layout is already {layout}")
    x, *weights = node.inputs
    weights[:1] = [build.transpose(w, filter_perm(w.rank, layout)) for w in weights[:1]]
    y = node.replace(build.transpose(x, data_perm(x.rank, layout)), *weights, layout=layout)
    return build.transpose(y, data_perm(x.rank, old))
