"""A slip in a call gets an error that names it."""

import copy
import pickle

import onnx
import pytest

import nnkit as nk

MODEL = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 19]> g (float[n] x) => (y) { a = Neg(x) y = Relu(a) }'
)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: nk.save("g.onnx", g), "a graph and then a path"),
        (lambda g: nk.load(MODEL, shapes=[1]), "a dict by input name"),
        (lambda g: nk.load(MODEL, outputs=0), "a list of value names"),
        (lambda g: g.why("y", axis="n"), "has no axis 'n'"),
        (pickle.dumps, "nk.save"),
        (
            lambda g: nk.trace(nk.op("misuse.twice", shape=(4,))(lambda x: x * 2), nk.spec("f32[3]")),
            "misuse.twice",
        ),
    ],
)
def test_a_slip_is_named(call, message):
    with pytest.raises(nk.NNKitError, match=message):
        call(nk.load(MODEL))


def test_ends_may_be_values_or_any_iterable_of_names():
    g = nk.load(MODEL)
    assert [node.op for node in nk.load(MODEL, inputs=g["a"], outputs=iter(["y"])).nodes] == ["relu"]


def test_a_graph_is_its_own_copy_and_no_sequence():
    g = nk.load(MODEL)
    assert copy.deepcopy({"model": g})["model"] is copy.copy(g) is g
    with pytest.raises(TypeError, match="not iterable"):
        list(g)


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_the_text_form_takes_any_line_end(end):
    g = nk.zoo.mlp()
    assert str(nk.parse(str(g).replace("\n", end), g.constants)) == str(nk.parse(str(g), g.constants))
