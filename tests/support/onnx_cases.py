"""The node cases of the `onnx` package, and the hand-written traps in tests/cases."""

import functools
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

TRAPS = Path(__file__).parent.parent / "cases"

_T = onnx.TensorProto
_STANDARD = {
    *(_T.BOOL, _T.FLOAT16, _T.BFLOAT16, _T.FLOAT, _T.DOUBLE),
    *(_T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64),
}


@functools.cache
def node_cases():
    """By name, all the cases in the default domain."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return {c.name: c for c in cases if c.model and all(not n.domain for n in c.model.graph.node)}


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
