"""Core ops, a built-in rule and a backend, each added with no change to any other file."""

import sys
from pathlib import Path

import numpy as np

import nnkit as nk
from nnkit.ir import Trait, emit
from nnkit.ops.composite import composite
from nnkit.passes.rule import family
from tests.support.models import onnx_runtime


@composite("cube", "elementwise", traits=Trait.ELEMENTWISE)
def cube(x):
    """`x³`."""
    return x * x * x


@composite("share", "norm")
def share(x, *, axis=-1, whole=1.0):
    """Each element's part of the sum along an axis."""
    return x * whole / emit("reduce_sum", x, axes=(axis,), keepdims=True)


@family("cleanup")("pow", example="(x: f32[4]) { k: f32[] = const 3.0; y = pow(x, k) }")
def power_as_cube(graph, node):
    """A third power is a cube."""
    x, exponent = node.inputs
    return emit("cube", x) if exponent.is_constant and exponent.data.tolist() == 3 else None


class Cubes(nk.Backend):
    name = "cubes"

    def check(self, node, context):
        return None if node.op == "cube" else "it only cubes"

    def create(self, node, context):
        return lambda x: x**3


folder, x = Path(sys.argv[1]), np.float32([[1, 2, -1], [2, 0, 2]])
text = "graph(x: f32[n, 3]) {\n k: f32[] = const 3.0\n c = pow(x, k)\n y = share(c, whole=16.0)\n return y }"
expected = [[2, 16, -2], [8, 0, 8]]
graph = nk.optimize(nk.parse(text), verify=True)
assert [node.op for node in graph.nodes] == ["cube", "share"]
assert "cube" in graph.draw().svg and "share" in graph.draw().svg
for backend in sys.argv[2:]:
    program = nk.compile(graph, backend=backend)
    assert {program.placement[node.name].backend for node in graph.nodes} == {backend}
    assert program(x).tolist() == expected
assert nk.compile(graph, backend=[Cubes(), "numpy"])(x).tolist() == expected
for name in ("new.nnk", "new.onnx"):
    nk.save(graph, folder / name)
assert nk.compile(nk.load(folder / "new.nnk"))(x).tolist() == expected
assert onnx_runtime(folder / "new.onnx", {"x": x})["y"].tolist() == expected
