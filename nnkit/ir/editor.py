"""A working copy of a graph, on which one edit costs as much as it changes.

Whoever changes a graph asks for a `plan`, may look at it or show it to a veto, and then has it applied.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from nnkit.ir.graph import Graph, in_order
from nnkit.ir.node import Node
from nnkit.ir.node_table import NodeTable
from nnkit.ir.value import Value


class Edit(NamedTuple):
    """One change, worked out in full but not yet made. New nodes go where the `root` stood."""

    root: str
    leaving: Sequence[Node]
    coming: Sequence[Node]
    forwarded: Mapping[str, Value]  # values whose readers are sent to another value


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
        self._constrained = {(name,) for constraint in graph.raw_constraints for name in constraint.symbols}
        for position, node in enumerate(graph.nodes):
            self._insert(node, position)
        self._changed.clear()

    def take_changes(self) -> Changes:
        """What the edits since the last call have touched."""
        nodes = [self.nodes[name] for name in dict.fromkeys(self._changed) if name in self.nodes]
        read = [*self._released, *(key for node in nodes for key in self._reads(node))]
        self._changed, self._released = [], []
        return Changes(nodes, [key for node in nodes for key in _writes(node)], read)

    def is_dead(self, node: Node, gained: Mapping[object, int] = MappingProxyType({})) -> bool:
        """`gained` counts the readers that an edit would add, or take away."""
        return not any(
            len(self.readers.get(key, ())) + gained.get(key, 0)
            or key in self.outputs
            or key in self._constrained
            for key in _writes(node)
        )

    def plan(
        self, root: str, replaced: Iterable[str], added: Sequence[Node], forwarded: Mapping[str, Value]
    ) -> Edit:
        """What it comes to if nodes give way to others, readers are forwarded, and the dead are dropped."""
        moves: dict[object, object] = {old: new.name for old, new in forwarded.items()}
        new_writers = {key: node for node in added for key in _writes(node)}
        gained: Counter[object] = Counter()
        leaving: dict[Node, None] = {}
        suspects = [self.nodes[root], *added, *filter(None, map(self._writer_of, forwarded))]

        def drop(node: Node) -> None:
            leaving[node] = None
            for key in (moves.get(key, key) for key in dict.fromkeys(self._reads(node))):
                gained[key] -= 1
                if writer := new_writers.get(key) or self._writer_of(key):
                    suspects.append(writer)

        # Count the readers that each value would gain or lose.
        for old, new in moves.items():
            gained[old] -= len(self.readers.get(old, ()))
            gained[new] += len(self.readers.get(old, ()))
        for node in added:
            gained.update(moves.get(key, key) for key in dict.fromkeys(self._reads(node)))
        for name in replaced:
            drop(self.nodes[name])
        while suspects:  # whatever is left without a reader goes too, and so on upwards
            if (node := suspects.pop()) not in leaving and self.is_dead(node, gained):
                drop(node)
        # A new node that is dead at once neither leaves nor comes.
        old_nodes = [node for node in leaving if self.nodes.get(node.name) is node]
        old_nodes.sort(key=lambda node: self.position[node.name])
        return Edit(root, old_nodes, [node for node in added if node not in leaving], forwarded)

    def apply(self, edit: Edit) -> list[Node]:
        """Returns the nodes that came, as they now read."""
        position = self.position[edit.root]
        for node in edit.leaving:
            self._remove(node.name)
        for node in edit.coming:
            self._insert(node, position)
        self._forward(edit.forwarded)
        self.outputs.update((name, new) for name, new in edit.forwarded.items() if name in self.outputs)
        return [self.nodes[node.name] for node in edit.coming]

    def relabel(self, names: Sequence[str], nodes: Sequence[Node]) -> None:
        """Swap nodes for copies that differ only in their labels, which may be their names."""
        positions = [self.position[self._remove(name).name] for name in names]
        for node, position in zip(nodes, positions, strict=True):
            self._insert(node, position)

    def freeze(self) -> Graph:
        def needs(node: Node) -> list[Node]:
            return list(filter(None, map(self._writer_of, self._reads(node))))

        nodes = in_order(sorted(self.nodes.values(), key=lambda node: self.position[node.name]), needs)
        outputs = tuple(self.outputs[value.name] for value in self.graph.outputs)
        gone = {name for name in self.graph.data_symbols if (name,) not in self.writer}
        constraints = tuple(c for c in self.graph.raw_constraints if gone.isdisjoint(c.symbols))
        problems = tuple(
            p for p in self.graph.problems if p.node in self.nodes or p.node not in self.position
        )
        return dataclasses.replace(
            self.graph,
            nodes=nodes,
            outputs=outputs,
            raw_constraints=constraints,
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

    def _writer_of(self, key: object) -> Node | None:
        return self.nodes[self.writer[key]] if key in self.writer else None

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
