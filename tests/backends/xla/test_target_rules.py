"""XLA's ways of running a conv, against JAX's own convolution."""

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import nnkit as nk
from nnkit.backends.xla import rules
from nnkit.ir import Builder, Type, emit
from nnkit.ir.text.parser import parse_example
from nnkit.ir.verifier import verify
from nnkit.ops import Arrays, JaxArrays, run_graph
from nnkit.passes import run_rules
from nnkit.passes.target import layout_rules
from nnkit.shapes import symbol
from nnkit.shapes.legal import broken
from tests.support.models import assert_matches
from tests.support.runtime import output_of, python

F32 = np.dtype(np.float32)


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def layer(channels, filter_shape, made, **attrs):
    with Builder() as builder:
        space = [symbol(f"side{axis}") for axis in range(len(filter_shape) - 2)]
        x = builder.input("x", Type(F32, (symbol("n"), channels, *space)))
        return builder.finish([emit("conv", x, draw(*filter_shape), draw(made), **attrs)])


@pytest.mark.parametrize(
    "rule",
    [rules.pointwise_conv_as_matmul, rules.depthwise_conv_as_shifts, rules.conv_1d_as_2d],
    ids=lambda rule: rule.name,
)
@settings(max_examples=12)
@given(data=st.data())
def test_a_method_keeps_the_result(rule, data):
    rank = 1 if rule is rules.conv_1d_as_2d else data.draw(st.integers(1, 3))

    def per_axis(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    window, strides, dilations = per_axis(2, 3), per_axis(1, 3), per_axis(1, 2)
    filter_shape, made, groups = (4, 3), 4, 1
    if rule is rules.pointwise_conv_as_matmul:
        window = (1,) * rank
    elif rule is rules.depthwise_conv_as_shifts:
        made, groups = data.draw(st.sampled_from([3, 6])), 3
        filter_shape = made, 1
    pads = tuple(zip(per_axis(0, 2), per_axis(0, 2), strict=True))
    attrs = {"strides": strides, "dilations": dilations, "pads": pads, "groups": groups, "activation": "tanh"}
    graph = layer(3, (*filter_shape, *window), made, **attrs)
    rewritten = run_rules(graph, [rule, *layout_rules("channels_last")])
    assert rule.name in [step.name for step in rewritten.history]
    verify(rewritten)
    x = draw(data.draw(st.integers(1, 2)), 3, *per_axis(1, 9)) / 4
    assume(
        not broken(
            graph.raw_constraints, dict(zip(graph.symbols, np.delete(x.shape, 1).tolist(), strict=True))
        )
    )
    expected = jax.jit(lambda x: run_graph(JaxArrays(), graph, [x]))(x)
    assert_matches(run_graph(Arrays(), rewritten, [x])[0], np.asarray(expected[0]))


def test_their_names_are_known_on_any_backend_and_without_jax():
    code = """
import sys, nnkit as nk
graph = nk.parse("graph(x: f32[1]) { y = neg(x)\\n return y }")
nk.optimize(graph, passes=["conv_1d_as_2d"])
nk.compile(graph, backend="numpy", skip=["depthwise_conv_as_shifts"])
assert "jax" not in sys.modules
"""
    output_of(python(code))


def test_a_sum_over_a_product_with_one_repeated_number_is_right():
    """JAX 0.10 fuses these two on a CPU, and gets it wrong."""
    graph = nk.parse("""graph(x: f32[200, 200], k: f32[]) {
      w = broadcast(k, shape=(200, 200))\n p = matmul(x, w)\n y = reduce_sum(p, axes=(1,))\n return y }""")
    assert_matches(
        nk.compile(graph, backend="xla", optimize=False)(draw(200, 200), 0.5), draw(200, 200).sum(1) * 100
    )


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_functions_are_right_on_arrays_that_fill_the_widest_vectors(dtype):
    """With wide vectors, JAX 0.10 and 0.11 get atan wrong."""
    x = np.linspace(0.1, 0.9, 2500).astype(f"float{dtype[1:]}")
    for op in ("atan", "asin", "acos", "tanh", "exp", "log1p"):
        graph = nk.parse(f"graph(x: {dtype}[n]) {{ y = {op}(x)\n return y }}")
        expected = getattr(np, "arc" + op[1:] if op[0] == "a" else op)(x)
        np.testing.assert_allclose(nk.compile(graph, backend="xla")(x), expected, rtol=1e-5)
    angle = nk.op("target.angle")(lambda x: jax.numpy.arctan(x))
    np.testing.assert_allclose(nk.compile(nk.trace(angle, x), backend="xla")(x), np.arctan(x), rtol=1e-5)


def test_compare_sees_through_a_change_of_layout():
    conv = "strides=(1, 1), pads=((1, 1), (1, 1)), dilations=(1, 1)"
    graph = parse_example(f"""graph(x: f32[1, 2, 5, 5]) {{ w: f32[2, 2, 3, 3] = const
      a = conv(x, w, {conv})\n b = conv(a, w, {conv})\n y = conv(b, w, {conv})\n return y }}""")
    found = nk.compare(graph, nk.compile(graph, backend="xla"))
    assert found.matches and [row.name for row in found.rows] == ["a", "b", "y"]
