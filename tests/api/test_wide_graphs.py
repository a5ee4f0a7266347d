"""Work grows in proportion to a graph's width. Lines run are counted, because times are not steady."""

import sys

import numpy as np
import pytest
from onnx import helper, numpy_helper

import nnkit as nk
from nnkit.formats.onnx.export import to_proto


def wide(width, sources="one input", joined=True):
    names = [f"a{i}" for i in range(width)]
    reads = [f"x{i}" if sources == "many inputs" else "x" for i in range(width)]
    if sources == "many weights":
        nodes = [helper.make_node("Mul", ["x", f"w{name}"], [name]) for name in names]
    else:
        nodes = [helper.make_node("Relu", [x], [name]) for x, name in zip(reads, names, strict=True)]
    nodes += [helper.make_node("Concat", names, ["y"], axis=1)] * joined
    weights = [numpy_helper.from_array(np.full(8, i + 2, "f"), f"w{name}") for i, name in enumerate(names)]
    inputs = [helper.make_tensor_value_info(name, 1, ["n", 8]) for name in dict.fromkeys(reads)]
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in (["y"] if joined else names)]
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def lines_run(step, model):
    graph, count, tracer = nk.load(model), 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        step(model, graph)
    finally:
        sys.settrace(tracer)
    return count


STEPS = {
    "optimise": lambda model, graph: nk.optimize(graph),
    "save": lambda model, graph: to_proto(graph),
    "cut": lambda model, graph: nk.load(model, inputs=graph.inputs, outputs=graph.outputs),
    "choose outputs": lambda model, graph: nk.load(model, outputs=graph.outputs),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize(
    "shape", [("one input", True), ("many inputs", True), ("many weights", False)], ids=lambda shape: shape[0]
)
def test_four_times_the_width_takes_four_times_the_work(step, shape):
    step(wide(3, *shape), nk.load(wide(3, *shape)))
    small, large = (lines_run(step, wide(width, *shape)) for width in (60, 240))
    assert large < 4.2 * small
