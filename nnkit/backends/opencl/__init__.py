"""The OpenCL backend. `pyopencl` is imported only when an `OpenCL` is made.

The `backend` makes a node's kernels as the native one does, from elements and schedules. The `emitter` writes
their loops as OpenCL C, and a `function` queues them on the `device`.
"""

from nnkit.backends.opencl.backend import OpenCL

__all__ = ["OpenCL"]
