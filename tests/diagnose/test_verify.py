import numpy as np
import pytest

import nnkit as nk
from nnkit.diagnose import VerificationError, verify
from nnkit.ir.text.parser import parse_example
from nnkit.ops.build import constant
from nnkit.passes.presets import select
from tests.support import models


@nk.rule("relu")
def relu_is_abs(graph, node):
    return nk.emit("abs", node.inputs[0])


@nk.rule("neg")
def any_two_cancel(graph, node):
    inner = graph.producer(node.inputs[0])
    return inner.inputs[0] if inner and inner.op in ("neg", "exp") else nk.Declined("nothing to cancel")


def failure(graph, passes, verify=True):
    with pytest.raises(VerificationError) as caught:
        nk.optimize(graph, passes=passes, verify=verify)
    return caught.value


def assert_reproduces(error, rule, folder):
    assert error.rule == rule.name and rule.name in str(error) and len(error.reproducer.nodes) <= 5
    for file in ("reproducer.onnx", "reproducer.nnk"):
        nk.save(error.reproducer, folder / file)
    assert failure(nk.load(folder / "reproducer.nnk"), [rule], error.feeds).rule == rule.name


def test_first_wrong_use_of_a_rule_is_named(tmp_path):
    graph = parse_example(
        "graph g(x: f32[n, 4]) {\n a = neg(x)\n b = neg(a)\n c = sin(b)\n d = exp(c)\n e = neg(d)\n"
        " f = relu(e)\n return f\n}"
    )
    error = failure(graph, [any_two_cancel, relu_is_abs])
    assert error.rewrite.node == "e" and [node.op for node in error.reproducer.nodes] == ["exp", "neg"]
    assert_reproduces(error, any_two_cancel, tmp_path)


def test_given_feeds_decide():
    graph = parse_example("graph g(x: f32[2]) {\n y = relu(x)\n return y\n}")
    assert nk.optimize(graph, passes=[relu_is_abs], verify={"x": [1, 2]}).nodes[0].op == "abs"
    assert failure(graph, [relu_is_abs], [{"x": [1, 2]}, {"x": [-1, 2]}]).feeds["x"].tolist() == [-1, 2]
    with pytest.raises(nk.NNKitError, match="no input 'z'"):
        nk.optimize(graph, verify={"z": [1, 2]})


def test_lost_nan_and_a_change_of_one_in_a_large_integer():
    @nk.rule("sub")
    def cancel(graph, node):
        return (
            node.inputs[0]
            if node.output.dtype == np.int64
            else nk.emit("broadcast", np.float32(0), shape=(2,))
        )

    floats = parse_example("graph g(x: f32[2]) {\n y = sub(x, x)\n return y\n}")
    integers = parse_example("graph g(x: i64[2]) {\n k: i64[] = const 1\n y = sub(x, k)\n return y\n}")
    assert "NaN" in str(failure(floats, [cancel], {"x": [np.inf, 1]}))
    assert failure(integers, [cancel], {"x": [2**60, 2**61]}).rule == "cancel"


def test_rule_that_replaces_a_constant(tmp_path):
    @nk.rule("mul")
    def round_factor(graph, node):
        factor = node.inputs[1]
        return {factor: constant(factor.data.round())} if factor.data % 1 else nk.Declined("it is whole")

    graph = parse_example("graph g(x: f32[8]) {\n k: f32[] = const 2.5\n y = mul(x, k)\n return y\n}")
    assert_reproduces(failure(graph, [round_factor]), round_factor, tmp_path)


def test_small_errors_that_add_up_are_bisected():
    @nk.rule("abs")
    def slightly_more(graph, node):
        return node.inputs[0] * 1.00004

    lines = "".join(f" v{i + 1} = abs(v{i})\n" for i in range(8))
    graph = parse_example(f"graph g(v0: f32[2]) {{\n{lines} return v8\n}}")
    assert failure(graph, [slightly_more], {"v0": [1.5, 2.5]}).rewrite.node == "v3"


def test_wrong_rule_inside_a_loop_is_named(tmp_path):
    import jax

    graph = nk.trace(lambda x: jax.lax.map(jax.nn.relu, x), nk.spec("f32[n, 8]"))
    assert_reproduces(failure(graph, [*select(), relu_is_abs]), relu_is_abs, tmp_path)


def test_random_ops_raise_no_alarm():
    graph = parse_example(
        'graph g(x: f32[4]) {\n r = random(shape=(4,), dtype=f32, distribution="normal", stream=0)\n'
        " a = neg(r)\n b = neg(a)\n y = add(x, b)\n return y\n}"
    )
    assert len(nk.optimize(graph, verify=True).nodes) == 2


def test_wrong_rule_among_the_defaults_on_resnet50(model_path, tmp_path):
    @nk.rule("conv")
    def mirror_padding(graph, node):
        if node.attrs["pads"] != ((1, 1), (1, 1)) or node.output.shape[1] != 512:
            return nk.Declined("not a late 3x3 convolution")
        return node.replace(pads=((2, 0), (1, 1)))

    error = failure(nk.load(model_path("resnet50")), [*select(), mirror_padding], models.feeds("resnet50"))
    assert_reproduces(error, mirror_padding, tmp_path)


@pytest.mark.parametrize("name", ["minilm_int8", "piper"])
def test_models_that_amplify_rounding_blame_no_innocent_rule(name, model_path):
    graph = nk.load(model_path(name))
    fast = nk.optimize(graph, verify=models.feeds(name, length=9))
    last = fast.producer(fast.outputs[0])

    @nk.rule(last.op)
    def louder(graph, node):
        return node.replace() * 1.5 if node.output == last.output and node.op != "mul" else None

    with pytest.raises(VerificationError, match="louder"):
        verify(graph, nk.optimize(fast, passes=[louder]))
