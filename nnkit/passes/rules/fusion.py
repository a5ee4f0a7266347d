"""Padding and activations, taken into the conv, pool or linear beside them."""

from __future__ import annotations

from typing import Any

from nnkit.ir import Node, emit, is_float
from nnkit.ops.activations import ACTIVATIONS
from nnkit.ops.reductions import lowest_value
from nnkit.ops.windows import split_layout
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.matching import made_by, made_only_for
from nnkit.shapes import at_least, known

rule = family("fusion")


@rule(
    "conv", "max_pool", "avg_pool",
    example="""(x: f32[n, 3, 8]) { w: f32[4, 3, 3] = const; p = pad(x, pads=((0, 0), (0, 0), (1, 1)))
        y = conv(p, w, strides=(1,), pads=((0, 0),), dilations=(1,)) }""",
)  # fmt: skip
def fuse_pad(graph: Neighbourhood, node: Node) -> Answer:
    """A pad that fills as a conv or pool would becomes that op's own padding."""
    if isinstance(pad := made_by(graph, node.inputs[0], "pad"), Declined):
        return pad
    (x,), fill = pad.inputs, pad.attrs["value"]
    neutral = lowest_value(x.dtype) if node.op == "max_pool" else 0
    below_all = node.op == "max_pool" and fill <= 0 and made_by(graph, x, "relu") and _never_empty(node, x)
    if pad.attrs["mode"] != "constant" or not (fill == neutral or below_all):
        return Declined(f"{pad.name!r} does not fill with {neutral}, as the padding of {node.op} does")
    batch, channels, extra = split_layout(pad.attrs["pads"], node.attrs["layout"])
    if batch != (0, 0) or channels != (0, 0):
        return Declined(f"{pad.name!r} pads the batch or channel axis")
    if not all(isinstance(n, int) and n >= 0 for pair in (*extra, *node.attrs["pads"]) for n in pair):
        return Declined(f"{pad.name!r} crops, or the padding depends on the sizes")
    pads = [(a + c, b + d) for (a, b), (c, d) in zip(node.attrs["pads"], extra, strict=True)]
    changes: dict[str, Any] = {"pads": pads}
    if node.op != "conv" and any(max(pair) >= n for pair, n in zip(pads, node.attrs["window"], strict=True)):
        return Declined(f"with {pad.name!r}, a window could hold nothing but padding")
    if node.op == "avg_pool":
        if any(map(any, node.attrs["pads"])) and node.attrs["counted_pads"] != node.attrs["pads"]:
            return Declined(f"the zeros of {pad.name!r} count in the average, and the pool's own do not")
        changes["counted_pads"] = pads
    return node.replace(x, *node.inputs[1:], **changes)


def _never_empty(pool: Node, x: Any) -> bool:
    """Whether each window meets the data, given pads that are smaller than the window."""
    space = split_layout(x.shape, pool.attrs["layout"])[2]
    return set(pool.attrs["dilations"]) == {1} and all(known(at_least(size, 1)) for size in space)


@rule(
    *dict.fromkeys(op for op, _ in ACTIVATIONS.values()),
    example="(x: f32[n, 3]) { w: f32[3, 4] = const; a = linear(x, w); y = relu(a) }",
)
def fuse_activation(graph: Neighbourhood, node: Node) -> Answer:
    """An activation becomes an attribute of the conv, transposed conv or linear before it."""
    layer = made_only_for(graph, node.inputs[0], "conv", "conv_transpose", "linear", "matmul")
    if isinstance(layer, Declined):
        return layer
    name = next((name for name, form in ACTIVATIONS.items() if form == (node.op, node.attrs)), None)
    if name is None or not is_float(node.output.dtype):
        return Declined(f"a layer can end only in {', '.join(ACTIVATIONS)}, on floats")
    if layer.attrs.get("activation"):
        return Declined(f"{layer.name!r} already ends in {layer.attrs['activation']}")
    if layer.op != "matmul":
        return layer.replace(activation=name)
    if layer.inputs[1].rank != 2:
        return Declined(f"{layer.inputs[1]!r} is not one matrix")
    return emit("linear", *layer.inputs, activation=name)
