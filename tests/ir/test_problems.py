"""Whose fault a problem is, whether its fix works, and what only looks wrong."""

import re

import numpy as np
import onnx
import pytest

import nnkit as nk
from nnkit.formats.onnx.ops import indexing
from nnkit.ops import linear


def load(text, shapes=None, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.ones(s, "f"), k) for k, s in weights.items()
    )
    return nk.load(model, shapes=shapes)


def fixes(graph):
    return re.findall(r"(\w+) '(\w+)'[a-z ]+\[(.*?)\]", graph.problems[0].message.rpartition("Fix:")[2])


def test_a_bug_in_nnkit_is_not_laid_to_the_model(monkeypatch):
    monkeypatch.setattr(indexing, "positions", lambda *_: None + 1)
    monkeypatch.setattr(linear, "common_dtype", lambda *_: None + 1)
    for graph in (
        load("g (float[3, 3] x) => (float[3, 3] y) { y = Trilu(x) }"),
        nk.parse("graph(x: f32[3, 3]) { y = matmul(x, x) \n return y }"),
    ):
        assert [problem.kind for problem in graph.problems] == ["internal"]
        with pytest.raises(
            nk.NNKitError, match=r"TypeError.* at test_problems.py:\d+. This is a bug in nnkit"
        ):
            nk.compile(graph)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: load("g (float[3] x) => (float y) { y = Transpose<perm = 3>(x) }"), "perm.*INTS"),
        (lambda: load("g (float[3] x) => (float y) { y = Gather(x) }"), "input size 1"),
        (lambda: load("g (float[3] x) => (float y) <int64[2] a = {0, 0}> { y = Unsqueeze(x, a) }"), "once"),
        (lambda: load("g (float[3] x) => (float y) <int64[2] a = {1, 1}> { y = Tile(x, a) }"), "one count"),
        (
            lambda: load("g (float[3] x) => (float y) <int64[2] a = {0, 0}> { y = CumSum(x, a) }"),
            "one number",
        ),
        (lambda: load("g (float[1, 1, 3] x) => (float y) { y = MaxPool(x) }"), "kernel_shape"),
        (
            lambda: nk.parse("graph(x: f32[3]) { y = transpose(x, perm=0) \n return y }"),
            "perm must be a tuple",
        ),
    ],
)
def test_a_node_that_breaks_its_definition_is(make, cause):
    (problem,) = make().problems
    assert problem.kind == "shape" and re.search(cause, problem.message)


STRIDED = "c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w) r = Relu(c)"


def test_a_value_that_the_other_follows_is_never_told_to_change():
    graph = load(f"g (float[1, 8, 32, 32] x) => (float y) {{ {STRIDED} y = Add(r, x) }}", w=(8, 8, 3, 3))
    assert fixes(graph) == [("give", "r", "1, 8, 32, 32"), ("bring", "x", "1, 8, 16, 16")]


def test_a_concat_keeps_its_own_axis():
    text = f"g (float[1, 8, 32, 32] x) => (float y) {{ {STRIDED} y = Concat<axis = 1>(r, x) }}"
    assert ("give", "r", "1, 4, 32, 32") in fixes(load(text, w=(4, 8, 3, 3)))


def test_another_feed_is_advised_only_if_the_whole_model_takes_it():
    text = "g (float[1, {}] x) => (float y, float z) {{ y = MatMul(x, w) z = {} }}"
    assert fixes(load(text.format(5, "Neg(x)"), w=(4, 2))) == [("give", "w", "5, 2"), ("feed", "x", "1, 4")]
    assert not load(text.format(4, "Neg(x)"), w=(4, 2)).problems
    assert ("feed", "x", "1, 4") not in fixes(load(text.format(5, "Add(x, b)"), w=(4, 2), b=5))


def test_a_fixed_reshape_that_would_have_to_change_too_is_named():
    text = """g (float[N, 2, {}] x) => (float y) <int64[2] to = {{0, {}}}> {{
        flat = Reshape(x, to) y = MatMul(flat, w) }}"""
    message = load(text.format(5, 10), w=(8, 3)).problems[0].message
    assert "feed 'x' the shape [N, 2, 4] and let the reshape 'Reshape' follow it." in message
    assert "feed 'x' the shape [N, 2, 4]." in load(text.format(5, -1), w=(8, 3)).problems[0].message


def test_a_shared_weight_is_not_told_to_change_for_all_its_readers():
    text = "g (float[1, 5] x, float[1, 4] v) => (float y, float z) { y = MatMul(x, w) z = MatMul(v, w) }"
    assert fixes(load(text, w=(4, 2)))[0] == ("bring", "w", "5, 2")


@pytest.mark.parametrize("declared", ["float[N, 7]", "float[1, 8]", "float[N]", "double[N, 8]"])
def test_an_output_that_is_declared_otherwise_is_reported_and_still_runs(declared):
    graph = load(f"g (float[N, 8] x) => ({declared} y) {{ y = Neg(x) }}")
    for version in (graph, nk.optimize(graph)):
        (warning,) = version.warnings
        assert warning.node == "Neg" and "f32[N, 8]" in warning.message and "1 warning" in repr(version)
    assert nk.compile(graph, backend="numpy")(np.ones((2, 8), "f")).shape == (2, 8)


def test_an_output_that_is_declared_with_the_name_of_another_size_is_reported():
    assert load("g (float[N] x) => (float[N] y) { y = Concat<axis = 0>(x, x) }").warnings


@pytest.mark.parametrize(
    ("ends", "shapes"),
    [
        ("(float[N, 8] x) => (float[N, 8] y)", None),
        ("(float[N, 8] x) => (float[other, ?] y)", None),
        ("(float[N, 8] x) => (float[N, 8] y)", {"x": "2, 8"}),
        ("(float[1, 8] x) => (float[1, 8] y)", {"x": "batch, 8"}),
    ],
)
def test_a_declaration_that_can_hold_is_not(ends, shapes):
    assert not load(f"g {ends} {{ y = Neg(x) }}", shapes).warnings
