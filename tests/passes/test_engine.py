"""The driver: choosing rules, the history, users' rules, and what it costs."""

import gc
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnkit as nk
from nnkit.errors import InputError, RuleError
from nnkit.ir import ABSENT, DTYPES, Builder, Node, Type, Value, Version, emit
from nnkit.ir.verifier import verify
from nnkit.limits import MAX_FOLDED_BYTES
from nnkit.ops import build
from nnkit.passes import RULES, Rule
from nnkit.passes.presets import PRESETS, select
from tests.support.rewriting import assert_same_results, graph_of, ops, random_graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

CONV_NORM = """(x: f32[n, 3, 8]) { w: f32[4, 3, 3] = const; g: f32[4] = const
    conv = conv(x, w, strides=(1,), pads=((0, 0),), dilations=(1,))
    norm = batch_norm(conv, g, g, g, g, axis=1); y = relu(norm) }"""
NEGATIONS = "(x: f32[4]) { a = neg(x); b = neg(a); y = exp(b) }"


@pytest.fixture(autouse=True)
def _forget_rules_defined_here():
    before = dict(RULES)
    yield
    RULES.clear()
    RULES.update(before)


def names(rules):
    return [rule.name for rule in rules]


def stored_bytes(graph):
    return sum(array.nbytes for array in graph.constants.values())


def chain(length, step):
    with Builder() as builder:
        x, shared = builder.input("x", Type(DTYPES["f32"], (4, 4))), build.constant(0.5, np.float32)
        for index in range(length):
            x = step(x, index, shared)
    return builder.finish([x])


def test_passes_mix_presets_families_names_and_rules():
    chosen = select(["fold_batch_norm", "cleanup", RULES["merge_casts"], "basic"], skip="merge_common_nodes")
    assert names(chosen)[:4] == [
        "fold_batch_norm",
        "remove_dead_nodes",
        "merge_equal_constants",
        "merge_casts",
    ]
    assert len(set(chosen)) == len(chosen)
    assert select("none") == select([]) == []


def test_every_built_in_rule_is_in_a_preset():
    homeless = set(RULES.values()) - set(select(list(PRESETS)))
    assert {rule.family for rule in homeless} <= {"target", "user"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": ["fold_batchnorm"]}, "Did you mean 'fold_batch_norm'"),
        ({"skip": ["algebr"]}, "Did you mean 'algebra'"),
        ({"passes": [len]}, "@nk.rule"),
        ({"strategy": "greedy"}, "'saturate', 'restart'"),
    ],
)
def test_a_wrong_choice_is_explained(options, message):
    with pytest.raises(InputError, match=message):
        nk.optimize(graph_of(NEGATIONS), **options)


def test_restart_goes_back_to_the_first_rule_after_each_change():
    graph = graph_of(
        "(x: f32[4]) { a = identity(x); b = exp(a); c = exp(x); d = abs(b); e = abs(d); y = add(e, c) }"
    )
    passes = ["merge_common_nodes", "remove_identity", "merge_unary"]
    orders = [
        names(nk.optimize(graph, passes=passes, strategy=s).history)[-3:] for s in ("saturate", "restart")
    ]
    assert orders[0] == ["remove_identity", "merge_unary", "merge_common_nodes"]
    assert orders[1] == ["remove_identity", "merge_common_nodes", "merge_unary"]


def test_a_layer_keeps_its_name_and_labels_and_leads_back_to_what_it_absorbed():
    graph = graph_of(CONV_NORM)
    hinted = graph.nodes[0].annotated(Version(7))
    result = nk.optimize(type(graph)(graph.name, graph.inputs, (hinted, *graph.nodes[1:]), graph.outputs))
    (conv,) = result.nodes
    assert (conv.name, conv.output.name, conv.annotations) == ("conv", "y", (Version(7),))
    assert [rewrite.rule for rewrite in result.history.lineage("conv")] == [
        "fold_batch_norm",
        "fuse_activation",
    ]
    assert "applied" in repr(result.history.why_not("norm"))


def test_why_not_names_the_value_at_fault():
    graph = graph_of(CONV_NORM.replace("y = relu(norm)", "y = add(norm, conv)"))
    reasons = {miss.rule: miss.reason for miss in nk.optimize(graph).history.why_not("norm")}
    assert reasons["fold_batch_norm"] == "'conv' is read by 2 nodes, so it must stay"


@given(rng=st.randoms(use_true_random=True))
def test_the_history_replays_each_rewrite_exactly(rng):
    graph = random_graph(rng)
    result = now = nk.optimize(graph)
    for rewrite in reversed(result.history.rewrites):
        assert str(rewrite.graph_after) == str(now)
        now = rewrite.graph_before
        verify(now)
        assert {node.name for node in rewrite.before} <= {node.name for node in now.nodes}
        assert len(rewrite.graph_after.nodes) - len(now.nodes) == len(rewrite.after) - len(rewrite.before)
    assert str(now) == str(graph)


