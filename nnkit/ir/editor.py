"""A working copy of a graph, on which one rewrite costs as much as it changes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from nnkit.ir.graph import Graph, in_order
from nnkit.ir.node import Node
from nnkit.ir.value import Value


class Editor:
    """Nodes by name, with who writes and who reads each value.

    A size that depends on data is an edge too, under the key `(symbol,)`, so that the node that finds
    it lives as long as something uses it.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: dict[str, Node] = {}
        self.writer: dict[object, str] = {}
        self.readers: dict[object, dict[str, None]] = {}
        self.outputs = {value.name: value for value in graph.outputs}
        self.position: dict[str, int] = {}
        self._keys: dict[Node, list[object]] = {}
        self.changed_writers: list[object] = []  # for whoever wants to revisit what an edit touched
        self.changed_readers: list[object] = []
        self.changed_nodes: list[Node] = []
        for position, node in enumerate(graph.nodes):
            self._insert(node, position)
        self.clear_changes()

    def clear_changes(self) -> None:
        self.changed_writers, self.changed_readers, self.changed_nodes = [], [], []

    def is_dead(self, node: Node) -> bool:
        return not any(self.readers.get(key) or key in self.outputs for key in _writes(node))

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
        for name in dict.fromkeys(reader for old in forwarded for reader in self.readers.get(old, ())):
            node = self.nodes[name]
            inputs = tuple([forwarded.get(value.name, value) for value in node.inputs])
            self._remove(name)
            self._insert(node.rewired(inputs, node.outputs), self.position[name])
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

    def _reads(self, node: Node) -> list[object]:
        keys = self._keys.get(node)
        if keys is None:
            keys = self._keys[node] = [value.name for value in node.inputs]
            if sized := self.graph.data_symbols:
                keys += [(s,) for s in sorted(node.symbols) if s in sized and s not in node.defines]
        return keys

    def _insert(self, node: Node, position: int) -> None:
        self.nodes[node.name], self.position[node.name] = node, position
        reads, writes = self._reads(node), _writes(node)
        for key in writes:
            self.writer[key] = node.name
        for key in reads:
            self.readers.setdefault(key, {})[node.name] = None
        self.changed_nodes.append(node)
        self.changed_readers += reads
        self.changed_writers += writes

    def _remove(self, name: str) -> Node:
        node = self.nodes.pop(name)
        reads = self._reads(node)
        for key in _writes(node):
            if self.writer.get(key) == name:
                del self.writer[key]
        for key in reads:
            self.readers[key].pop(name, None)
        self.changed_readers += reads
        return node


def _writes(node: Node) -> list[object]:
    return [value.name for value in node.outputs] + [(name,) for name in node.defines]
