"""What runs one node on OpenCL, and shows its kernels in `program.kernels`."""

from __future__ import annotations

from typing import Any

from nnkit.backends.context import Context
from nnkit.backends.function import NodeRunner
from nnkit.backends.kernel import Kernel, Text
from nnkit.ir import Graph, Node
from nnkit.loops import Schedule
from nnkit.shapes import symbol, symbols_of


class KernelRunner(NodeRunner):
    backend: Any

    def __init__(self, piece: Graph, context: Context) -> None:
        super().__init__(piece, context)
        # In the loops, a symbol may have given way to others that it is known to equal.
        equals = symbols_of([context.facts.simplify(symbol(name)) for name in self.symbols])
        self.symbols = sorted({*self.symbols, *equals})
        self.kernels: list[Kernel] = self.backend.kernels(self.node, context)  # while it has its symbols

    def reschedule(self, index: int, schedule: Schedule) -> None:
        """Only before the first call."""
        self.kernels[index] = self.kernels[index].rescheduled(schedule)

    @property
    def source(self) -> str:
        """Every pass of every kernel, in order."""
        remark = self.backend.remark(self.node, self.context)
        text = self.backend.source(*(each.loops for kernel in self.kernels for each in kernel.schedules))
        return Text(f"// {remark}\n\n{text}" if remark else text)

    def _constant(self, fixed: Node, index: int, context: Context) -> None:
        """The function uploads constants itself, in the layouts that its loops read."""