def test_outputs_keep_their_names_when_they_turn_out_equal():
    graph = graph_of(
        "(x: f32[4]) { a = exp(x); b = exp(x); c = identity(x); d = identity(a); return a, b, c, d, x }"
    )
    result = nk.optimize(graph)
    assert ops(result).count("exp") == 1
    assert_same_results(graph, result, random.Random(0))


def test_two_outputs_may_hold_the_same_sizes():
    graph = graph_of("(x: f32[n]) { a = shape(x); b = abs(a); return a, b }")
    assert ops(nk.optimize(graph)) == ["sizes", "identity"]


def test_small_quantised_weights_stay_quantised():
    graph = graph_of(
        "(x: f32[2, 2]) { q: i8[4] = const; s: f32[] = const 0.5; z: i8[] = const 0; w = dequantize(q, s, z)"
        "; m = reshape(w, shape=(2, 2)); y = matmul(x, m) }"
    )
    assert "dequantize" in ops(nk.optimize(graph))


def test_subgraphs_are_rewritten_and_can_be_asked_about():
    graph = nk.parse("""graph g(c: bool[], x: f32[4]) {
      y = cond(c, x, branches=(graph no(a: f32[4]) {
        b = neg(a)
        d = neg(b)
        e = exp(d)
        return e
      }, graph yes(p: f32[4]) {
        return p
      }))
      return y
    }""")
    result = nk.optimize(graph)
    assert [node.op for node in result.walk()] == ["cond", "exp"]
    assert "recognize_sigmoid" in repr(result.history.why_not("e"))
    assert_same_results(graph, result, random.Random(0))


def test_unknown_ops_and_broken_nodes_are_left_alone():
    graph = graph_of(
        "(x: f32[4], z: f32[3]) { a = my.swirl(x); b = my.swirl(x); c = add(x, z); d = neg(c); e = neg(d)"
        "; return a, b, e }"
    )
    result = nk.optimize(graph)
    assert (ops(result), len(result.problems)) == (ops(graph), 3)


def test_an_absent_input_is_not_an_empty_constant():
    empty = Value.constant("empty", np.empty(0, np.float32))
    node = Node("n", "my.op", (empty, ABSENT), (Value("y", DTYPES["f32"], (1,)),))
    graph = nk.Graph("g", (), (node,), node.outputs)
    assert nk.optimize(graph).nodes[0].inputs == (empty, ABSENT)


def test_random_draws_are_neither_merged_nor_folded():
    draw = 'random(shape=(4,), dtype=f32, distribution="normal", stream=1)'
    assert ops(nk.optimize(graph_of(f"() {{ a = {draw}; b = {draw}; y = sub(a, b) }}"))).count("random") == 2


def test_folding_is_bounded_in_sum():
    with Builder() as builder:
        x = builder.input("x", Type(DTYPES["f32"], ()))
        tables = [build.constant(np.arange(100, dtype=np.float32) + index) for index in range(40)]
        outputs = [x * (build.unsqueeze(table, 1) * table) for table in tables]
    graph = builder.finish(outputs)
    assert 0 < stored_bytes(nk.optimize(graph)) - stored_bytes(graph) <= MAX_FOLDED_BYTES


def test_a_chain_of_tiles_stays_small():
    graph = chain(
        8, lambda x, index, half: emit("tile", x if index else build.reshape(half, (1,)), repeats=(4,))
    )
    assert stored_bytes(nk.optimize(graph)) < 2048


def test_large_shared_weights_are_not_copied():
    graph = graph_of(
        "(x: f32[n, 400]) { w: f32[400, 400] = const; k: f32[400] = const; a = matmul(x, w); b = mul(a, k)"
        "; t = transpose(w, perm=(1, 0)); y = matmul(b, t) }"
    )
    result = nk.optimize(graph)
    assert stored_bytes(result) == stored_bytes(graph)
    assert "too large to copy" in repr(result.history.why_not("b"))


def test_a_fold_that_fails_is_left_for_the_run():
    graph = graph_of(
        "() { t: f32[200] = const; i: i64[200] = const; k: i64[] = const 999; j = add(i, k)"
        "; y = gather_elements(t, j, axis=0) }"
    )
    assert "out of range" in repr(nk.optimize(graph).history.why_not("y"))


