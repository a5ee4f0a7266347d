"""An OpenCL device: its queue, its buffers and its built kernels. All use of `pyopencl` is here."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkit.backends.opencl.pocl import name_the_cpu, require_linker
from nnkit.backends.opencl.recipe import Source
from nnkit.errors import LimitError, UnsupportedError
from nnkit.ir import Array, DType
from nnkit.ops.forks import forked_error

KEPT_BUILDS = 256
_INSTALL = "pip install pyopencl pocl-binary-distribution"
_opening = threading.Lock()


@dataclass(frozen=True, slots=True)
class Tensor:
    """An array in C order that starts `offset` bytes into a device buffer."""

    buffer: Any
    offset: int
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_device(index: int) -> Device:
    """Device number `index`, counted over all platforms. Programs share it, and so its builds."""
    with _opening:
        return _open_device(index)


@functools.lru_cache(maxsize=None, typed=True)
def _open_device(index: int) -> Device:
    try:
        import pyopencl as cl
    except ImportError as error:
        raise UnsupportedError(f"The OpenCL backend needs pyopencl ({error}). Run: {_INSTALL}") from None
    devices = []
    for platform in _or_none_found(cl, cl.get_platforms):
        devices += _or_none_found(cl, platform.get_devices)
    if not devices:
        raise UnsupportedError(
            f"There is no OpenCL device. To use this CPU as one, run: {_INSTALL}\n"
            "If those are installed, set POCL_CACHE_DIR to a folder that can be written."
        )
    if type(index) is not int or not 0 <= index < len(devices):
        present = ", ".join(f"opencl:{number} ({device.name})" for number, device in enumerate(devices))
        raise UnsupportedError(f"There is no OpenCL device {index!r}. Choose from {present}.")
    return Device(cl, devices[index])


def _or_none_found(cl: Any, search: Any) -> list[Any]:
    """OpenCL reports that it found nothing as an error."""
    try:
        return list(search())
    except cl.Error:
        return []


class Device:
    """Work runs in the order in which it was queued, so nothing waits until a result is read."""

    def __init__(self, cl: Any, device: Any) -> None:
        require_linker(device)
        name_the_cpu(device)
        self.name: str = device.name
        self.lock = threading.Lock()  # a kernel's arguments are shared state, from setting them to queueing
        self.build = functools.lru_cache(KEPT_BUILDS)(self._build)
        self._cl, self._process = cl, os.getpid()
        with self._reporting("be opened"):
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        self._largest_buffer = device.max_mem_alloc_size
        self._is_cpu = bool(device.type & cl.device_type.CPU)
        floats = device.single_fp_config
        self.keeps_subnormals = bool(floats & cl.device_fp_config.DENORM)
        # Unless it is asked to round correctly, a device may give 1.9999999 for 6 / 3.
        self.divides_exactly = bool(floats & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.divides_exactly]

    def allocate(self, size: int) -> Any:
        if size > self._largest_buffer:
            raise LimitError(
                f"This needs a buffer of {size:,} bytes, and the OpenCL device {self.name!r} allows "
                f"{self._largest_buffer:,}. Use a smaller batch, or another backend."
            )
        with self._reporting("allocate memory"):
            return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, max(size, 1))

    def upload(self, array: Array, out: Tensor | None = None) -> Tensor:
        array = np.asarray(array, out and out.dtype, order="C")
        out = out or Tensor(self.allocate(array.nbytes), 0, array.shape, array.dtype)
        if array.size:
            with self._reporting("receive an array"):
                self._cl.enqueue_copy(self._queue, out.buffer, _bytes_of(array), dst_offset=out.offset)
        return out

    def download(self, tensor: Tensor) -> Array:
        array = np.empty(tensor.shape, tensor.dtype)
        if array.size:
            with self._reporting("return an array"):
                self._cl.enqueue_copy(self._queue, _bytes_of(array), tensor.buffer, src_offset=tensor.offset)
        return array

    def table(self, array: Array) -> Any:
        """A read-only buffer that holds a small array. Unlike `upload`, it does not wait for the queue."""
        flags = self._cl.mem_flags.READ_ONLY | self._cl.mem_flags.COPY_HOST_PTR
        if not array.size:
            return self.allocate(0)
        with self._reporting("receive an array"):
            return self._cl.Buffer(self._context, flags, hostbuf=_bytes_of(np.ascontiguousarray(array)))

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: Sequence[Any]) -> None:
        # PoCL compiles a kernel again for each size of work group, and a CPU gains nothing from groups.
        group = (1,) * len(grid) if self._is_cpu else None
        try:  # a driver may put off allocating a buffer until its first use, and run out of memory here
            kernel(self._queue, grid, group, *arguments)
        except self._cl.Error as error:
            raise self._failure("run a kernel", error) from None

    def wait(self) -> None:
        with self._reporting("finish its work"):
            self._queue.finish()

    def _build(self, source: Source, scalar_types: tuple[type | None, ...]) -> Any:
        with self._reporting(f"build the kernel {source.kernel!r}"):
            program = self._cl.Program(self._context, source.text).build(self._options)
        kernel = self._cl.Kernel(program, source.kernel)
        kernel.set_scalar_arg_dtypes(scalar_types)
        return kernel

    @contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        if os.getpid() != self._process:
            raise forked_error("OpenCL")
        try:
            yield
        except self._cl.Error as error:
            raise self._failure(action, error) from None

    def _failure(self, action: str, error: Exception) -> UnsupportedError:
        return UnsupportedError(
            f"The OpenCL device {self.name!r} could not {action}. Use another device or backend.\n{error}"
        )


def _bytes_of(array: Array) -> Array:
    """Python's buffer protocol does not know bfloat16."""
    return array.reshape(-1).view(np.uint8)
