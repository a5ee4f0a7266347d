"""From the loose nodes that a reader found to a graph: wired by name, ordered, and checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnkit.errors import GraphError, LimitError, suggest
from nnkit.ir.builder import Names
from nnkit.ir.graph import Graph, in_order
from nnkit.ir.node import Node
from nnkit.ir.value import ABSENT, UNKNOWN, Value
from nnkit.limits import MAX_NODES


def untyped(name: str) -> Value:
    """A value of which a reader knows only the name."""
    return Value(name, UNKNOWN, None) if name else ABSENT


def assemble(
    name: str,
    inputs: Sequence[Value],
    constants: Sequence[Value],
    nodes: Sequence[Node],
    outputs: Sequence[str],
    **fields: Any,
) -> Graph:
    """Nodes may come in any order, and only the names of their inputs count.

    A node whose name is empty or taken gets a new one. `fields` go to the Graph.
    """
    if len(nodes) > MAX_NODES:
        raise LimitError(f"The graph has {len(nodes):,} nodes, and the limit is {MAX_NODES:,}.")
    values = {ABSENT.name: ABSENT}
    for value in (*inputs, *constants, *(value for node in nodes for value in node.outputs)):
        if value.name in values:
            raise GraphError(f"The name {value.name!r} is given to two values. Rename one of them.")
        values[value.name] = value

    def find(wanted: str, reader: str) -> Value:
        if wanted not in values:
            others = suggest(wanted, filter(None, values))
            raise GraphError(f"{reader} {wanted!r}, which no node, input or constant provides. {others}")
        return values[wanted]

    names, used = Names(node.name for node in nodes), {""}
    wired = []
    for node in nodes:
        label = names.fresh(node.name or node.op.rpartition(".")[2]) if node.name in used else node.name
        used.add(label)
        reads = [values.get(v.name) or find(v.name, f"Node {label!r} reads") for v in node.inputs]
        wired.append(node.rewired(tuple(reads), node.outputs, label))
    writers = {value.name: node for node in wired for value in node.outputs}
    ordered = in_order(wired, lambda node: [writers[v.name] for v in node.inputs if v.name in writers])
    results = tuple(find(output, "The graph returns") for output in outputs)
    return Graph(name, tuple(inputs), ordered, results, spare_constants=tuple(constants), **fields)
