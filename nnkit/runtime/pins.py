"""Pins: the user's word on where a node, an op or a scope runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nnkit.errors import InputError, suggest
from nnkit.ir import OPS, Graph, Node


class Pins:
    """A node's name wins over its op, and its op over its scope."""

    def __init__(self, backends: Mapping[str, str], graph: Graph) -> None:
        self.backends = dict(backends)
        self.matched: set[str] = set()
        # The name of a file's node also reaches what it was lowered or fused into, if no node has it now.
        gone = self.backends.keys() - {node.name for node in graph.nodes} - OPS.keys() - {""}
        self._heirs = (
            {n.name: o.name for n in graph.nodes for o in n.origins if o.name in gone} if gone else {}
        )

    def find(self, node: Node) -> tuple[str, str] | None:
        """The backend that a node is pinned to, and the reason to show."""
        if not self.backends:
            return None
        keys = [(self._own_key(node), "name"), (node.op, "op"), *((s, "scope") for s in _scopes(node))]
        found = [(key, kind) for key, kind in keys if key in self.backends]
        self.matched.update(key for key, _ in found)
        return (self.backends[found[0][0]], f"pinned by its {found[0][1]} {found[0][0]!r}") if found else None

    def objection(self, root: Node, taken: Sequence[Node], added: Sequence[Node]) -> str | None:
        """A pinned node stays in the graph. A rewrite may only put a node of the same op in its place."""
        for node in taken:
            if self._own_key(node) in self.backends:
                if node is not root or not added or added[-1].op != node.op:
                    return f"{node.name!r} is pinned"
            elif node.op in self.backends and all(new.op != node.op for new in added):
                return f"the op {node.op} of {node.name!r} is pinned"
            elif (scope := self._pinned_scope(node)) and scope != self._pinned_scope(root):
                return f"the scope {scope!r} of {node.name!r} is pinned"
        return None

    def refuse_unmatched(self, *graphs: Graph) -> None:
        nodes = [node for graph in graphs for node in graph.nodes]
        runnable = {name for name, op in OPS.items() if op.kernel}  # a graph may simply have none of these
        for key in sorted(self.backends.keys() - self.matched - runnable):
            known = dict.fromkeys(name for node in nodes for name in (node.op, node.name, *_scopes(node)))
            if key not in known:
                raise InputError(
                    f"Cannot pin {key!r}: {graphs[0].name!r} has no node, op or scope of that name. "
                    f"{suggest(key, known)}"
                )

    def _pinned_scope(self, node: Node) -> str | None:
        return next((scope for scope in _scopes(node) if scope in self.backends), None)

    def _own_key(self, node: Node) -> str:
        # The first node of an op is often named after it, and then the pin means the op.
        return self._heirs.get(node.name, node.name) if node.name != node.op else ""


def _scopes(node: Node) -> list[str]:
    """From the innermost outwards."""
    return ["/".join(node.scope[:depth]) for depth in range(len(node.scope), 0, -1)]
