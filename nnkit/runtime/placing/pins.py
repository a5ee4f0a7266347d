"""Pins: the user's word on where a node, an op or a scope runs. `pin_keys` finds the nodes that are meant."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnkit.errors import InputError
from nnkit.ir import Node

Key: TypeAlias = str | Node


class Pin(NamedTuple):
    backend: str
    reason: str


class UnknownPins(InputError):
    """Some keys of `pin=` mean nothing in this program. The message explains the first."""

    def __init__(self, message: str, keys: Sequence[Key] = ()) -> None:
        super().__init__(message)
        self.keys = tuple(keys)


class Pins:
    """A node's own pin wins over its op's, and its op's over its scope's."""

    def __init__(self, backends: Mapping[Key, str]) -> None:
        self.backends = dict(backends)
        self.nodes: dict[str, Pin] = {}  # by name, in the graph as far as it has been rewritten
        self.closed_scopes: set[str] = set()  # no rewrite may reach across their borders

    def find(self, node: Node) -> Pin | None:
        if not self.backends:
            return None
        if node.name in self.nodes:
            return self.nodes[node.name]
        if node.op in self.backends:
            return Pin(self.backends[node.op], f"pinned by its op {node.op!r}")
        scope = self._pinned_scope(node)
        return Pin(self.backends[scope], f"pinned by its scope {scope!r}") if scope else None

    def objection(self, root: Node, leaving: Sequence[Node], coming: Sequence[Node]) -> str | None:
        """A pinned node stays in the graph. A rewrite may only put a node of the same op in its place."""
        for node in leaving:
            if node.name in self.nodes:
                if node is not root or all(new.op != node.op for new in coming):
                    return f"{node.name!r} is pinned"
            elif node.op in self.backends and all(new.op != node.op for new in coming):
                return f"the op {node.op} of {node.name!r} is pinned"
            elif (scope := self._pinned_scope(node)) != (home := self._pinned_scope(root)):
                if scope in self.closed_scopes:
                    return f"the scope {scope!r} of {node.name!r} is pinned"
                if home in self.closed_scopes and node.op != "transpose":  # those may cancel at the border
                    return f"the scope {home!r} of {root.name!r} is pinned"
        return None

    def _pinned_scope(self, node: Node) -> str | None:
        return next((scope for scope in scopes(node) if scope in self.backends), None)


def scopes(node: Node) -> list[str]:
    """From the innermost outwards."""
    return ["/".join(node.scope[:depth]) for depth in range(len(node.scope), 0, -1)]
