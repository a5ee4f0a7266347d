"""A kernel as the user sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nnkit.drawable import Drawable
from nnkit.ir import Node, Value
from nnkit.loops import Loops, Schedule, Tensor


class Text(str):
    """Shows as itself in a notebook, without quotes and escapes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, eq=False, repr=False)
class Kernel(Drawable):
    """Nodes that run as one nest of loops. `why` says why it ends where it does."""

    name: str
    nodes: tuple[Node, ...]
    why: str
    schedules: tuple[Schedule, ...]  # one for each pass; only the likes of concat and scatter have several
    memory: Mapping[Tensor, Value]
    backend: Any  # which has the `source` and the `assembly` of loops

    @property
    def schedule(self) -> Schedule:
        return self.schedules[-1]

    @property
    def loops(self) -> Loops:
        return self.schedule.loops

    @property
    def tensors(self) -> dict[str, Value]:
        """The value behind each name in the loops."""
        return {
            each.name: self.memory[each] for each in self.schedule.algorithm.tensors if each in self.memory
        }

    @cached_property
    def source(self) -> str:
        """LLVM IR. Sizes are arguments, so layers that differ only in their sizes have the same."""
        return Text(self.backend.source(self.loops))

    @cached_property
    def assembly(self) -> str:
        return Text(self.backend.assembly(self.loops))

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r}: {', '.join(node.op for node in self.nodes)}>"
