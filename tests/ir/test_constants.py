"""A constant holds the values that it was given, for good, or is refused."""

import copy
import operator
import pickle

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import nnkit as nk


def adding(dtype, literal=""):
    return f"graph g(x: {dtype}[2]) {{\n w: {dtype}[2] = const {literal}\n y = add(x, w)\n return y\n}}"


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("i32", [2**40 + 5, 3]),
        ("i8", [300, 3]),
        ("f16", [1e6, 3.0]),
        ("f32", [1e39, 0.0]),
        ("bf16", [1e39, 0.0]),
    ],
)
def test_values_that_do_not_fit_are_refused(dtype, given):
    with pytest.raises(nk.NNKitError, match=r"constants\['w'\]"):
        nk.parse(adding(dtype), {"w": np.array(given)})
    with pytest.raises(nk.NNKitError, match=r"fit|cannot use"):
        nk.parse(adding(dtype, given))


def test_integers_come_through_unchanged_and_floats_may_be_rounded():
    for dtype, given in ("i64", np.array([2**63, 1], np.uint64)), ("f32", np.array([2**24 + 1, 1])):
        with pytest.raises(nk.NNKitError, match=f"holds {given[0]}"):
            nk.parse(adding(dtype), {"w": given})
    for dtype, given in (
        ("i8", [-128, 127]),
        ("f32", [0.1, np.inf]),
        ("f16", [np.nan, 2]),
        ("f32", [True, False]),
    ):
        held = nk.parse(adding(dtype), {"w": np.array(given)}).constants["w"]
        np.testing.assert_allclose(held, np.array(given, float), rtol=1e-7)


@pytest.mark.parametrize("member", ["constants", "defaults", "values"])
def test_what_a_graph_hands_out_refuses_changes_but_copies_freely(member):
    g = nk.parse("graph g(x: f32[] = const 3.0) {\n w: f32[] = const 2.0\n y = mul(x, w)\n return y\n}")
    mapping = getattr(g, member)
    name = next(iter(mapping))
    for change in (operator.setitem, lambda m, key, new: m.update({key: new}), lambda m, key, _: m.pop(key)):
        with pytest.raises(nk.NNKitError, match="never changes"):
            change(mapping, name, np.float32(10))
    for duplicate in (mapping.copy(), copy.copy(mapping), mapping | {}, pickle.loads(pickle.dumps(mapping))):
        duplicate[name] = np.float32(10)
    with pytest.raises(ValueError, match="read-only"):
        g.defaults["x"][...] = 10
    assert nk.compile(g, backend="numpy")() == 6


def model_with_w(**sparse):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }'
    )
    if sparse:
        tensors = {key: numpy_helper.from_array(np.array(array), "w") for key, array in sparse.items()}
        model.graph.sparse_initializer.add(dims=[2, 3], **tensors)
    return model


def test_sparse_weights():
    none, two = np.zeros(0, "f"), np.array([5, 7], "f")
    assert not nk.load(model_with_w(values=none)).constants["w"].any()
    for indices in ([1, 5], [[0, 1], [1, 2]]):
        dense = nk.load(model_with_w(values=two, indices=indices)).constants["w"]
        assert dense.tolist() == [[0, 5, 0], [0, 0, 7]]
    bad = ([1], [1, 6], [-1, 2], [[0, -1], [1, 2]], [[0], [1]], [[0, 3], [1, 2]], [0.0, 1.0])
    for given in ({}, *({"indices": indices} for indices in bad)):
        with pytest.raises(nk.NNKitError, match=r"'w'.*damaged"):
            nk.load(model_with_w(values=two, **given))


def test_the_limit_on_axes_holds_for_constants_and_inputs():
    model, ones = model_with_w(), ", ".join("1" * 40)
    model.graph.initializer.append(numpy_helper.from_array(np.ones([1] * 40, "f"), "w"))
    with pytest.raises(nk.NNKitError, match="'w' has 40 axes"):
        nk.load(model)
    for text in (f"graph g(w: f32[{ones}]) {{", f"graph g() {{ w: f32[{ones}] = const 1.0 \n"):
        with pytest.raises(nk.NNKitError, match="'w' has 40 axes"):
            nk.parse(text + " return w }")
