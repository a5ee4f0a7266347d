"""An OpenCL device: its queue, its buffers and its built kernels. All use of `pyopencl` is here."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkit.backends.opencl import pocl
from nnkit.backends.opencl.emitter import Source, Style, program
from nnkit.backends.recent import Recent
from nnkit.backends.schedules.gpu import WORK_GROUP
from nnkit.backends.schedules.target import AVX2, AVX512, SSE2, Vectors
from nnkit.errors import LimitError, UnsupportedError
from nnkit.ir import Array, DType
from nnkit.ops.forks import forked_error

_KEPT_KERNELS, _BUILT_TOGETHER = 1024, 128
_opening = threading.Lock()


@dataclass(frozen=True, slots=True)
class DeviceArray:
    """An array in C order that starts `offset` bytes into a device buffer."""

    buffer: Any
    offset: int
    shape: tuple[int, ...]
    dtype: DType


def open_device(index: int) -> Device:
    """Device number `index`, counted over all platforms. Programs share it, and so its builds."""
    with _opening:
        return _open_device(index)


@functools.lru_cache(maxsize=None, typed=True)
def _open_device(index: int) -> Device:
    try:
        import pyopencl as cl
    except ImportError as error:
        raise UnsupportedError(
            f"The OpenCL backend needs pyopencl ({error}). Run: pip install pyopencl"
        ) from None
    devices = []
    for platform in _or_none_found(cl, cl.get_platforms):
        devices += _or_none_found(cl, platform.get_devices)
    if not devices:
        raise UnsupportedError(
            f"There is no OpenCL device. To use this CPU as one, install PoCL: {pocl.INSTALL}.\n"
            "If it is installed, set POCL_CACHE_DIR to a folder that can be written."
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
        if objection := pocl.objection(device):
            raise UnsupportedError(f"The OpenCL device {device.name!r} cannot be used: {objection}.")
        self.name: str = device.name
        self._lock = threading.Lock()  # a kernel's arguments are shared state, from setting them to queueing
        self.kernels: Recent[Any] = Recent(_KEPT_KERNELS)
        self._cl, self._process = cl, os.getpid()
        with self._reporting("be opened"):
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        self._largest_buffer = device.max_mem_alloc_size
        self.units: int = device.max_compute_units
        self.is_gpu = bool(device.type & (cl.device_type.GPU | cl.device_type.ACCELERATOR))
        self.lanes, self._local_bytes = device.native_vector_width_float, device.local_mem_size
        self.has_doubles = "cl_khr_fp64" in device.extensions
        floats = device.single_fp_config
        self.keeps_subnormals = bool(floats & cl.device_fp_config.DENORM)
        # Unless it is asked to round correctly, a device may give 1.9999999 for 6 / 3.
        self.divides_exactly = bool(floats & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)
        self._options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * self.divides_exactly]

    @property
    def vectors(self) -> Vectors:
        return WORK_GROUP if self.is_gpu else {16: AVX512, 8: AVX2}.get(self.lanes, SSE2)

    @property
    def style(self) -> Style:
        """Half of the local memory is left, so that a compute unit can hold two groups."""
        return Style(1, self._local_bytes // 2) if self.is_gpu else Style(self.vectors.bytes // 4, 0)

    def allocate(self, size: int) -> Any:
        self._require_room(size)
        with self._reporting("allocate memory"):
            return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, max(size, 1))

    def upload(self, array: Array, out: DeviceArray | None = None) -> DeviceArray:
        array = np.asarray(array, out and out.dtype, order="C")
        out = out or DeviceArray(self.allocate(array.nbytes), 0, array.shape, array.dtype)
        if array.size:
            with self._reporting("receive an array"):
                self._cl.enqueue_copy(self._queue, out.buffer, _bytes_of(array), dst_offset=out.offset)
        return out

    def download(self, tensor: DeviceArray) -> Array:
        array = np.empty(tensor.shape, tensor.dtype)
        if array.size:
            with self._reporting("return an array"):
                copy = self._cl.enqueue_copy(
                    self._queue, _bytes_of(array), tensor.buffer, src_offset=tensor.offset
                )
                copy.wait()  # it is over, but only this tells of a kernel that failed before it
        return array

    def filled(self, array: Array) -> DeviceArray:
        """A new buffer that holds an array. Unlike `upload`, it does not wait for the queue."""
        flags = self._cl.mem_flags.READ_WRITE | self._cl.mem_flags.COPY_HOST_PTR
        if not array.size:
            return self.upload(array)
        self._require_room(array.nbytes)
        with self._reporting("receive an array"):
            buffer = self._cl.Buffer(self._context, flags, hostbuf=_bytes_of(np.ascontiguousarray(array)))
        return DeviceArray(buffer, 0, array.shape, array.dtype)

    def local_memory(self, size: int) -> Any:
        return self._cl.LocalMemory(size)

    def kernel(self, source: Source, coming: Iterable[Source] = ()) -> Any:
        """A build has a large fixed cost, so it takes along other kernels that will be needed."""
        if kernel := self.kernels.get(source):
            return kernel
        missing = dict.fromkeys([source, *(other for other in coming if not self.kernels.get(other))])
        return self._build(list(missing)[:_BUILT_TOGETHER])[0]

    def launch(self, kernel: Any, groups: int, items: int, arguments: Sequence[Any]) -> None:
        try:  # a driver may put off allocating a buffer until its first use, and run out of memory here
            with self._lock:
                kernel(self._queue, (groups * items,), (items,), *arguments)
        except self._cl.Error as error:
            raise self._failure("run a kernel", error) from None

    def wait(self) -> None:
        with self._reporting("finish its work"):
            self._queue.finish()

    def _build(self, sources: Sequence[Source]) -> list[Any]:
        text, names = program(sources)
        with self._reporting("build kernels"):
            built = self._cl.Program(self._context, text).build(self._options)
        kernels = [self._cl.Kernel(built, name) for name in names]
        pair = None, np.int64  # a buffer, and its start or its size
        for source, kernel in zip(sources, kernels, strict=True):
            kernel.set_scalar_arg_dtypes([None, *pair, *pair, None, *pair * source.tensors])
            self.kernels.put(source, kernel)
        return kernels

    def _require_room(self, size: int) -> None:
        if size > self._largest_buffer:
            raise LimitError(
                f"This needs a buffer of {size:,} bytes, and the OpenCL device {self.name!r} allows "
                f"{self._largest_buffer:,}. Use a smaller batch, or another backend."
            )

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
