"""Holding a traced graph against the JAX function that it came from."""

import jax
import numpy as np

import nnkit as nk
from nnkit.ir import find_op
from nnkit.ir.verifier import verify
from nnkit.shapes import evaluate

SIZES = ({"b": 1, "n": 5}, {"b": 3, "n": 8})


def example(type_, sizes, rng):
    """Floats near 0, or integers of which many are negative or too large to be an index."""
    shape = [evaluate(size, sizes) for size in type_.shape]
    array = rng.integers(-9, 10, shape) if type_.dtype.kind in "iu" else rng.standard_normal(shape)
    return np.asarray(array > 0 if type_.dtype == bool else array).astype(type_.dtype)


def assert_same(ours, theirs, tolerance=2e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        if y.dtype.kind in "biu":
            np.testing.assert_array_equal(x, y)
        else:
            np.testing.assert_allclose(x.astype(complex), y.astype(complex), tolerance, tolerance)


def reference(function):
    """JAX's own result, compiled in a hurry."""
    return jax.jit(lambda *args: function(*args), compiler_options={"xla_backend_optimization_level": 0})


def opaque_ops(graph):
    return {node.op.rpartition(".")[2] for node in graph.walk() if find_op(node.op).family == "opaque"}


def check(function, *specs, backend="numpy", optimize=False, **options):
    """Trace, and compare with JAX at two sizes. Returns the graph."""
    types = list(map(nk.spec, specs))
    graph = nk.trace(function, *types, **options)
    assert not graph.problems
    verify(graph)
    program, rng = nk.compile(graph, backend=backend, optimize=optimize), np.random.default_rng(0)
    for sizes in SIZES[: 2 if graph.symbols else 1]:
        arrays = [example(type_, sizes, rng) for type_ in types]
        assert_same(program(*arrays), reference(function)(*arrays))
    return graph
