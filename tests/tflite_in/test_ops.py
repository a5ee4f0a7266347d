"""Every op against LiteRT's reference kernels."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tflite")

import nnkit as nk
from nnkit.formats.tf_common.dialect import LOWERINGS
from tests.support import models, tflite
from tests.support.results import assert_close, evaluated
from tests.support.tflite_cases import FLOAT_CASES, INTEGER_CASES

# On codes, these go through floats, which round in another order than LiteRT.
WITHIN_A_STEP = ("L2_NORMALIZATION", "LOG_SOFTMAX", "RSQRT", "SQRT", "RESIZE_BILINEAR-uint8")
COMPLEX = ("RFFT2D", "REAL", "IMAG", "COMPLEX_ABS")  # ONNX Runtime has no complex numbers
TESTED_WITH_THE_READER = {"Convolution2DTransposeBias", "DENSIFY", "IF", "STABLEHLO_COMPOSITE", "WHILE"}


def label(operator):
    return f"{operator.op}-{operator.outputs[0].dtype}"


def prepared(operator, folder):
    tables, inputs = tflite.single(operator)
    path, rng = tflite.saved(tables, folder), np.random.default_rng(0)
    arrays = [tensor.random(rng, size=5) for tensor in inputs]
    # The reference LRN leaves out the last channel of each window, unlike the usual kernel and TensorFlow.
    kernels = "BUILTIN" if operator.op == "LOCAL_RESPONSE_NORMALIZATION" else "BUILTIN_REF"
    return nk.load(path), arrays, tflite.reference(path, arrays, kernels)


@pytest.mark.parametrize("operator", FLOAT_CASES + INTEGER_CASES, ids=label)
def test_op_matches_litert(operator, tmp_path):
    graph, arrays, expected = prepared(operator, tmp_path)
    steps = label(operator).startswith(WITHIN_A_STEP)
    assert_close(evaluated(graph, arrays), expected, steps)
    assert_close(evaluated(nk.optimize(graph), arrays), expected, steps)


@pytest.mark.parametrize(
    "operator", {label(op): op for op in INTEGER_CASES if "uint8" not in label(op)}.values(), ids=label
)
def test_integer_op_matches_on_xla(operator, tmp_path):
    graph, arrays, expected = prepared(operator, tmp_path)
    results = nk.compile(graph, backend="xla").run(dict(zip(map(str, graph.inputs), arrays, strict=True)))
    assert_close(results.values(), expected, label(operator).startswith(WITHIN_A_STEP))


@pytest.mark.parametrize(
    "operator", [op for op in FLOAT_CASES + INTEGER_CASES if op.op not in COMPLEX], ids=label
)
def test_op_saved_as_onnx_matches(operator, tmp_path):
    pytest.importorskip("onnxruntime")
    graph, arrays, expected = prepared(operator, tmp_path)
    if any(node.dialect == "tflite" for node in graph.nodes):
        with pytest.raises(nk.NNKitError, match=operator.op):  # its shapes depend on data
            nk.save(graph, tmp_path / "model.onnx")
        return
    nk.save(graph, tmp_path / "model.onnx")
    feeds = dict(zip(map(str, graph.inputs), arrays, strict=True))
    assert_close(
        models.onnx_runtime(tmp_path / "model.onnx", feeds, optimize=True).values(),
        expected,
        label(operator).startswith(WITHIN_A_STEP),
    )


def test_every_op_has_a_case():
    nk.ir.find_op("tflite.ADD")
    supported = {name.removeprefix("tflite.") for name in LOWERINGS if name.startswith("tflite.")}
    assert supported == {operator.op for operator in FLOAT_CASES + INTEGER_CASES} | TESTED_WITH_THE_READER
