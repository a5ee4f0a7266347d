"""What `nk.compare` and `verify=True` must not let pass, and the rounding that they must."""

import dataclasses

import numpy as np
import pytest

import nnkit as nk
from nnkit.backends.numpy import NumPy
from nnkit.diagnose import VerificationError
from nnkit.ir import OPS
from nnkit.runtime.examples import generate
from tests.support import core_ops, models
from tests.support.rewriting import graph_of


def passed_on(numbers, dtype="f32"):
    """A graph that returns these numbers."""
    text = f"graph g(x: {dtype}[1]) {{\n c: {dtype}[{len(numbers)}] = const\n y = mul(x, c)\n return y\n}}"
    return nk.parse(text, {"c": np.array(numbers, {"f32": "f4", "i64": "i8"}[dtype])})


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ([1e9, 1], [1e9, 25]),
        ([1e9, 0], [1e9, 25]),
        ([-1e9] * 99 + [0.5], [-1e9] * 99 + [0.501]),
        ([1, 1e-7], [1, 2e-7]),
        ([0], [1e-8]),
        ([np.inf, 1], [np.inf, 2]),
        ([np.inf], [-np.inf]),
    ],
)
def test_each_element_is_judged_by_its_own_size(right, wrong):
    a, b, feeds = passed_on(right), passed_on(wrong), {"x": [1]}
    assert not nk.compare(a, b, feeds).matches and not nk.compare(b, a, feeds).matches
    assert nk.compare(a, passed_on(np.array(right) * (1 + 1e-6)), feeds).matches


def test_a_huge_row_excuses_no_error_in_the_other_rows():
    layer = (
        "(x: f32[n, 64]) {{ w: f32[64, 64] = const; k: f32[] = const {}; h = matmul(x, w); y = add(h, k) }}"
    )
    x = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    x[1:] *= 1e8
    right = graph_of(layer.format(0.5))
    assert not nk.compare(right, graph_of(layer.format(0.6)), {"x": x}).matches
    assert nk.compare(right, nk.compile(right, backend="xla"), {"x": x}).matches


def test_a_lone_zero_differs_even_if_it_is_what_cancelling_left():
    text = "(x: f32[1]) {{ c: f32[] = const 0.3; k: f32[] = const {}; d = sub(x, c); y = add(d, k) }}"
    assert not nk.compare(graph_of(text.format(0.0)), graph_of(text.format(1e-8)), {"x": [0.3]}).matches


def test_each_output_has_the_tolerance_of_its_dtype():
    text = """(x: f32[4], i: i64[1]) {{ k: f32[] = const {}; m: i64[] = const {}
        h = cast(x, dtype=f16); y = mul(x, k); j = add(i, m); return h, y, j }}"""
    right = graph_of(text.format(1.0, 10**9))
    for name, numbers in {"y": (1.002, 10**9), "j": (1.0, 10**9 + 1)}.items():
        found = nk.compare(right, graph_of(text.format(*numbers)))
        assert not found.matches and found.first_difference.name == name
        assert nk.compare(right, graph_of(text.format(*numbers)), tolerance=0.01).matches


