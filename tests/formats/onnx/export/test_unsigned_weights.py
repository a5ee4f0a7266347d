"""Saved 8-bit products are right in ONNX Runtime with its defaults, and with `session.x64quantprecision`."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import nnkit as nk
from nnkit.runtime.examples import generate
from tests.support import models
from tests.support.saving import saved, session

ort = pytest.importorskip("onnxruntime")

ROUNDED = "q = QuantizeLinear(x, step, zero)"
LAYER = "d = DequantizeLinear(q, step, zero) p = {}(d, f) r = QuantizeLinear(p, wide, zero)"
LAYER += " y = DequantizeLinear(r, wide, zero)"
WEIGHTS = "f = DequantizeLinear(w, step, centre)"
MATMUL = LAYER.format("MatMul")
BODIES = {
    "matmul": f"{ROUNDED} {WEIGHTS} {MATMUL}",
    "no zero point": f"{ROUNDED} f = DequantizeLinear(w, step) {MATMUL}",
    "per column": f"{ROUNDED} f = DequantizeLinear(w, steps, centres) {MATMUL}",
    "trained": f"{ROUNDED} c = QuantizeLinear(floats, step, centre) f = DequantizeLinear(c, step, centre) "
    + MATMUL,
    "shared": f"{ROUNDED} {WEIGHTS} d = DequantizeLinear(q, step, zero) h = MatMul(d, f) y = MatMul(h, f)",
    "conv": f"{ROUNDED} {WEIGHTS} {LAYER.format('Conv')}",
    "MatMulInteger": f"{ROUNDED} y = MatMulInteger(q, w, zero)",
    "MatMulInteger per column": f"{ROUNDED} y = MatMulInteger(q, w, zero, centres)",
    "MatMulInteger of two inputs": f"{ROUNDED} c = QuantizeLinear(x, step, centre) y = MatMulInteger(q, c)",
    "QLinearMatMul": f"{ROUNDED} y = QLinearMatMul(q, step, zero, w, step, centre, wide, zero)",
    "ConvInteger": f"{ROUNDED} y = ConvInteger(q, w, zero)",
    "QLinearConv": f"{ROUNDED} y = QLinearConv(q, step, zero, w, step, centre, wide, zero)",
}


def assert_right_in_every_session(model, feeds, expected):
    careful = ort.SessionOptions()
    careful.add_session_config_entry("session.x64quantprecision", "1")
    for options in (None, careful):
        found = ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0]
        assert models.relative_error(found, expected) < 0.01
    # A CPU with VNNI hides saturation, so look at the weights too.
    signed = [t for t in model.graph.initializer if t.data_type == onnx.TensorProto.INT8 and len(t.dims) > 1]
    assert all(np.abs(onnx.numpy_helper.to_array(t).astype(int)).max() <= 64 for t in signed)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("zero", [np.uint8(128), np.int8(0)], ids=["uint8", "int8"])
@pytest.mark.parametrize("case", BODIES)
def test_a_file_with_large_int8_weights_is_saved_so_that_it_cannot_saturate(case, zero, optimize):
    rng, shape = np.random.default_rng(0), (16, 16, 1, 1) if "Conv" in BODIES[case] else (16, 16)
    codes = rng.integers(90, 128, shape, np.int8)
    constants = {"w": codes, "floats": codes / np.float32(100), "zero": zero, "centre": np.int8(0)}
    constants |= {"step": np.float32(0.01), "wide": np.float32(0.2), "steps": np.full(16, 0.01, "f")}
    constants["centres"] = rng.integers(-3, 4, 16, np.int8)
    header = '<ir_version: 10, opset_import: ["": 19]>'
    source = onnx.parser.parse_model(f"{header} g (float{list(shape)} x) => (y) {{ {BODIES[case]} }}")
    source.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(data), name) for name, data in constants.items()
    )
    feeds = {"x": rng.uniform(0.5, 1.2, shape).astype("f")}
    expected = ReferenceEvaluator(source).run(None, feeds)[0]
    graph = nk.load(source)
    assert_right_in_every_session(saved(nk.optimize(graph) if optimize else graph), feeds, expected)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("name", ["mlp", "resnet", "transformer"])
def test_what_nnkit_quantises_is_right_with_integer_kernels(name, per_channel):
    graph = getattr(nk.zoo, name)()
    samples = [generate(graph, seed=seed) for seed in range(4)]
    model = saved(nk.quantize(graph, samples, per_channel=per_channel))
    assert_right_in_every_session(model, samples[0], session(model).run(None, samples[0])[0])
