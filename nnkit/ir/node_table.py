"""An editor's nodes by name, in which changing one input costs the same however many a node has."""

from __future__ import annotations

from collections.abc import Mapping

from nnkit.ir.node import Node
from nnkit.ir.value import Value


class _Rewiring:
    """A node whose inputs are being swapped, with the places at which it reads each value."""

    def __init__(self, node: Node) -> None:
        self.node, self.inputs = node, list(node.inputs)
        self.places: dict[str, list[int]] = {}
        for place, value in enumerate(node.inputs):
            self.places.setdefault(value.name, []).append(place)

    def swap(self, swaps: Mapping[str, Value]) -> None:
        for places, new in [(self.places.pop(old), new) for old, new in swaps.items()]:
            self.places.setdefault(new.name, []).extend(places)
            for place in places:
                self.inputs[place] = new


class NodeTable:
    """A node is immutable, so the one with the new inputs is made only when someone asks for it."""

    def __init__(self) -> None:
        self._nodes: dict[str, Node] = {}
        self._rewiring: dict[str, _Rewiring] = {}

    def add(self, node: Node) -> None:
        self._nodes[node.name] = node
        self._rewiring.pop(node.name, None)

    def swap_inputs(self, name: str, swaps: Mapping[str, Value]) -> None:
        """`swaps` maps names that the node reads to the values that it is to read instead."""
        if name not in self._rewiring:
            self._rewiring[name] = _Rewiring(self._nodes[name])
        self._rewiring[name].swap(swaps)

    def __getitem__(self, name: str) -> Node:
        if name in self._rewiring:
            rewiring = self._rewiring[name]
            self.add(rewiring.node.rewired(tuple(rewiring.inputs), rewiring.node.outputs))
        return self._nodes[name]

    def __contains__(self, name: str) -> bool:
        return name in self._nodes

    def get(self, name: str) -> Node | None:
        return self[name] if name in self._rewiring else self._nodes.get(name)

    def pop(self, name: str) -> Node:
        node = self[name]
        del self._nodes[name]
        return node

    def values(self) -> list[Node]:
        return [self[name] for name in self._nodes]
