"""What a backend knows of one program, and of one call of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any, Protocol

from nnkit.backends.base import Backend
from nnkit.ir import Array, Node, Op, Value
from nnkit.ops import Arrays

AS_GIVEN = "as given"


@dataclass(eq=False, repr=False)
class Context:
    """One backend's share of a program: its nodes, and its own copy of each constant that they read."""

    backend: Backend
    ops: Mapping[str, Op] = field(default_factory=dict)  # users' ops, as they were defined at compile time
    exact: bool = True
    precision: str = "float32"
    jit_after: int = 1
    sizes: Mapping[str, int] = field(default_factory=dict)  # inside `create`: those that the node uses
    nodes: list[Node] = field(default_factory=list)
    fixed: dict[str, Node] = field(default_factory=dict)  # the nodes that `fix_shapes` changed, by name
    constants: dict[tuple[str, str], Any] = field(default_factory=dict)  # by name and layout
    warnings: set[str] = field(default_factory=set)  # those already given; all contexts share one set
    lock: RLock = field(default_factory=RLock)

    @property
    def values(self) -> tuple[Value, ...]:
        """The values that this backend writes."""
        return tuple(value for node in self.nodes for value in node.outputs)

    def constant(
        self, value: Value, layout: str = AS_GIVEN, arrange: Callable[[Array], Array] | None = None
    ) -> Any:
        """A constant in this backend's memory. It is arranged and uploaded once for each layout."""
        key = value.name, layout
        with self.lock:
            if key not in self.constants:
                self.constants[key] = self.backend.upload(arrange(value.data) if arrange else value.data)
            return self.constants[key]

    def __repr__(self) -> str:
        return f"<Context of {self.backend.name}: {len(self.nodes)} nodes, {len(self.constants)} constants>"


@dataclass(slots=True)
class Call:
    """The state of one call of a program."""

    sizes: dict[str, int]  # grows as nodes find sizes that depend on data
    given: tuple[int, ...]  # the sizes of the inputs alone
    xp: Arrays
    slots: Mapping[str, Any]  # by value name: the tensors of the memory plan


class Runner(Protocol):
    """Runs a piece of a graph: takes the tensors of its inputs, and gives those of its outputs."""

    def __call__(self, tensors: Sequence[Any], call: Call) -> Sequence[Any]: ...
