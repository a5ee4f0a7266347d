"""The graph as a rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeAlias

from nnkit.ir import Node, Value
from nnkit.ir.editor import Editor

Watchers: TypeAlias = dict[object, set[tuple[int, str]]]


class Neighbourhood:
    """Answers a rule's questions, and notes what it asked.

    A rule that declined is tried again only when one of its answers changes, so the work grows with
    the changes made and not with the size of the graph.
    """

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._firsts: dict[Hashable, Node] = {}
        self.inputs = editor.graph.inputs
        self.asker: tuple[int, str] = (0, "")  # the rule's place in the list, and the node's name
        self.writer_watchers: Watchers = {}
        self.reader_watchers: Watchers = {}

    def producer(self, value: Value) -> Node | None:
        """The node that writes a value; None for an input or a constant."""
        name = self._editor.writer.get(value.name)
        if name is None:
            return None
        self.writer_watchers.setdefault(value.name, set()).add(self.asker)
        return self._editor.nodes[name]

    def consumers(self, value: Value) -> tuple[Node, ...]:
        return tuple(self._editor.nodes[name] for name in self._readers(value.name))

    def is_output(self, value: Value) -> bool:
        return value.name in self._editor.outputs

    def uses(self, value: Value) -> int:
        """How many nodes read a value, and one more if the graph returns it."""
        return len(self._readers(value.name)) + self.is_output(value)

    def sole_producer(self, value: Value, *ops: str) -> Node | None:
        """The producer, if it is one of `ops` and would die with the value's only reader."""
        node = self.producer(value)
        return node if node and node.op in ops and self.uses(value) == 1 else None

    def is_dead(self, node: Node) -> bool:
        return self._editor.is_dead(node)

    def first_with(self, key: Callable[[Node], Hashable], node: Node) -> Node:
        """The first node asked about that still exists and has the same key; that may be `node` itself."""
        wanted = key(node)
        first = self._firsts.get(wanted)
        if first is None or self._editor.nodes.get(first.name) is not first:
            self._firsts[wanted] = first = node
        return first

    def _readers(self, name: str) -> dict[str, None]:
        self.reader_watchers.setdefault(name, set()).add(self.asker)
        return self._editor.readers.get(name, {})
