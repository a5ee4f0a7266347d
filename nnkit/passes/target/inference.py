"""What only training needs, and a program can do without."""

from __future__ import annotations

from nnkit.ir import Node
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, family

rule = family("target")


@rule("stop_gradient", example="(x: f32[4]) { a = stop_gradient(x); y = exp(a) }")
def remove_stop_gradient(graph: Neighbourhood, node: Node) -> Answer:
    """A program has no derivatives, so the node would only hide a pattern from other rules."""
    return node.inputs[0]
