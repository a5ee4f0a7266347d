"""A node's kernels at one set of sizes, as the function that queues them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from nnkit.backends.context import Context
from nnkit.backends.fusion.group import as_it_lies
from nnkit.backends.kernel import Kernel
from nnkit.backends.opencl.device import Device, DeviceArray
from nnkit.backends.opencl.emitter import emit
from nnkit.backends.pieces import alone
from nnkit.errors import InputError
from nnkit.ir import Array, Node, Value
from nnkit.loops import Loops, Tensor
from nnkit.loops.routine import routine_of
from nnkit.loops.stages import TABLE
from nnkit.ops import Arrays, run_graph
from nnkit.shapes import evaluate

_GROUPS_PER_UNIT, _MOST_GROUPS = 16, 1 << 16


class Spare:
    """A buffer that only grows, for all nodes. The queue runs in order, so they can take turns."""

    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make, self._buffer = make, make(0)

    def at_least(self, size: int) -> Any:
        buffer = self._buffer
        if buffer.size < size:
            buffer = self._buffer = self._make(size)
        return buffer


class Launch:
    """One nest of loops at one set of sizes. `tensors` has an array for each, or the name of its value."""

    def __init__(self, loops: Loops, tensors: Mapping[Tensor, Any], context: Context) -> None:
        backend: Any = context.backend
        self.backend, device, routine = backend, backend.device, routine_of(loops)
        self.source = emit(routine, device.style)
        every = (each for node in context.kernels.values() for kernel in node for each in kernel.all_loops)
        self.kernel = device.kernel(self.source, (emit(routine_of(each), device.style) for each in every))
        self.tensors = [tensors[each] for each in routine.tensors]

        def number(size: Any) -> int:
            return evaluate(size, context.sizes)

        table = self.source.table(list(map(number, routine.sizes)))
        self.sizes = device.filled(np.array(table, np.uint64)).buffer
        self.scratch = number(routine.scratch)
        self.reach = max(map(number, routine.zeros), default=0) if self.source.reads_zeros else 0
        # On a CPU a group takes many tasks, and so it does where each needs scratch in global memory.
        are_free = device.is_gpu and (self.source.has_local_scratch or not self.scratch)
        self.groups = min(
            number(routine.tasks), _MOST_GROUPS if are_free else _GROUPS_PER_UNIT * device.units
        )

    def __call__(self, values: Mapping[str, DeviceArray], failed: Any = None) -> None:
        if self.groups <= 0:  # OpenCL refuses an empty grid
            return
        backend, device = self.backend, self.backend.device
        if self.source.has_local_scratch:
            scratch = device.local_memory(self.scratch)
        else:
            scratch = backend.scratch.at_least(self.groups * self.scratch)
        arguments = [self.sizes, scratch, self.scratch // 8]
        arguments += [backend.zeros.at_least(2 * self.reach + 8), self.reach + -self.reach % 8, failed]
        for held in self.tensors:
            array = values[held] if type(held) is str else held
            arguments += [array.buffer, array.offset // array.dtype.itemsize]
        device.launch(self.kernel, self.groups, self.source.items, arguments)


class Function:
    def __init__(self, node: Node, kernels: Sequence[Kernel], context: Context) -> None:
        self.node, self.kernels, self.context = node, kernels, context
        self.device: Device = context.backend.device  # type: ignore[attr-defined]
        self.names = [value.name for value in (*node.inputs, *node.outputs)]

    def __call__(self, *inputs: DeviceArray, out: Sequence[DeviceArray]) -> Sequence[DeviceArray]:
        values = dict(zip(self.names, (*inputs, *out), strict=True))
        values.update((value.name, self._new(value)) for value in self._between)
        checks = any(launch.source.may_fail for launch in self._launches)
        failed = self.device.filled(np.zeros(1, np.int32)) if checks else None
        for launch in self._launches:
            launch(values, failed and failed.buffer)
        if failed and self.device.download(failed).any():
            self._name_the_fault(values)
        return out

    @cached_property
    def _launches(self) -> list[Launch]:
        """Built at the first call, since the user's schedules come after the function is made."""
        passes = [(kernel, schedule.loops) for kernel in self.kernels for schedule in kernel.schedules]
        return [self._launch(loops, kernel.memory) for kernel, loops in passes if loops.body]

    @cached_property
    def _between(self) -> list[Value]:
        """What one kernel of the node hands to the next."""
        values = {value.name: value for kernel in self.kernels for value in kernel.memory.values()}
        return [value for name, value in values.items() if name not in self.names and not value.is_constant]

    def _new(self, like: Value | Tensor) -> DeviceArray:
        shape = tuple(evaluate(size, self.context.sizes) for size in like.shape)
        return DeviceArray(self.device.allocate(math.prod(shape) * like.dtype.itemsize), 0, shape, like.dtype)

    def _launch(self, loops: Loops, memory: Mapping[Tensor, Value]) -> Launch:
        tensors: dict[Tensor, Any] = {}
        for copy, setup in loops.setup:
            (source,) = (each for each in routine_of(setup).tensors if each is not copy)
            pack = partial(self._packed, copy, setup, source)
            tensors[copy] = self._constant(memory[source], f"packed as {list(copy.shape)}", setup.body, pack)
        for each in (each for each in routine_of(loops).tensors if each not in tensors):
            if each.role == TABLE:
                tensors[each] = self.device.filled(np.asarray(each.source(self.context.sizes), each.dtype))
            elif memory[each].is_constant:
                tensors[each] = self._constant(memory[each], "as it lies", None, self.device.filled)
            else:
                tensors[each] = memory[each].name
        return Launch(loops, tensors, self.context)

    def _constant(self, value: Value, layout: str, key: Hashable, make: Callable[[Array], Any]) -> Any:
        """It goes to the device once for each layout, whatever the sizes."""
        upload = self.context.uploads.fetch((self.context.backend.memory, key), as_it_lies(value), make)
        return self.context.hold((value.name, layout), upload)

    def _packed(self, copy: Tensor, setup: Loops, source: Tensor, data: Array) -> DeviceArray:
        packed = self._new(copy)
        Launch(setup, {source: self.device.filled(data), copy: packed}, self.context)({})
        return packed

    def _name_the_fault(self, values: Mapping[str, DeviceArray]) -> None:
        """A kernel cannot raise. NumPy does, and names the values at fault."""
        piece = alone(self.node)
        arrays = [self.device.download(values[value.name]) for value in piece.inputs]
        run_graph(Arrays(ops=self.context.ops), piece, arrays, dict(self.context.sizes))
        raise InputError(f"An index is out of range in {piece.name!r}. Check the inputs' values.")