def test_a_long_walk_through_shared_concats_is_no_cycle():
    with Builder() as builder:
        x = builder.input("x", Type(DTYPES["f32"], (2,)))
        grown = [emit("exp", x)]
        for _ in range(100):
            grown.append(build.concat([grown[-1], x], 0))
        first = emit("tanh", build.slice_axis(grown[-1], 0, 0, 2))
    assert "slice" not in ops(nk.optimize(builder.finish([first, *grown])))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, index, half: emit("relu", x),
        lambda x, index, half: x * half if index % 3 else emit("tanh", x @ np.eye(4, dtype=np.float32)),
        lambda x, index, half: emit("transpose", x, perm=(1, 0)) if index % 2 else x + half,
    ],
)
def test_work_grows_in_proportion_to_the_graph(step):
    def looks(length):
        seen = []

        def counted(rule):
            def function(graph, node):
                seen.append(node)
                return rule(graph, node)

            return Rule(rule.name, rule.ops, function, rule.family, "")

        nk.optimize(chain(length, step), passes=[counted(rule) for rule in select()])
        return len(seen)

    assert looks(3000) <= 11 * looks(300)


def test_a_user_s_rule_has_a_history_and_near_misses():
    @nk.rule("neg")
    def double_negation(graph, node):
        inner = graph.producer(node.inputs[0])
        return inner.inputs[0] if inner and inner.op == "neg" else nk.Declined("the input is not negated")

    result = nk.optimize(
        graph_of("(x: f32[4]) { a = neg(x); b = neg(a); y = add(a, b) }"), passes=[double_negation]
    )
    assert ops(result) == ["neg", "add"]
    assert repr(result.history.why_not("a")) == "double_negation: the input is not negated"
    assert select("double_negation") == [double_negation]


def test_defining_a_rule_again_replaces_it_but_never_a_built_in():
    def mine(graph, node):
        return None

    def merge_casts(graph, node):
        return None

    nk.rule("neg")(mine)
    again = nk.rule("neg")(mine)
    assert select("mine") == [again]
    assert nk.rule("cast")(merge_casts) not in select()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda graph, node: 1 / 0, "raised ZeroDivisionError"),
        (lambda graph, node: nk.emit("cast", node.inputs[0], dtype="int32"), r"type i32\[4\]"),
        (lambda graph, node: nk.emit("reshape", node.inputs[0], shape=(2, 2)), r"type f32\[2, 2\]"),
        (lambda graph, node: nk.emit("negate", node.inputs[0]), "no op 'negate'"),
        (lambda graph, node: "x", "returned 'x'"),
        (lambda graph, node: node.output * 1, "whose node it replaces"),
        (lambda graph, node: Value("ghost", node.output.dtype, (4,)), "not in the graph"),
        (lambda graph, node: {graph.inputs[0]: node.output}, "which no node writes"),
        (lambda graph, node: nk.emit("abs", graph.consumers(node.output)[0].output), "comes after it"),
    ],
)
def test_a_bad_rule_is_named_and_changes_nothing(function, message):
    graph = graph_of(NEGATIONS)
    before = str(graph)
    with pytest.raises(RuleError, match=f"'bad'.*{message}"):
        nk.optimize(graph, passes=[Rule("bad", ("neg",), function, "user", "")])
    assert str(graph) == before
    assert gc.isenabled()


def test_a_rule_for_a_misspelt_op_is_refused():
    with pytest.raises(RuleError, match="Did you mean 'relu'"):
        nk.optimize(graph_of(NEGATIONS), passes=[Rule("idle", ("Relu",), print, "user", "")])
    with pytest.raises(InputError, match="Name the ops"):
        nk.rule(print)


@pytest.mark.parametrize("strategy", ["saturate", "restart"])
def test_rules_that_undo_each_other_are_both_named(strategy):
    @nk.rule("silu")
    def spell_out(graph, node):
        return node.inputs[0] * nk.emit("sigmoid", node.inputs[0])

    with pytest.raises(RuleError, match=r"'recognize_silu' and 'spell_out' undo each other.*\['spell_out'\]"):
        nk.optimize(graph_of("(x: f32[4]) { y = silu(x) }"), passes=["default", spell_out], strategy=strategy)


@pytest.mark.parametrize("again", [lambda node: node.replace(), lambda node: -nk.emit("neg", node.replace())])
def test_a_rule_that_feeds_itself_is_named(again):
    with pytest.raises(RuleError, match="'restless' keeps rewriting its own result"):
        nk.optimize(
            graph_of(NEGATIONS), passes=[Rule("restless", ("neg",), lambda _, n: again(n), "user", "")]
        )


def test_one_value_may_stand_for_an_inner_value_and_an_output_at_once():
    graph = nk.parse(
        "graph(x: f32[2]) {\n v = exp(x)\n a = abs(v)\n z = neg(a)\n y = relu(v)\n return y, z }"
    )

    @nk.rule("relu")
    def positive_already(_, node):
        return {graph["a"]: graph["v"], node.output: graph["v"]}

    result = nk.optimize(graph, passes=[positive_already])
    verify(result)
    x = np.float32([0, 1])
    np.testing.assert_allclose(nk.compile(result, backend="numpy")(x), [np.exp(x), -np.exp(x)])
