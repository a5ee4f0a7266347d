"""The OpenCL backend. `pyopencl` is imported only when an `OpenCL` is made."""

from nnkit.backends.opencl.backend import OpenCL

__all__ = ["OpenCL"]
