"""The part of a graph that one runner gets."""

from __future__ import annotations

from collections.abc import Sequence

from nnkit.ir import Graph, Node


def piece_of(graph: Graph, nodes: Sequence[Node], name: str, every_output: bool = False) -> Graph:
    """Some nodes as a graph, whose ends are the values that cross its border."""
    members, written = set(nodes), [value for node in nodes for value in node.outputs]
    inside = set(written)
    inputs = {v: None for node in nodes for v in node.inputs if not v.is_constant and v not in inside}
    if not every_output:
        returned = set(graph.outputs)
        written = [v for v in written if v in returned or not members.issuperset(graph.consumers(v))]
    return Graph(name, tuple(inputs), tuple(nodes), tuple(written))


def alone(node: Node) -> Graph:
    inputs = {value.name: value for value in node.inputs if not value.is_constant}
    return Graph(node.name, tuple(inputs.values()), (node,), node.outputs)
