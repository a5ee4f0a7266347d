"""A kernel as the user sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from nnkit.backends.fusion import Group
from nnkit.drawable import Drawable
from nnkit.ir import Node, Value
from nnkit.loops import Algorithm, Loops, Schedule, Tensor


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

    @staticmethod
    def of(group: Group, schedule: Callable[[Algorithm], Schedule], backend: Any) -> Kernel:
        name = next((node for node in group.nodes if node is group.first), list(group.nodes)[-1]).name
        schedules = tuple(map(schedule, group.algorithms))
        return Kernel(name, tuple(group.nodes), group.why, schedules, group.memory, backend)

    def rescheduled(self, schedule: Schedule) -> Kernel:
        return replace(self, schedules=(*self.schedules[:-1], schedule))

    @property
    def schedule(self) -> Schedule:
        return self.schedules[-1]

    @property
    def loops(self) -> Loops:
        return self.schedule.loops

    @property
    def all_loops(self) -> list[Loops]:
        """Those of every pass, and then those that pack their constants."""
        passes = [schedule.loops for schedule in self.schedules]
        return [*passes, *(setup for loops in passes for _, setup in loops.setup)]

    @property
    def tensors(self) -> dict[str, Value]:
        """The value behind each name in the loops."""
        return {
            each.name: self.memory[each] for each in self.schedule.algorithm.tensors if each in self.memory
        }

    @cached_property
    def source(self) -> str:
        """LLVM IR or OpenCL C. Sizes are arguments, so layers that differ only in size have the same."""
        return Text(self.backend.source(self.loops))

    @cached_property
    def assembly(self) -> str:
        return Text(self.backend.assembly(self.loops))

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r}: {', '.join(node.op for node in self.nodes)}>"
