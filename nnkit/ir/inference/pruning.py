"""Dropping the nodes that lowering left without a reader."""

from __future__ import annotations

import dataclasses

from nnkit.ir.graph import Graph


def without_unread_sequences(graph: Graph) -> Graph:
    """A sequence needs no node if all its readers were lowered to read its elements."""
    if not any(value.sequence for node in graph.nodes for value in node.outputs):
        return graph
    read, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not all(value.sequence and value not in read for value in node.outputs):
            read.update(node.inputs)
            kept.append(node)
    return dataclasses.replace(graph, nodes=tuple(reversed(kept)))
