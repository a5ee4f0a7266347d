"""Running one op on OpenCL, beside the NumPy kernel."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest

import nnkit as nk
from nnkit.backends.opencl import OpenCL
from nnkit.ir import Builder, Type, emit
from nnkit.ops import Arrays, run_graph


def why_no_device():
    try:
        OpenCL()
    except nk.NNKitError as error:
        return str(error)
    return None


def require_device():
    if reason := why_no_device():
        pytest.skip(reason, allow_module_level=True)


@dataclass
class Constant:
    """Marks an operand that is part of the graph, and not fed to it."""

    array: np.ndarray


def normal(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def _node(builder, op, operands, attrs):
    """Add a node that is named after its op, and give the arrays to feed it."""
    values = [
        builder.constant(x.array) if isinstance(x, Constant) else builder.input("x", Type(x.dtype, x.shape))
        for x in operands
    ]
    emit(op, *values, **attrs)
    return [np.asarray(x) for x in operands if not isinstance(x, Constant)]


def one_node(op, *operands, **attrs):
    """A graph of one node, and the arrays to feed it."""
    with Builder() as builder:
        arrays = _node(builder, op, operands, attrs)
    return builder.finish(builder.nodes[0].outputs), arrays


@contextmanager
def together(backend="opencl", tolerance=5e-5):
    """Gives a `check` whose cases become one program, since each build of a program takes long."""
    cases = []
    yield lambda op, *operands, **attrs: cases.append((op, operands, attrs))
    with Builder() as builder:
        arrays = [array for case in cases for array in _node(builder, *case)]
    graph = builder.finish([value for node in builder.nodes for value in node.outputs])
    feeds = {value.name: array for value, array in zip(graph.inputs, arrays, strict=True)}
    results = nk.compile(graph, backend=backend, optimize=False, exact=False).run(feeds).values()
    for value, result, expected in zip(
        graph.outputs, results, run_graph(Arrays(), graph, arrays), strict=True
    ):
        node = graph.producer(value)
        case = f"{node.op} of {[str(x.type) for x in node.inputs]} with {dict(node.attrs)}"
        if expected.dtype == np.float32:
            np.testing.assert_allclose(result, expected, tolerance, tolerance, err_msg=case, strict=True)
        else:
            np.testing.assert_array_equal(result, expected, case, strict=True)


def check(op, *operands, tolerance=5e-5, **attrs):
    with together(tolerance=tolerance) as add:
        add(op, *operands, **attrs)
