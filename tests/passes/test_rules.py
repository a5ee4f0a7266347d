"""Every rule fires on its example, and keeps the result on graphs that are nearly its example."""

import dataclasses
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnkit as nk
from nnkit.ir import Node, rebuild, untyped
from nnkit.ir.parser import parse_example
from nnkit.passes.presets import select
from tests.support.rewriting import assert_same_results, graph_of, ops, random_graph, variation
from tests.support.spellings import SPELLINGS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DEFAULT = select()
OPT_IN = select(["fast", "float"], skip="default")
PATTERNS = {r.name: r.example for r in DEFAULT + OPT_IN} | {k: text for k, (text, _) in SPELLINGS.items()}
RANDOMS = st.randoms(use_true_random=True)


def name(rule):
    return rule.name


@pytest.mark.parametrize("rule", DEFAULT + OPT_IN, ids=name)
def test_a_rule_fires_on_its_example(rule):
    graph = parse_example(rule.example)
    result = nk.optimize(graph, passes=[rule])
    assert {rewrite.rule for rewrite in result.history.rewrites} == {rule.name}
    assert rule.description.endswith(".")
    assert_same_results(graph, result, random.Random(0), special=(False, rule in DEFAULT))


@pytest.mark.parametrize("rule", OPT_IN, ids=name)
def test_the_default_preset_does_not_do_what_is_opt_in(rule):
    graph = parse_example(rule.example)
    assert ops(nk.optimize(graph)) != ops(nk.optimize(graph, passes=["default", rule]))


@pytest.mark.parametrize("rule", DEFAULT, ids=name)
@settings(max_examples=25)
@given(rng=RANDOMS)
def test_a_rule_keeps_the_result_around_its_pattern(rule, rng):
    if graph := variation(parse_example(rule.example), rng):
        assert_same_results(graph, nk.optimize(graph, passes=rng.choice(([rule], None))), rng)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_are_recognised_and_lookalikes_are_not(spelling):
    text, left = SPELLINGS[spelling]
    graph = graph_of(text)
    for strategy in ("saturate", "restart"):
        result = nk.optimize(graph, strategy=strategy)
        assert " ".join(ops(result)) == left
        assert_same_results(graph, result, random.Random(0))


@pytest.mark.parametrize("spelling", SPELLINGS)
@settings(max_examples=12)
@given(rng=RANDOMS)
def test_variations_on_a_spelling_keep_their_result(spelling, rng):
    if graph := variation(graph_of(SPELLINGS[spelling][0]), rng):
        assert_same_results(graph, nk.optimize(graph), rng)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_rules_step_around_nodes_without_shapes(pattern):
    graph = graph_of(PATTERNS[pattern])
    for index, node in enumerate(graph.nodes):
        unknown = Node("swirl", "my.swirl", (), (untyped("swirled"),))
        broken = Node("broken", node.op, node.inputs[:1], (untyped("nothing"),), {"nonsense": 1})
        blinded = node.rewired((*node.inputs[:-1], unknown.output), node.outputs)
        for nodes in ([node, broken], [unknown, blinded]):
            ends = (*graph.outputs, nodes[1].output)
            nodes = (*graph.nodes[:index], *nodes, *graph.nodes[index + 1 :])
            flawed = rebuild(dataclasses.replace(graph, nodes=nodes, outputs=tuple(dict.fromkeys(ends))))
            assert nk.optimize(flawed, passes=["fast", "float"]).problems == flawed.problems


@settings(max_examples=400)
@given(rng=RANDOMS, strategy=st.sampled_from(["saturate", "restart"]))
def test_random_graphs_keep_their_result_and_settle(rng, strategy):
    graph = random_graph(rng)
    result = nk.optimize(graph, strategy=strategy)
    assert_same_results(graph, result, rng)
    assert len(nk.optimize(result).history.rewrites) == len(result.history.rewrites)
