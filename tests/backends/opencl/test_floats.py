"""OpenCL allows a device to divide loosely and to flush subnormals. Neither may change a result."""

import numpy as np
import pytest

import nnkit as nk
from nnkit.backends.opencl import OpenCL
from nnkit.backends.opencl.device import open_device

cl = pytest.importorskip("pyopencl")
GUARDED = "graph(x: f32[2]) { e: f32[] = const 1e-38\n t = add(x, e)\n y = log(t)\n return y }"
QUOTIENT = "graph(a: f32[2], b: f32[2]) { y = div(a, b)\n return y }"


def test_kernels_are_built_to_divide_correctly(monkeypatch):
    device, build, options = open_device(0), cl.Program.build, []
    if not device.divides_exactly:
        pytest.skip("this device cannot")
    monkeypatch.setattr(cl.Program, "build", lambda self, given: options.append(given) or build(self, given))
    device.build.cache_clear()
    assert nk.compile(nk.parse(QUOTIENT), backend="opencl")([6.0, 41.0], [3.0, 41.0]).tolist() == [2, 1]
    assert options and all("-cl-fp32-correctly-rounded-divide-sqrt" in given for given in options)


def test_a_device_that_cannot_declines_division_unless_asked(monkeypatch):
    monkeypatch.setattr(open_device(0), "divides_exactly", False)
    exact, loose = (
        nk.compile(nk.parse(QUOTIENT), backend=[OpenCL(), "numpy"], exact=e) for e in (True, False)
    )
    assert (exact.placement["y"].backend, loose.placement["y"].backend) == ("numpy", "opencl")


def test_a_device_that_flushes_declines_a_subnormal_guard(monkeypatch):
    monkeypatch.setattr(open_device(0), "keeps_subnormals", False)
    program = nk.compile(nk.parse(GUARDED), backend=["opencl", "numpy"])
    assert {placement.backend for placement in program.placement.values()} == {"numpy"}
    np.testing.assert_allclose(program([0.0, 1.0]), [np.log(1e-38), 0], rtol=1e-6)
