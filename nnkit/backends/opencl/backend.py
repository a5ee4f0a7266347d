"""The OpenCL backend as the runtime sees it: a validator, a function factory and device memory."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from nnkit.backends.base import Backend
from nnkit.backends.context import Context, Runner
from nnkit.backends.fusion import Group, Start, fuse, why_no_formula
from nnkit.backends.fusion.opening import opened
from nnkit.backends.kernel import Kernel
from nnkit.backends.numpy import missing_kernel
from nnkit.backends.opencl import conv as convs
from nnkit.backends.opencl.conv import METHODS, Method, choose_method
from nnkit.backends.opencl.device import DeviceArray, open_device
from nnkit.backends.opencl.emitter import PRELUDE, emit
from nnkit.backends.opencl.function import Function, Spare
from nnkit.backends.opencl.runner import KernelRunner
from nnkit.backends.pieces import alone
from nnkit.backends.schedules.cpu import cpu_schedule
from nnkit.backends.schedules.gpu import gpu_schedule
from nnkit.backends.schedules.target import Target
from nnkit.errors import InputError, UnsupportedError, suggest
from nnkit.ir import Array, DType, Graph, Node, is_float
from nnkit.loops import Expr, Loops, Operand
from nnkit.loops.routine import routine_of
from nnkit.loops.values import F64
from nnkit.ops import needs_host
from nnkit.ops.windows import LAST
from nnkit.passes import Rule
from nnkit.passes.target import transpose_weights_once

_DIVIDING = ("div", "sqrt", "reduce_mean", "avg_pool", "quantize")  # whose results may be meant to be whole
_LOOSE_DIVISION = "the device does not round quotients and roots correctly, which only exact=False allows"


class OpenCL(Backend):
    """Runs nodes as OpenCL kernels, on the device with this index.

    `conv` hints a method, "direct", "gemm" or "winograd": one for all convs, or a dict by node name.
    A hint that does not fit a conv gives way to the default rule, and the node's placement says why.
    """

    layout = LAST
    writes_in_place = True

    def __init__(self, device: int = 0, conv: str | Mapping[str, str] | None = None) -> None:
        self._hints = dict(conv) if isinstance(conv, Mapping) else {}
        self._hint = None if isinstance(conv, Mapping) else conv
        for hint in (self._hint, *self._hints.values()):
            if hint is not None and hint not in METHODS:
                raise InputError(f"There is no conv method {hint!r}. {suggest(hint, METHODS)}")
        self.device = opened_device = open_device(device)
        self.scratch = Spare(self.device.allocate)
        self.zeros = Spare(lambda size: opened_device.filled(np.zeros(size, np.uint8)).buffer)
        self.name = f"opencl:{device}" if device else "opencl"
        self.memory = f"opencl:{device}"

    def check(self, node: Node, context: Context) -> str | None:
        if node.subgraphs or needs_host(node):
            return f"it has no kernel for {node.op}"
        return (
            missing_kernel(node)
            or why_no_formula(node, context.ops, context.facts)
            or self._why_not_this_device(node, context)
        )

    def remark(self, node: Node, context: Context) -> str:
        return str(self._method(node, context)) if node.op == "conv" else ""

    def create(self, node: Node, context: Context) -> Function:
        self._warn_of_idle_hints(context)
        return Function(node, self.kernels(node, context), context)

    def runner(self, piece: Graph, context: Context) -> Runner:
        return KernelRunner(piece, context)

    def kernels(self, node: Node, context: Context) -> list[Kernel]:
        """They are made once, and serve all sizes. Only an op that decomposes may have several."""
        with context.lock:
            if node.name not in context.kernels:
                target = self._target(node, context)
                schedule = partial(gpu_schedule if self.device.is_gpu else cpu_schedule, target=target)
                groups = self._groups(node, context)
                groups[-1].why = "On OpenCL, each node runs by itself."
                context.kernels[node.name] = [Kernel.of(group, schedule, self) for group in groups]
            return context.kernels[node.name]

    def source(self, *passes: Loops) -> str:
        return "\n".join([*(emit(routine_of(loops), self.device.style).text for loops in passes), PRELUDE])

    def assembly(self, loops: Loops) -> str:
        raise UnsupportedError("An OpenCL driver keeps its machine code to itself. Look at kernel.source.")

    def rules(self, exact: bool) -> list[Rule]:
        return [*super().rules(exact), transpose_weights_once]

    def allocate(self, size: int) -> object:
        return self.device.allocate(size)

    def view(self, block: object, offset: int, shape: Sequence[int], dtype: DType) -> DeviceArray:
        return DeviceArray(block, offset, tuple(shape), dtype)

    def upload(self, array: Array, out: DeviceArray | None = None) -> DeviceArray:
        return self.device.upload(array, out)

    def download(self, tensor: DeviceArray) -> Array:
        return self.device.download(tensor)

    def wait(self) -> None:
        self.device.wait()

    def _why_not_this_device(self, node: Node, context: Context) -> str | None:
        device = self.device
        if context.exact and not device.divides_exactly:
            parts = opened(alone(node), context.ops, context.facts)
            if any(part.op in _DIVIDING and is_float(part.inputs[0].dtype) for part in parts):
                return _LOOSE_DIVISION
        if not device.has_doubles:
            stages = (s for group in self._groups(node, context) for a in group.algorithms for s in a.stages)
            if any(isinstance(term, Expr) and term.dtype == F64 for stage in stages for term in stage.terms):
                return "the device has no float64, in which it computes or keeps a long sum"
        return None if device.keeps_subnormals else context.flushing_refusal(node)

    def _target(self, node: Node, context: Context) -> Target:
        return Target.of(alone(node), self.device.vectors, context.expected_sizes())

    def _groups(self, node: Node, context: Context) -> list[Group]:
        def start(part: Node, operands: Sequence[Operand]) -> Start | None:
            if part.op != "conv":
                return None
            return convs.start(self._method(part, context).name, part, operands, self._target(node, context))

        return fuse(alone(node), context.ops, context.facts, (), start)

    def _method(self, node: Node, context: Context) -> Method:
        return choose_method(node, self._hints.get(node.name, self._hint), context.exact)

    def _warn_of_idle_hints(self, context: Context) -> None:
        if not self._hints or "conv hints" in context.warnings:
            return
        context.warnings.add("conv hints")
        names = [node.name for node in context.nodes if node.op == "conv"]
        for name in sorted(self._hints.keys() - set(names), key=str):
            message = f"The hint for {name!r} has no effect: {self.name} runs no conv of that name."
            warnings.warn(f"{message} {suggest(name, names)}", stacklevel=2)

    def __repr__(self) -> str:
        return f"<Backend {self.name} on {self.device.name}>"
