"""Running one op on OpenCL, beside the NumPy kernel."""

from dataclasses import dataclass

import numpy as np

import nnkit as nk
from nnkit.ir import Builder, Type, emit
from nnkit.ops import Arrays, run_graph


@dataclass
class Constant:
    """Marks an operand that is part of the graph, and not fed to it."""

    array: np.ndarray


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def one_node(op, *operands, **attrs):
    """A graph of one node that is named after its op, and the arrays to feed it."""
    with Builder() as builder:
        values = [
            builder.constant(x.array)
            if isinstance(x, Constant)
            else builder.input("x", Type(x.dtype, x.shape))
            for x in operands
        ]
        emit(op, *values, **attrs)
    graph = builder.finish(builder.nodes[0].outputs)
    return graph, [np.asarray(x) for x in operands if not isinstance(x, Constant)]


def check(op, *operands, backend="opencl", tolerance=5e-5, **attrs):
    graph, arrays = one_node(op, *operands, **attrs)
    feeds = {value.name: array for value, array in zip(graph.inputs, arrays, strict=True)}
    results = nk.compile(graph, backend=backend, optimize=False, exact=False).run(feeds).values()
    for result, expected in zip(results, run_graph(Arrays(), graph, arrays), strict=True):
        if expected.dtype == np.float32:
            np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(result, expected, strict=True)
