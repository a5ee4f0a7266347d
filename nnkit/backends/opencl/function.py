"""A recipe bound to a device: the function that runs one node at one size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnkit.backends.opencl.device import Device, Tensor
from nnkit.backends.opencl.recipe import Launch, Recipe
from nnkit.backends.opencl.view import View
from nnkit.errors import InputError
from nnkit.ir import Array
from nnkit.ops import Arrays
from nnkit.ops.indexing import checked_indices


class Scratch:
    """One buffer for the temporaries of all nodes. The queue runs in order, so they can take turns."""

    def __init__(self, device: Device) -> None:
        self._device, self._buffer = device, device.allocate(0)

    def at_least(self, size: int) -> Any:
        if self._buffer.size < size:
            self._buffer = self._device.allocate(size)
        return self._buffer


class Function:
    def __init__(self, recipe: Recipe, device: Device, scratch: Scratch, remark: str) -> None:
        self.source = f"// {remark}\n\n{recipe.text}" if remark else recipe.text
        self._node, self._device = recipe.node, device
        self._scratch, self._scratch_bytes = scratch, recipe.scratch_bytes
        self._constants = [(device.table(array), 0) for array in recipe.constants]
        self._launches = [self._bind(launch) for launch in recipe.launches]
        self._index_checks = []
        for slot, size in recipe.index_checks:
            if self._node.inputs[slot].is_constant:
                self._check_indices(self._node.inputs[slot].data, size)
            else:
                self._index_checks.append((slot, size))

    def __call__(self, *inputs: Tensor, out: Sequence[Tensor]) -> Sequence[Tensor]:
        for slot, size in self._index_checks:
            self._check_indices(self._device.download(inputs[slot]), size)
        slots = [(tensor.buffer, tensor.offset) for tensor in (*inputs, *out)]
        with self._device.lock:
            slots += [(self._scratch.at_least(self._scratch_bytes), 0), *self._constants]
            for kernel, grid, arguments in self._launches:
                self._device.launch(kernel, grid, list(_resolved(arguments, slots)))
        return out

    def _bind(self, launch: Launch) -> tuple[Any, tuple[int, ...], list[Any]]:
        """Build the kernel, and put its tables on the device."""
        arguments: list[Any] = []
        types: list[type | None] = []
        for argument in launch.arguments:
            if isinstance(argument, np.ndarray):
                arguments.append(self._device.table(argument.astype(np.int64, copy=False)))
                types.append(None)
            else:
                arguments.append(argument)
                number = np.float32 if isinstance(argument, float) else np.int64
                types += [None, np.int64] if isinstance(argument, View) else [number]
        return self._device.build(launch.source, tuple(types)), launch.grid, arguments

    def _check_indices(self, indices: Array, size: int) -> None:
        """A kernel cannot raise, and would read outside its buffer."""
        try:
            checked_indices(Arrays(), indices, size)
        except InputError as error:
            raise InputError(f"In node {self._node.name!r} ({self._node.op}): {error}") from None


def _resolved(arguments: Sequence[Any], slots: Sequence[tuple[Any, int]]) -> Iterator[Any]:
    for argument in arguments:
        if type(argument) is View:
            buffer, offset = slots[argument.slot]
            yield buffer
            yield offset // argument.dtype.itemsize + argument.start
        else:
            yield argument