@pytest.mark.parametrize("order", [1, -1])
def test_an_output_that_one_side_lacks_is_a_difference(order):
    sides = [graph_of(f"(x: f32[3]) {{ z = neg(x); y = exp(z); return {ends} }}") for ends in ("y, z", "y")]
    found = nk.compare(*sides[::order], tolerance=np.inf)
    assert not found.matches and found["y"].total == 0 and found.first_difference is found["z"]
    assert "has the output 'z'" in repr(found) and "has the output" in found._repr_mimebundle_()["text/html"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_miscompile_that_fetching_inner_values_would_hide_is_caught(order):
    @nk.rule("neg")
    def fuse_wrongly(graph, node):
        inner = graph.sole_producer(node.inputs[0], "exp")
        return nk.emit("exp", -inner.inputs[0]) if inner else None

    class Fusing(NumPy):
        def rules(self, exact):
            return [fuse_wrongly]

    graph = graph_of("(x: f32[n, 4]) { a = exp(x); y = neg(a) }")
    program = nk.compile(graph, backend=Fusing())
    feeds = generate(graph)
    assert np.array_equal(program.run(feeds, outputs=["a", "y"])["y"], -np.exp(feeds["x"]))
    found = nk.compare(*(graph, program)[::order])
    assert not found.matches and found.worst.name == "y"


def test_code_that_is_compiled_only_on_a_later_call_is_judged(monkeypatch):
    def wrong_when_compiled(xp, x):
        return x if xp.lax else -x

    graph = graph_of("(x: f32[3, 7, 11]) { y = neg(x) }")
    monkeypatch.setitem(OPS, "neg", dataclasses.replace(OPS["neg"], kernel=wrong_when_compiled))
    assert not nk.compare(graph, nk.compile(graph, backend="xla", jit_after=5)).matches


@pytest.mark.parametrize(
    "call",
    [
        *(f"{op}(a)" for op in ("gelu", "sigmoid", "silu", "softplus", "erf", "tanh", "sin", "hard_sigmoid")),
        *(f"{op}(a, axis=1)" for op in ("softmax", "log_softmax", "cumulative")),
        "gelu(a, approximate=True)",
        "reduce_mean(a, axes=(0,))",
        'einsum(a, a, equation="ij,kj->ik")',
    ],
)
def test_rounding_in_the_tails_and_where_terms_cancel_raises_no_alarm(call):
    graph = core_ops.one_node("f32[200, 200]", call)
    x = np.random.default_rng(0).standard_normal((200, 200)) * np.geomspace(0.1, 60, 200)[:, None]
    found = nk.compare(graph, nk.compile(graph, backend="xla"), {"a": x})
    assert found.matches and found.tolerance == 1e-4


def test_a_model_that_amplifies_rounding_matches_and_a_fault_in_it_does_not(model_path):
    graph, feeds = nk.load(model_path("minilm_int8")), models.feeds("minilm_int8", length=9)
    fast = nk.optimize(graph)

    @nk.rule(fast.producer(fast.outputs[0]).op)
    def louder(graph, node):
        return node.replace() * 1.5 if node.output == fast.outputs[0] else None

    assert nk.compare(graph, fast, feeds).matches
    assert not nk.compare(graph, nk.optimize(fast, passes=[louder]), feeds).matches


def first_operand(node):
    return node.inputs[0]


def or_equal(node):
    return nk.emit("less_equal", *node.inputs)


WRONG_RULES = {
    "negative vector": ("(x: f32[n]) { y = relu(x) }", first_operand),
    "negative scalar": ("(x: f32[]) { y = abs(x) }", first_operand),
    "negative integer": ("(x: i64[3]) { y = abs(x) }", first_operand),
    "positive scalar": ("(x: f32[]) { y = abs(x) }", lambda node: -node.inputs[0]),
    "integer beyond 1": ("(x: i32[2]) { y = mul(x, x) }", first_operand),
    "zero": ("(x: f32[n]) { y = sign(x) }", lambda node: node.inputs[0] / nk.emit("abs", *node.inputs)),
    "tie": ("(x: f32[2], z: f32[2]) { y = less(x, z) }", or_equal),
    "threshold": ("(x: f32[1]) { k: f32[] = const 0.7; y = less(x, k) }", or_equal),
    "half": ("(x: f32[n]) { y = round(x) }", lambda node: nk.emit("floor", node.inputs[0] + 0.5)),
    "large": ("(x: f32[n]) { y = relu(x) }", lambda node: nk.emit("clip", *node.inputs, low=0, high=6)),
    "false": ("(x: bool[], z: bool[]) { y = and(x, z) }", first_operand),
    "one row": (
        "(x: f32[n, m]) { y = slice(x, axes=(1,), starts=(1,), stops=(None,), steps=(1,)); "
        "s = reduce_sum(y, axes=(1,)) }",
        lambda node: (
            (count := nk.emit("reduce_sum", node.inputs[0] * 0 + 1, axes=(1,)))
            * (node.replace(node.inputs[0] * 1) / count)
        ),
    ),
    "no rows": (
        "(x: f32[n]) { y = reduce_sum(x, axes=(0,)) }",
        lambda node: (
            nk.emit("reduce_mean", *node.inputs, axes=(0,))
            * nk.emit("cast", nk.emit("sizes", values=node.inputs[0].shape[0]), dtype=np.float32)
        ),
    ),
    "beside a huge element": (
        "(x: f32[2]) { k: f32[2] = const [1e9, 1]; y = add(x, k) }",
        lambda node: nk.emit("sub", *node.inputs[::-1]),
    ),
}


@pytest.mark.parametrize("case", WRONG_RULES)
def test_verify_makes_up_inputs_that_show_a_wrong_rule(case):
    text, replacement = WRONG_RULES[case]
    graph = graph_of(text)

    @nk.rule(graph.nodes[-1].op)
    def wrong(_, node):
        return replacement(node) if node.inputs == graph.nodes[-1].inputs else None

    with pytest.raises(VerificationError) as caught:
        nk.optimize(graph, passes=[wrong], verify=True)
    assert caught.value.rule == "wrong"


def test_verify_passes_over_inputs_on_which_a_loop_never_ends():
    import jax

    def doubled_past_ten(x):
        return jax.lax.while_loop(lambda v: v < 10, lambda v: v * 2, x * 1)

    graph = nk.trace(doubled_past_ten, nk.spec("f32[]"))
    assert len(nk.optimize(graph, verify=True).nodes) < len(graph.nodes)


def test_verify_refuses_to_check_nothing():
    with pytest.raises(nk.NNKitError, match="no feeds"):
        nk.optimize(nk.zoo.mlp(), verify=[])
