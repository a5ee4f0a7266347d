"""Looking things up, binding, cutting, and the stories and costs that a graph tells."""

import dataclasses

import numpy as np
import pytest

import nnkit as nk
from nnkit.ir.cut import cut
from nnkit.ir.text.parser import parse_example
from nnkit.ir.verifier import verify
from nnkit.ops import Arrays, run_graph
from nnkit.shapes import evaluate

POOL = "window=(2, 2), strides=(2, 2), pads=((0, 0), (0, 0)), dilations=(1, 1)"


def convnet(side, features):
    return parse_example(f"""graph net(image: f32[n, 3, {side}, {side}]) {{
      w: f32[64, 3, 3, 3] = const
      conv = conv(image, w, strides=(1, 1), pads=((1, 1), (1, 1)), dilations=(1, 1)) @scope("body")
      pool1 = max_pool(conv, {POOL}) @scope("body")
      act = relu(pool1) @scope("body")
      pool2 = max_pool(act, {POOL}) @scope("body")
      flat = reshape(pool2, shape=(n, 64 * ({side} // 4) * ({side} // 4))) @scope("head")
      dense: f32[{features}, 10] = const
      head = linear(flat, dense) @scope("head")
      return head
    }}""")


def test_a_shape_error_tells_the_story_and_the_fixes():
    with pytest.raises(nk.NNKitError) as error:
        nk.compile(convnet(32, 3136))
    for part in ("'head'", "4096 and 3136", "16 = 32 // 2, by max_pool 'pool1'", "4096 = 64 * 8 * 8"):
        assert part in str(error.value)
    assert "give 'dense' the shape [4096, 10], or feed 'image' the shape [n, 3, 28, 28]" in str(error.value)


def test_every_problem_is_listed_at_once_and_none_twice():
    graph = nk.parse("""graph(x: f32[2], z: f32[3]) {
      a = my.one(x)\n b = my.two(x)\n c = add(x, z)\n after = neg(c)\n return a, b, after }""")
    assert [problem.node for problem in graph.problems] == ["a", "b", "c"]
    with pytest.raises(nk.NNKitError, match=r"(?s)3 problems.*my.one.*my.two.*2 and 3"):
        nk.compile(graph)


def test_why_skips_what_changed_nothing():
    story = convnet("side", 3136).why("pool2", axis=-1)
    assert [step.node for step in story.steps] == [None, "pool1", "pool2"]
    assert [str(step.size) for step in story.steps] == ["side", "side // 2", "side // 4"]
    assert story.nodes == ("conv", "pool1", "act", "pool2")


def test_why_names_the_node_that_finds_a_size():
    graph = nk.parse("graph(x: f32[n]) { at = nonzero(x)\n y = concat(at, at, axis=1)\n return y }")
    assert graph.why("y", 1).lines() == [
        "nonzeros depends on the data: it is found by nonzero 'at' (line 1)",
        "2 * nonzeros is made by concat 'y' (line 2)",
    ]
    with pytest.raises(nk.NNKitError, match="no axis 2"):
        graph.why("y", 2)


def test_bind_propagates_and_refuses_illegal_sizes():
    graph = convnet("side", 3136)
    assert graph.bind(side=28, n="batch")["pool1"].shape == (nk.spec("f32[batch]").shape[0], 64, 14, 14)
    with pytest.raises(nk.NNKitError, match=r"(?s)side = 40.*'head'.*side = 31"):
        graph.bind(side=40)
    with pytest.raises(nk.NNKitError, match="'side'"):
        graph.bind(sid=1)


def test_costs_are_formulas_per_node_and_scope():
    summary = convnet(28, 3136).summary(depth=1)
    assert [(row.name, row.parameters) for row in summary.rows] == [("body", 1728), ("head", 31360)]
    assert evaluate(summary.nodes["conv"].flops, {"n": 2}) == 2 * (2 * 64 * 28 * 28) * 27
    assert summary.at(n=2).nodes["head"].activation_bytes == 2 * 10 * 4
    assert "33,088" in repr(summary)


def test_a_piece_gives_what_the_whole_does():
    graph = convnet(28, 3136)
    image = np.random.default_rng(0).standard_normal((2, 3, 28, 28), np.float32)
    front, back = cut(graph, outputs=["act"]), cut(graph, inputs=["act"])
    assert [node.name for node in back.nodes] == ["pool2", "flat", "head"]
    verify(back)
    middle = run_graph(Arrays(), front, [image])
    np.testing.assert_array_equal(run_graph(Arrays(), back, middle), run_graph(Arrays(), graph, [image]))
    with pytest.raises(nk.NNKitError, match="also need"):
        cut(graph, inputs=["dense"])


def test_a_graph_cannot_be_changed():
    graph = convnet(28, 3136)
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.nodes = ()
    with pytest.raises(TypeError):
        graph.nodes[0].attrs["groups"] = 2
    with pytest.raises(ValueError, match="read-only"):
        graph["w"].data[...] = 0
    with pytest.raises(nk.NNKitError, match="'pool1'"):
        graph["pool_1"]


def test_the_verifier_catches_disorder_and_stale_types():
    graph = convnet(28, 3136)
    with pytest.raises(nk.NNKitError, match="before anything writes"):
        verify(dataclasses.replace(graph, nodes=graph.nodes[::-1]))
    pool = graph.node("pool1")
    stale = dataclasses.replace(pool, attrs={**pool.attrs, "strides": (1, 1)})
    with pytest.raises(nk.NNKitError, match="should be"):
        verify(dataclasses.replace(graph, nodes=(graph.nodes[0], stale, *graph.nodes[2:])))


def test_a_table_of_positions_bounds_the_length():
    graph = parse_example("""graph(x: f32[n]) { table: f32[512, 2] = const\n two: i64[] = const 2
      count = iota(size=n)\n at = add(count, two)\n y = gather(table, at, axis=0)\n return y }""")
    assert [(str(constraint), constraint.node) for constraint in graph.constraints] == [("n <= 510", "y")]


def test_a_value_equals_its_own_versions_and_no_other_models():
    text = "graph(x: f32[n]) {\n a = identity(x)\n y = relu(a)\n return y }"
    graph, other = nk.parse(text), nk.parse(text)
    for name in "xy":
        assert graph[name] == nk.optimize(graph)[name] == graph.bind(n=2)[name]
        assert graph[name] != other[name] and other[name] not in {graph[name]}
