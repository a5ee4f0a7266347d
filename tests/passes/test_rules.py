"""Every rule fires on its example, and keeps the result on graphs that are nearly its example."""

import dataclasses
import random

import pytest

import nnkit as nk
from nnkit.ir import Node, rebuild, untyped
from nnkit.ir.text.parser import parse_example
from nnkit.passes.presets import select
from tests.support.rewriting import (
    assert_same_results,
    graph_of,
    ops,
    random_graph,
    results_compared,
    variation,
)
from tests.support.spellings import SPELLINGS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DEFAULT = select()
OPT_IN = select(["fast", "float"], skip="default")
PATTERNS = {r.name: r.example for r in DEFAULT + OPT_IN} | {k: text for k, (text, _) in SPELLINGS.items()}
MOST_DRAWS = 1000


def name(rule):
    return rule.name


def check_variations(example, count, passes=(None,), rule=None):
    """Go on until `count` variations were rewritten, by `rule` if given, and gave numbers to compare."""
    for seed in range(MOST_DRAWS):
        rng = random.Random(f"{ops(example)} {seed}")
        if graph := variation(example, rng):
            result = nk.optimize(graph, passes=rng.choice(passes))
            fired = {rewrite.rule for rewrite in result.history.rewrites}
            if fired and results_compared(graph, result, rng) and (rule is None or rule.name in fired):
                count -= 1
        if not count:
            return
    pytest.fail(f"{count} more variations had to be rewritten and compared")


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
def test_a_rule_keeps_the_result_around_its_pattern(rule):
    check_variations(parse_example(rule.example), 10, ([rule], None), rule)


def test_a_rule_that_is_right_only_on_its_example_is_caught():
    @nk.rule("mul", example="(x: f32[n, 4]) { one: f32[] = const 1; y = mul(x, one) }")
    def drop_any_factor(graph, node):
        return node.inputs[0] if node.inputs[1].is_constant and not node.inputs[1].rank else None

    with pytest.raises(AssertionError, match=r"[Nn]ot equal"):
        test_a_rule_keeps_the_result_around_its_pattern(drop_any_factor)


@pytest.mark.parametrize(
    "text",
    [
        "(x: f32[0]) { y = neg(x) }",
        "(x: f32[3]) { nan: f32[] = const nan; y = add(x, nan) }",
        "(x: f32[n]) { far: i64[] = const 99; y = gather(x, far, axis=0) }",
    ],
)
def test_a_check_that_compares_no_number_fails(text):
    with pytest.raises(AssertionError, match="no run gave"):
        assert_same_results(graph_of(text), graph_of(text), random.Random(0))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_are_recognised_and_lookalikes_are_not(spelling):
    text, left = SPELLINGS[spelling]
    graph = graph_of(text)
    for strategy in ("saturate", "restart"):
        result = nk.optimize(graph, strategy=strategy)
        assert " ".join(ops(result)) == left
        assert_same_results(graph, result, random.Random(0))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_variations_on_a_spelling_keep_their_result(spelling):
    check_variations(graph_of(SPELLINGS[spelling][0]), 5)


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


@pytest.mark.parametrize("strategy", ["saturate", "restart"])
def test_random_graphs_keep_their_result_and_settle(strategy):
    telling = 0
    for seed in range(200):
        rng = random.Random(f"{strategy} {seed}")
        graph = random_graph(rng)
        result = nk.optimize(graph, strategy=strategy)
        telling += bool(results_compared(graph, result, rng) and result.history.rewrites)
        assert len(nk.optimize(result).history.rewrites) == len(result.history.rewrites), seed
    assert telling > 160
