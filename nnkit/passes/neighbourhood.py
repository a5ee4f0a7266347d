"""The graph as a rule sees it."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from nnkit.ir import Node, Value
from nnkit.ir.editor import Changes, Editor
from nnkit.limits import MAX_FOLDED_BYTES

Asker: TypeAlias = tuple[int, str]  # a rule's place in the list, and the name of the node that it was shown


@dataclass
class Allowance:
    """The bytes of constants that the rules of one run may still add, in the graph and its subgraphs."""

    left: int = MAX_FOLDED_BYTES


class Neighbourhood:
    """Answers a rule's questions, and notes what it asked.

    A rule that declined is tried again only when one of its answers changes, so the work grows with
    the changes made and not with the size of the graph.
    """

    def __init__(self, editor: Editor, allowance: Allowance) -> None:
        self.inputs = editor.graph.inputs
        self.asker: Asker = (0, "")
        self.allowance = allowance
        self._editor = editor
        self._asked_for_writer: defaultdict[object, list[Asker]] = defaultdict(list)
        self._asked_for_readers: defaultdict[object, list[Asker]] = defaultdict(list)
        self._firsts: dict[Hashable, Node] = {}
        self._originals: dict[str, Value] = {}
        self._lookalikes: dict[Hashable, Value] = {}

    def producer(self, value: Value) -> Node | None:
        """The node that writes a value; None for an input or a constant."""
        name = self._editor.writer.get(value.name)
        if name is None:
            return None
        self._asked_for_writer[value.name].append(self.asker)
        return self._editor.nodes[name]

    def consumers(self, value: Value) -> tuple[Node, ...]:
        """The nodes that read a value."""
        return tuple([self._editor.nodes[name] for name in self._readers(value)])

    def is_output(self, value: Value) -> bool:
        return value.name in self._editor.outputs

    def uses(self, value: Value) -> int:
        """How many nodes read a value, and one more if the graph returns it."""
        return len(self._readers(value)) + self.is_output(value)

    def sole_producer(self, value: Value, *ops: str) -> Node | None:
        """The producer, if it is one of `ops` and would die with the value's only reader."""
        node = self.producer(value)
        return node if node and node.op in ops and self.uses(value) == 1 else None

    def is_dead(self, node: Node) -> bool:
        return self._editor.is_dead(node)

    def first_with(self, key: Hashable, node: Node) -> Node:
        """The first node that was given with this key and still exists; that may be `node` itself."""
        first = self._firsts.get(key)
        if first is None or self._editor.nodes.get(first.name) is not first:
            self._firsts[key] = first = node
        return first

    def original(self, constant: Value) -> Value:
        """The first constant asked about that is equal bit for bit; that may be `constant` itself."""
        if not constant.name:  # an input that is left out
            return constant
        if constant.name not in self._originals:
            data = constant.data
            sample = data.flat[:: data.size // 64 + 1].tobytes()  # so that few weights are read whole
            looks = data.dtype, data.shape, sample, constant.annotations
            twin = self._lookalikes.setdefault(looks, constant)
            if twin.data is not data and twin.data.tobytes() != (bits := data.tobytes()):
                twin = self._lookalikes.setdefault((looks, hashlib.sha256(bits).digest()), constant)
            self._originals[constant.name] = twin
        return self._originals[constant.name]

    def may_grow(self, nbytes: int) -> bool:
        """Ask for room for more constants. What is granted counts against the limit for the whole run."""
        if nbytes > self.allowance.left:
            return False
        self.allowance.left -= max(nbytes, 0)
        return True

    def outdated(self, changes: Changes) -> Iterator[Asker]:
        """Whoever asked about something that has changed since."""
        for key in changes.new_writer:
            yield from self._asked_for_writer.pop(key, ())
        for key in changes.new_readers:
            yield from self._asked_for_readers.pop(key, ())

    def _readers(self, value: Value) -> dict[str, None]:
        self._asked_for_readers[value.name].append(self.asker)
        return self._editor.readers.get(value.name, {})
