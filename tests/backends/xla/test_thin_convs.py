"""Folding a row's pixels into channels, against the plain conv."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import nnkit as nk
from nnkit.ir import Builder, Type, emit
from nnkit.passes import run_rules
from nnkit.passes.target.thin_convs import neighbours_as_channels
from nnkit.shapes import symbol
from tests.support.results import assert_close, evaluated


def layer(size=8, width=3, stride=2, pads=(1, 1), channels=3, made=8):
    rng = np.random.default_rng(0)
    x, w, b = (
        rng.standard_normal(shape, np.float32)
        for shape in [(2, 5, size, channels), (2, width, channels, made), made]
    )
    attrs = {"strides": (2, stride), "pads": ((1, 0), pads), "dilations": (1, 1), "layout": "channels_last"}
    with Builder() as builder:
        image = builder.input("x", Type(x.dtype, (symbol("n"), *x.shape[1:])))
        return builder.finish([emit("conv", image, w, b, activation="relu", **attrs)]), x


@settings(max_examples=150)
@given(
    st.integers(5, 13),
    st.integers(1, 5),
    st.integers(1, 3),
    st.tuples(*[st.integers(0, 4)] * 2),
    st.integers(2, 3),
    st.sampled_from([3, 24]),
)
def test_the_result_stays(size, width, stride, pads, channels, made):
    graph, x = layer(size, width, stride, pads, channels, made)
    rewritten = run_rules(graph, [neighbours_as_channels])
    assert bool(rewritten.history.rewrites) == (stride > 1 or made < 24)
    assert_close(evaluated(rewritten, [x]), evaluated(graph, [x]))


def test_exact_keeps_the_zeros_away_from_an_infinity():
    graph, x = layer()
    x[0, 2, 3, 0] = np.inf
    loose = nk.compile(graph, backend="xla", exact=False)
    assert "neighbours_as_channels" in [step.name for step in loose.graph.history]
    assert not np.isnan(nk.compile(graph, backend="xla")(x)).any()
