"""By default a NaN or a huge number reaches only the results that read it, as in ONNX Runtime."""

import numpy as np
import onnx
import pytest

import nnkit as nk
from tests.support import models
from tests.support.runtime import BACKENDS

LAYERS = {
    "wide": ("Conv<pads = [1, 1, 1, 1]>", (1, 64, 28, 28), (64, 64, 3, 3)),
    "thin": ("Conv<pads = [1, 1, 1, 1]>", (1, 3, 16, 16), (8, 3, 3, 3)),
    "uneven phases": ("ConvTranspose<strides = [2, 2]>", (1, 4, 9, 9), (4, 5, 3, 3)),
    "even phases": ("ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>", (1, 4, 9, 9), (4, 5, 4, 4)),
    "gaps": ("ConvTranspose<strides = [3, 2], dilations = [1, 3], group = 2>", (1, 4, 9, 9), (4, 3, 2, 3)),
}


def model_of(body, **inputs):
    declared = ", ".join(f"float{list(array.shape)} {name}" for name, array in inputs.items())
    header = '<ir_version: 11, opset_import: ["": 23]>'
    return onnx.parser.parse_model(f"{header} g ({declared}) => (float[?, ?, ?, ?] y) {{ y = {body} }}")


def assert_as_in_onnx_runtime(model, feeds):
    expected = models.onnx_runtime(model, feeds)["y"]
    for backend in BACKENDS:
        y = nk.compile(nk.load(model), backend=backend).run(feeds)["y"]
        np.testing.assert_allclose(y, expected, rtol=1e-2, atol=1e-4, err_msg=backend)


@pytest.mark.parametrize(
    ("layer", "spoiled"),
    [*((name, "x") for name in LAYERS), ("uneven phases", "w"), ("even phases", "w"), ("gaps", "w")],
)
def test_a_conv_keeps_a_bad_number_in_its_windows(layer, spoiled):
    op, *shapes = LAYERS[layer]
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes)
    if spoiled == "x":
        x[0, 0, 1, 2], x[0, 1, 6, 6] = np.nan, 1e6
    else:
        w[0, 0, 1, 0] = np.inf
    model = model_of(f"{op}(x, w)", x=x)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w / 24, "w"))
    assert_as_in_onnx_runtime(model, {"x": x})


def test_attention_over_huge_values_stays_finite():
    q = np.random.default_rng(0).standard_normal((1, 2, 8, 4), np.float32) / 10
    feeds = {"q": q, "v": np.full_like(q, 1e38)}
    assert_as_in_onnx_runtime(model_of("Attention(q, q, v)", **feeds), feeds)
