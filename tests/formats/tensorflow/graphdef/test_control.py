"""Checks, Switch and Merge in graphs written by hand. `test_ops.py` has them as TensorFlow writes them."""

import numpy as np
import pytest

pytest.importorskip("tensorboard")

import nnkit as nk
from tests.support.graphdef import boolean, const, node, placeholder
from tests.support.results import evaluated

X = np.array([[1, -2, 3]], np.float32)
ASSERTED = (
    placeholder("x"), const("zero", 0.0), const("axes", [0, 1]), node("above", "Greater", "x", "zero"),
    node("all", "All", "above", "axes"), node("check", "Assert", "all", "x"), node("half", "Neg", "x"),
)  # fmt: skip
BRANCHES = (
    placeholder("x"), node("fork", "Switch", "x", "flag"), node("pivot", "Switch", "flag", "flag"),
    node("on", "Identity", "pivot:1"), node("off", "Identity", "pivot"), node("mean", "VariableV2"),
    node("train", "AssignSub", "mean", "fork:1"), node("infer", "Relu", "fork"),
    node("y", "Merge", "train", "infer"),
)  # fmt: skip


@pytest.mark.parametrize("backend", [None, "numpy", "xla"])
def test_assertion_stops_every_output_and_keeps_their_names(load, backend):
    graph = load(*ASSERTED, node("y", "Neg", "half", "^check"), node("size", "Shape", "x"))
    program = nk.compile(graph, **({"backend": backend} if backend else {}))
    assert program.run({"x": abs(X)})["y"].tolist() == abs(X).tolist()
    for name in ("y", "size"):
        with pytest.raises(nk.NNKitError, match=r"'check'.*assertion failed"):
            program.run({"x": X}, outputs=[name])


def test_assertion_that_nothing_waits_for_runs_unless_the_outputs_are_named(load):
    with pytest.raises(nk.NNKitError, match="assertion failed"):
        evaluated(load(*ASSERTED), [X])
    assert evaluated(load(*ASSERTED, outputs=["half"]), [X])[0].tolist() == (-X).tolist()


def test_assertion_on_the_part_that_is_cut_off_goes_with_it(load):
    graph = load(*ASSERTED, node("y", "Neg", "half", "^check"), inputs=["half"], outputs=["y"])
    assert evaluated(graph, [X])[0].tolist() == (-X).tolist()


def test_assertion_that_inference_proves_leaves_nothing(load):
    graph = load(
        placeholder("x"), node("rank", "Rank", "x"), const("two", 2), node("fits", "Equal", "rank", "two"),
        node("check", "Assert", "fits"), node("y", "Neg", "x", "^check"),
    )  # fmt: skip
    assert [each.op for each in nk.optimize(graph).nodes] == ["neg"]


def test_effect_that_cannot_run_is_not_dropped(load):
    graph = load(placeholder("x"), node("say", "PrintV2", "x"), node("y", "Neg", "x", "^say"))
    with pytest.raises(nk.NNKitError, match=r"tf\.PrintV2"):
        nk.compile(nk.optimize(graph))


def test_constant_switch_leaves_only_its_branch(load):
    graph = load(boolean("flag", False), *BRANCHES)
    assert [value.name for value in graph.outputs] == ["y"]
    assert [each.op for each in nk.optimize(graph).nodes] == ["relu"]
    assert evaluated(load(boolean("flag", False), *BRANCHES, outputs=["infer"]), [X])[0].tolist() == [
        [1, 0, 3]
    ]


@pytest.mark.parametrize(
    ("flag", "when"),
    [(boolean("flag", True), "never"), (placeholder("flag", (), "BOOL"), "only for one truth")],
)
def test_value_inside_a_branch_that_may_not_run_is_refused(load, flag, when):
    with pytest.raises(nk.NNKitError, match=f"'infer' follows a Switch, and is computed {when}"):
        load(flag, *BRANCHES, outputs=["infer"])


def test_merge_of_two_values_that_are_both_computed_is_refused(load):
    with pytest.raises(nk.NNKitError, match="No Switch chooses"):
        load(placeholder("x"), node("minus", "Neg", "x"), node("y", "Merge", "x", "minus"))
