"""Which nodes would give other results on a device that takes subnormal floats to be 0.

The usual case is a guard such as `log(x + 1e-38)`. The node that adds it is at risk, and so is each node
that the tiny number then passes through. Subnormals that decay left among ordinary weights are not: they
vanish in the layer's sums on any device.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from nnkit.ir import DTYPES, Array, DType, Graph, Node, Trait, Value, has_trait

_FLUSHED = (DTYPES["f32"], DTYPES["f64"], DTYPES["bf16"])  # a float16's subnormals are computed as float32
_KEEPING_TRAITS = Trait.MOVES | Trait.PICKS | Trait.REDUCES | Trait.CONTROL
_KEEPING_OPS = frozenset({
    "abs", "add", "asin", "asinh", "atan", "atanh", "cast", "clip", "dequantize", "div", "erf", "expm1",
    "leaky_relu", "log1p", "maximum", "minimum", "mod", "mul", "neg", "relu", "rem", "sin", "sinh",
    "sub", "tan", "tanh", "where",
})  # fmt: skip
"""Their result can be as tiny as an input."""
_MAGNIFYING_OPS = frozenset({
    "argmax", "argmin", "ceil", "cond", "div", "equal", "floor", "less", "less_equal", "log", "loop",
    "nonzero", "pow", "rsqrt", "scan", "sign", "sqrt", "top_k",
})  # fmt: skip
"""They tell a tiny input from 0."""
_HUGE = 1e20  # a factor from which a subnormal starts to show beside ordinary numbers


def at_risk(graph: Graph) -> dict[str, str]:
    """By node name: the constant or attribute whose subnormal number that node would lose."""
    telling = _telling(graph)
    tiny: dict[Value, tuple[str, bool]] = {}  # where the number is from, and whether it stands alone there
    found = {}
    for node in graph.nodes:
        matters = _magnifies(node) or (_keeps(node) and not telling.isdisjoint(node.outputs))
        sources = [
            *(tiny[value] for value in node.inputs if value in tiny),
            *((repr(v.name), True) for v in node.inputs if v.is_constant and _all_tiny(v.data)),
            *((repr(v.name), False) for v in node.inputs if v.is_constant and matters and _any_tiny(v.data)),
            *((f"the {key} of {node.name!r}", True) for key in _tiny_attributes(node)),
            *((source, True) for subgraph in node.subgraphs for source in at_risk(subgraph).values()),
        ]
        if source := next((source for source in sources if matters or source[1]), None):
            if not has_trait(node, Trait.MOVES | Trait.PICKS | Trait.OPAQUE) or "combine" in node.attrs:
                found[node.name] = source[0]
            if _keeps(node):
                tiny.update((value, source) for value in node.outputs if value.dtype in _FLUSHED)
    return found


def _telling(graph: Graph) -> set[Value]:
    """The values in which a tiny number would show in the end."""
    values = set(graph.outputs)
    for node in reversed(graph.nodes):
        if _magnifies(node) or (_keeps(node) and not values.isdisjoint(node.outputs)):
            values.update(node.inputs)
    return values


def _magnifies(node: Node) -> bool:
    if node.op == "mul":
        return any(v.is_constant and v.dtype in _FLUSHED and (abs(v.data) > _HUGE).any() for v in node.inputs)
    return node.op in _MAGNIFYING_OPS or (node.op == "cast" and node.output.dtype == bool)


def _keeps(node: Node) -> bool:
    if node.op in ("add", "sub") and any(v.is_constant and _none_small(v.data) for v in node.inputs):
        return False
    return node.op in _KEEPING_OPS or has_trait(node, _KEEPING_TRAITS)


def _tiny_attributes(node: Node) -> list[str]:
    dtype = node.inputs[0].dtype if node.inputs else None
    if dtype is None or dtype not in _FLUSHED:
        return []
    least = _least_normal(dtype)
    return [key for key, item in node.attrs.items() if isinstance(item, float) and 0 < abs(item) < least]


def _least_normal(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


def _small(data: Array) -> Array:
    return np.abs(data) < _least_normal(data.dtype)


def _none_small(data: Array) -> bool:
    return data.dtype in _FLUSHED and not _small(data).any()


def _any_tiny(data: Array) -> bool:
    return data.dtype in _FLUSHED and bool(data[_small(data)].any())


def _all_tiny(data: Array) -> bool:
    """Zeros aside. A glance at a few elements spares reading most weights."""
    return data.dtype in _FLUSHED and bool(_small(data.flat[:16]).all() and _small(data).all() and data.any())
