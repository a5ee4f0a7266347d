"""OpenCL allows a device to divide loosely and to flush subnormals. Neither may change a result."""

import numpy as np
import pytest

import nnkit as nk
from nnkit.backends.opencl import OpenCL
from nnkit.backends.opencl.device import open_device
from nnkit.backends.recent import Recent
from tests.support.opencl import require_device

require_device()
cl = pytest.importorskip("pyopencl")
GUARDED = "graph(x: f32[2]) { e: f32[] = const 1e-38\n t = add(x, e)\n y = log(t)\n return y }"
QUOTIENT = "graph(a: f32[2], b: f32[2]) { y = div(a, b)\n return y }"


def test_kernels_are_built_to_divide_correctly(monkeypatch):
    device, build, options = open_device(0), cl.Program.build, []
    if not device.divides_exactly:
        pytest.skip("this device cannot")
    monkeypatch.setattr(cl.Program, "build", lambda self, given: options.append(given) or build(self, given))
    monkeypatch.setattr(device, "kernels", Recent(8))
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


def test_a_device_without_float64_declines_what_needs_it(monkeypatch):
    monkeypatch.setattr(open_device(0), "has_doubles", False)
    text = "graph(x: f32[n, 9]) { y = reduce_sum(x, axes=(0,))\n z = reduce_sum(x, axes=(1,))\n return y, z }"
    placement = nk.compile(nk.parse(text), backend=["opencl", "numpy"]).placement
    assert "no float64" in placement["y"].declined["opencl"]
    assert placement["z"].backend == "opencl"


def test_a_product_and_a_sum_are_rounded_apart():
    @nk.op("opencl_test.product_less")
    def product_less(a, b):
        return a * a - b

    a = np.full(19, 1 + 2.0**-12, np.float32)
    graph = nk.trace(product_less, a, a)
    assert not nk.compile(graph, backend="opencl")(a, a * a).any()
