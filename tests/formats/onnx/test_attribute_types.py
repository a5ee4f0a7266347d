"""An attribute of the wrong type is a problem of its node, and is neither guessed at nor saved."""

import onnx
import onnx.parser
import pytest

import nnkit as nk


def model_of(call):
    header = '<ir_version: 9, opset_import: ["": 18]>'
    return onnx.parser.parse_model(f"{header} g (float[2, 2] x) => (float[?, ?] y) {{ y = {call} }}")


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(
    "call",
    [
        'LeakyRelu<alpha="a">(x)',
        "Elu<alpha=[1.0, 2.0]>(x)",
        "Concat<axis=[0]>(x, x)",
        'Gemm<transA="no">(x, x)',
    ],
)
def test_in_an_onnx_file(call, lower, tmp_path):
    graph = nk.load(model_of(call), lower=lower)
    with pytest.raises(nk.NNKitError, match="must have the type"):
        nk.save(graph, tmp_path / "model.onnx")


def test_a_whole_number_serves_as_a_float(tmp_path):
    nk.save(nk.load(model_of("LeakyRelu<alpha=2>(x)"), lower=False), tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").graph.node[0].attribute[0].f == 2


@pytest.mark.parametrize(
    "call",
    [
        'gelu(x, approximate="none")',
        'reduce_sum(x, axes=(1,), keepdims="no")',
        "leaky_relu(x, slope=None)",
        "hard_sigmoid(x, slope=(1, 2))",
        'clip(x, low="a")',
    ],
)
def test_in_a_core_op(call, tmp_path):
    graph = nk.parse(f"graph g(x: f32[2, 2]) {{\n y = {call}\n return y\n}}")
    with pytest.raises(nk.NNKitError, match=r"must be (a number|True or False)"):
        nk.save(graph, tmp_path / "model.onnx")
