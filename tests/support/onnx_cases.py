"""ONNX models for tests: the `onnx` package's node cases, the traps in tests/cases, and small made ones."""

import functools
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import nnkit as nk
from nnkit.ir.verifier import verify
from nnkit.shapes import evaluate
from tests.support.models import onnx_runtime

TRAPS = Path(__file__).parent.parent / "cases"

_T = onnx.TensorProto
_STANDARD = {
    *(_T.BOOL, _T.FLOAT16, _T.BFLOAT16, _T.FLOAT, _T.DOUBLE),
    *(_T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64),
}


@functools.cache
def node_cases():
    """By name, all the cases in the default domain."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return {c.name: c for c in cases if all(not n.domain for n in c.model.graph.node)}


def is_standard(case):
    """Whether a case's inputs and outputs are all tensors of ordinary dtypes."""
    graph = case.model.graph
    return all(info.type.tensor_type.elem_type in _STANDARD for info in (*graph.input, *graph.output))


def as_array(data):
    if isinstance(data, list):
        return [as_array(item) for item in data]
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def assert_close(ours, theirs, rtol=1e-4, atol=1e-5):
    """Floats are close, and all else is equal. Lists are compared item by item."""
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair, rtol, atol)
        return
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    if theirs.dtype.kind in "biu":
        np.testing.assert_array_equal(ours, theirs)
    else:
        rtol = max(rtol, 2**-6) if theirs.dtype.name == "bfloat16" else rtol  # as ONNX's own runner does
        np.testing.assert_allclose(ours.astype(np.float64), theirs.astype(np.float64), rtol, atol)


def trap_runs(name):
    """(feeds, outputs) for each run of a trap; the outputs are None where the run must be refused."""

    def tensor(entry):
        return np.array(entry["data"], entry["dtype"]).reshape(entry["shape"])

    for run in json.loads((TRAPS / f"{name}.json").read_text())["runs"]:
        feeds = {key: tensor(entry) for key, entry in run["inputs"].items()}
        yield feeds, None if run.get("error") else [tensor(entry) for entry in run["outputs"]]


def one_node(op, inputs, opset=20, outputs=1, /, **attrs):
    """A model of one node, and its feeds.

    An input is a tuple, for random floats of that shape; `Fed(array)`; a constant; or None, to leave it out.
    """
    rng, feeds, constants, names = np.random.default_rng(0), {}, [], []
    for index, entry in enumerate(inputs):
        names.append("" if entry is None else f"in{index}")
        if isinstance(entry, tuple | Fed):
            feeds[names[-1]] = (
                entry.array if isinstance(entry, Fed) else rng.standard_normal(entry, np.float32)
            )
        elif entry is not None:
            array = np.asarray(entry)
            plain = array.dtype == float and not isinstance(entry, np.ndarray)
            constants.append(numpy_helper.from_array(array.astype(np.float32) if plain else array, names[-1]))
    domain, _, kind = op.rpartition(".")
    results = [f"out{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(kind, names, results, domain=domain, **attrs)],
        kind,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for k, v in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        constants,
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


class Fed:
    def __init__(self, array, dtype=None):
        self.array = np.asarray(array, dtype)


def from_text(text, opset=20, functions=""):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>\n{text}\n{functions}'
    )


def assert_shapes_hold(graph, arrays):
    """The formulas give the shapes of these arrays, by value name. Sizes from data are read off them."""
    sizes = {}
    pairs = [(graph[name], array) for name, array in arrays.items() if not isinstance(array, list)]
    pairs = [(value, array) for value, array in pairs if value.shape is not None]
    for value, array in pairs:
        for size, number in zip(value.shape, array.shape, strict=True):
            sizes.setdefault(str(size), number)
    for value, array in pairs:
        assert (value.dtype, tuple(evaluate(size, sizes) for size in value.shape)) == (
            array.dtype,
            array.shape,
        ), value


def assert_like_onnx_runtime(model, feeds, rtol=1e-4, atol=1e-5, backend="numpy"):
    """Results and shapes agree with ONNX Runtime's, before and after optimising. Returns the graph."""
    expected, graph = onnx_runtime(model, feeds), nk.load(model)
    assert not graph.problems
    verify(graph)
    assert_shapes_hold(graph, feeds | expected)
    for optimize in (False, True):
        results = nk.compile(graph, backend=backend, optimize=optimize).run(feeds)
        assert_close(list(results.values()), list(expected.values()), rtol, atol)
    return graph
