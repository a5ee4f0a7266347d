"""In every dialect, an attribute that a lowering neither takes nor declares is a problem of its node."""

import jax
import numpy as np
import onnx
import pytest

import nnkit as nk
from tests.support import graphdef, tflite
from tests.support.tflite import RELU, Operator, Tensor, table


def assert_names(graph, attribute):
    (problem,) = graph.problems
    assert (problem.node, problem.kind) == ("y", "unsupported")
    assert attribute in problem.message
    with pytest.raises(nk.NNKitError, match=attribute):
        nk.compile(graph)


@pytest.mark.parametrize(
    ("call", "attribute"),
    [
        ("Relu<odd = 1>(x)", "odd"),
        ("Softmax<opset = 11>(x)", "opset"),  # a function may ask for this, but a file cannot set it
        ("MaxPool<kernel_shape = [2], odd = 1>(x)", "odd"),  # it passes its attributes on
        ("CenterCropPad<odd = 1>(x, shape)", "odd"),  # it lowers by its definition
        ("Attention<odd = 1, q_num_heads = 1, kv_num_heads = 1>(x, x, x)", "odd"),
        ("com.microsoft.FusedConv<odd = 1>(x, x)", "odd"),  # it has no schema
    ],
)
def test_onnx(tmp_path, call, attribute):
    head = '<ir_version: 10, opset_import: ["" : 23, "com.microsoft": 1]>'
    body = f"g (float[1, 2, 4] x) => (float y) <int64[3] shape = {{1, 2, 2}}> {{ [y] y = {call} }}"
    onnx.save(onnx.parser.parse_model(f"{head} {body}"), tmp_path / "model.onnx")
    assert_names(nk.load(tmp_path / "model.onnx"), attribute)


@pytest.mark.parametrize("shape", [(2, 3), None])
@pytest.mark.parametrize(("op", "attribute"), [("Relu", "odd"), ("Elu", "scale"), ("Shape", "out")])
def test_graphdef(tmp_path, op, attribute, shape):
    pytest.importorskip("tensorboard")
    path, x = tmp_path / "model.pbtxt", graphdef.placeholder("x", shape)
    path.write_text(x + graphdef.node("y", op, "x", T="type: DT_FLOAT", _class="x"), "utf-8")
    assert not nk.load(path).problems
    path.write_text(x + graphdef.node("y", op, "x", **{attribute: 2}), "utf-8")
    assert_names(nk.load(path), attribute)


def one_operator(folder, op, inputs, result, options):
    return tflite.saved(tflite.single(Operator(op, inputs, [result], options))[0], folder)


def test_tensorflow_lite(tmp_path):
    options = table("LeakyReluOptions", alpha=0.5)
    assert_names(nk.load(one_operator(tmp_path, "RELU", [Tensor((3,))], Tensor(name="y"), options)), "alpha")


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_an_activation_is_neither_dropped_nor_applied_to_codes(tmp_path, dtype):
    x, y = (Tensor((3,), dtype, 0.1, 9, name=name) for name in "xy")
    options = table("ConcatenationOptions", fusedActivationFunction=RELU)
    assert_names(nk.load(one_operator(tmp_path, "CONCATENATION", [x], y, options)), "fused_activation")


def test_custom_options_mean_nothing_to_a_builtin_op(tmp_path):
    from flatbuffers import flexbuffers

    operator = Operator("LEAKY_RELU", [Tensor((2,))], [Tensor()], table("LeakyReluOptions", alpha=0.5))
    tables, x = tflite.single(operator)[0], np.float32([-2, 1])
    tables.subgraphs[0].operators[0].customOptions = list(flexbuffers.Dumps({"alpha": 3.0}))
    path = tflite.saved(tables, tmp_path)
    assert nk.compile(nk.load(path), backend="numpy")(x).tolist() == tflite.reference(path, [x])[0].tolist()


@pytest.mark.parametrize("parameter", [1, object()])  # a node's attributes hold only plain data
def test_jax_runs_an_equation_with_an_unknown_parameter_as_it_is(monkeypatch, parameter):
    jax_rule = jax.lax.neg_p.abstract_eval
    monkeypatch.setattr(jax.lax.neg_p, "abstract_eval", lambda x, odd=None: jax_rule(x))
    graph = nk.trace(lambda x: jax.lax.neg_p.bind(x, odd=parameter), nk.spec("f32[3]"))
    (node,) = graph.nodes
    assert node.op == "jax.opaque.neg" and node.attrs["equation"].eqn.params == {"odd": parameter}
