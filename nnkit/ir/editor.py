"""A working copy of a graph, on which one rewrite costs as much as it changes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nnkit.ir.graph import Graph, in_order
from nnkit.ir.node import Node
from nnkit.ir.node_table import NodeTable
from nnkit.ir.value import Value


class Changes(NamedTuple):
    nodes: list[Node]  # new or rewired
    new_writer: list[object]
    new_readers: list[object]


class Editor:
    """Nodes by name, with who writes and who reads each value.

    A size that depends on data is an edge too, under the key `(symbol,)`, so that the node that finds
    it lives as long as something uses it. A constraint on it is such a use: other nodes were simplified
    on the strength of that constraint, so a run must still check it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = NodeTable()
        self.writer: dict[object, str] = {}
        self.readers: dict[object, dict[str, None]] = {}
        self.inputs = frozenset(graph.inputs)
        self.outputs = {value.name: value for value in graph.outputs}
        self.position: dict[str, int] = {}
        self._changed: list[str] = []  # the nodes that came or were rewired
        self._released: list[object] = []  # what lost a reader
        self._constrained = {(name,) for constraint in graph.requirements for name in constraint.symbols}
        for position, node in enumerate(graph.nodes):
            self._insert(node, position)
        self._changed.clear()

    def take_changes(self) -> Changes:
        """What the edits since the last call have touched."""
        nodes = [self.nodes[name] for name in dict.fromkeys(self._changed) if name in self.nodes]
        read = [*self._released, *(key for node in nodes for key in self._reads(node))]
        self._changed, self._released = [], []
        return Changes(nodes, [key for node in nodes for key in _writes(node)], read)

    def is_dead(self, node: Node) -> bool:
        return not any(
            self.readers.get(key) or key in self.outputs or key in self._constrained for key in _writes(node)
        )

    def edit(
        self, root: str, replaced: Iterable[str], added: Sequence[Node], forwarded: Mapping[str, Value]
    ) -> tuple[list[Node], list[Node]]:
        """Swap nodes for others, send readers to forwarded values, and drop whatever died.

        Returns the nodes that left and those that came.
        """
        position = self.position[root]
        removed = [self._remove(name) for name in replaced]
        for node in added:
            self._insert(node, position)
        self._forward(forwarded)
        self.outputs.update((name, value) for name, value in forwarded.items() if name in self.outputs)
        fresh = dict.fromkeys(node.name for node in added)
        suspects = [root, *fresh, *(self.writer.get(name) for name in forwarded)]
        suspects += [self.writer.get(key) for node in removed for key in self._reads(node)]
        while suspects:
            suspect = self.nodes.get(suspects.pop() or "")
            if suspect and self.is_dead(suspect):
                self._remove(suspect.name)
                suspects += [self.writer.get(key) for key in self._reads(suspect)]
                if suspect.name in fresh:
                    del fresh[suspect.name]
                else:
                    removed.append(suspect)
        removed.sort(key=lambda node: self.position[node.name])
        return removed, [self.nodes[name] for name in fresh]

    def relabel(self, names: Sequence[str], nodes: Sequence[Node]) -> None:
        """Swap nodes for copies that differ only in their labels, which may be their names."""
        positions = [self.position[self._remove(name).name] for name in names]
        for node, position in zip(nodes, positions, strict=True):
            self._insert(node, position)

    def freeze(self) -> Graph:
        def needs(node: Node) -> list[Node]:
            return [self.nodes[self.writer[key]] for key in self._reads(node) if key in self.writer]

        nodes = in_order(sorted(self.nodes.values(), key=lambda node: self.position[node.name]), needs)
        outputs = tuple(self.outputs[value.name] for value in self.graph.outputs)
        gone = {name for name in self.graph.data_symbols if (name,) not in self.writer}
        requirements = tuple(c for c in self.graph.requirements if gone.isdisjoint(c.symbols))
        problems = tuple(
            p for p in self.graph.problems if p.node in self.nodes or p.node not in self.position
        )
        return dataclasses.replace(
            self.graph,
            nodes=nodes,
            outputs=outputs,
            requirements=requirements,
            problems=problems,
            spare_constants=(),
        )

    def _forward(self, forwarded: Mapping[str, Value]) -> None:
        """Only the edges that move are touched, since a reader may have thousands of others."""
        moved = {old: self.readers[old] for old in forwarded if self.readers.get(old)}
        self.readers.update((old, {}) for old in moved)
        swaps: dict[str, dict[str, Value]] = {}
        for old, readers in moved.items():
            self.readers.setdefault(forwarded[old].name, {}).update(readers)
            for name in readers:
                swaps.setdefault(name, {})[old] = forwarded[old]
        self._released += moved
        self._changed += swaps
        for name, own in swaps.items():
            self.nodes.swap_inputs(name, own)

    def _reads(self, node: Node) -> list[object]:
        keys: list[object] = [value.name for value in node.inputs]
        if sized := self.graph.data_symbols:
            keys += [(s,) for s in sorted(node.symbols) if s in sized and s not in node.defines]
        return keys

    def _insert(self, node: Node, position: int) -> None:
        self.nodes.add(node)
        self.position[node.name] = position
        for key in _writes(node):
            self.writer[key] = node.name
        for key in self._reads(node):
            self.readers.setdefault(key, {})[node.name] = None
        self._changed.append(node.name)

    def _remove(self, name: str) -> Node:
        node = self.nodes.pop(name)
        reads = self._reads(node)
        for key in _writes(node):
            if self.writer.get(key) == name:
                del self.writer[key]
        for key in reads:
            self.readers[key].pop(name, None)
        self._released += reads
        return node


def _writes(node: Node) -> list[object]:
    return [value.name for value in node.outputs] + [(name,) for name in node.defines]
