"""A GraphDef's StopGradient under `nk.to_jax`."""

import jax
import numpy as np
import pytest

pytest.importorskip("tensorboard")

import nnkit as nk
from tests.support.graphdef import const, node, placeholder

X = np.float32([[1, 2, 4], [0, -3, 5]])


def gradient(graph):
    return jax.grad(lambda x: nk.to_jax(graph)(x).sum())(X)


def test_stop_gradient_holds(load):
    graph = load(placeholder("x"), node("held", "StopGradient", "x"), node("y", "Mul", "x", "held"))
    np.testing.assert_array_equal(gradient(nk.optimize(graph)), X)


def moments(outer_axis):
    return (
        placeholder("x"), const("axis", [1]), const("outer", [outer_axis]),
        node("mean", "Mean", "x", "axis", keep_dims=True), node("held", "StopGradient", "mean"),
        node("squares", "SquaredDifference", "x", "held"),
        node("variance", "Mean", "squares", "outer", keep_dims=True),
    )  # fmt: skip


def test_moments_still_become_a_layer_norm(load):
    graph = load(
        *moments(1), const("epsilon", 1e-3), node("padded", "AddV2", "variance", "epsilon"),
        node("scale", "Rsqrt", "padded"), node("centred", "Sub", "x", "mean"),
        node("y", "Mul", "centred", "scale"),
    )  # fmt: skip
    assert [each.op for each in nk.optimize(graph).nodes] == ["layer_norm"]


def test_a_mean_over_other_axes_stays_held(load):
    np.testing.assert_allclose(
        gradient(nk.optimize(load(*moments(0)))), X - X.mean(1, keepdims=True), rtol=1e-5
    )
