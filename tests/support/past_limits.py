"""Models that ask for too much. Run as a module, it tries each under a cap on memory and CPU time."""

import json
import resource
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper

import nnkit as nk


def model(body, inputs="float[n] x", functions=""):
    header = '<ir_version: 9, opset_import: ["": 19, "local": 1]>'
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {body} }} {functions}")


def function(name, body):
    return f'<domain: "local", opset_import: ["": 19, "local": 1]> {name} (x) => (y) {{ {body} }}'


def chain(step, count, inputs="float[n] x"):
    """`step` computes {y} from {x}, and may name other values after {y}."""
    steps = " ".join(step.format(x=f"v{i}", y=f"v{i + 1}") for i in range(count))
    return model(f"v0 = Identity(x) {steps} y = Identity(v{count})", inputs)


def doubling_functions():
    levels = [function(f"f{i}", f"a = local.f{i + 1}(x) y = local.f{i + 1}(a)") for i in range(40)]
    return model("y = local.f0(x)", functions=" ".join([*levels, function("f40", "y = Neg(x)")]))


def recursive_function():
    return model("y = local.f(x)", functions=function("f", "y = local.f(x)"))


def nested_branches():
    nested = model("y = Identity(x)", "float[n] x, bool c")
    node = nested.graph.node[0]
    for depth in range(200):
        node.CopyFrom(helper.make_node("If", ["c"], node.output[:]))
        for name in ("else_branch", "then_branch"):
            branch = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            branch.node.append(helper.make_node("Identity", ["x"], [f"{name}{depth}"]))
            branch.output.add(name=f"{name}{depth}")
        node = branch.node[0]
    return nested


def nested_text():
    return "graph g(x: f32[2]) {\n y = neg(x, a=" + "(" * 2_000


def growing_formula():
    pool = "{y}p = MaxPool<kernel_shape=[3], strides=[3]>({x}) {y} = Concat<axis=2>({x}, {y}p)"
    return chain(pool, 200, "float[1, 1, n] x")


def squared(size):
    square = "{y}u = Unsqueeze({x}, one) {y}m = Mul({y}u, {x}) {y} = Reshape({y}m, flat)"
    inputs = f"float[{size}] x"
    result = chain("{y}c = Concat<axis=0>({x}, x) " + square.replace("{x}", "{y}c"), 40, inputs)
    result.graph.initializer.extend(
        helper.make_tensor(name, TensorProto.INT64, [1], [value])
        for name, value in (("one", 1), ("flat", -1))
    )
    return result


def filled(rest):
    return model(f"s = Constant<value_ints=[100000, 100000]>() c = ConstantOfShape(s) {rest}")


def doubling_constant():
    result = chain("{y} = Concat<axis=0>({x}, {x})", 50, "")
    result.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(4.0), "x"))
    return result


SOURCES = {
    "nodes": doubling_functions,
    "recursion": recursive_function,
    "nesting": nested_branches,
    "nesting in text": nested_text,
    "formula": growing_formula,
    "powers": lambda: squared("n"),
    "digits": lambda: squared(3),
    "rank": lambda: chain("{y}a = Constant<value_ints=[0]>() {y} = Unsqueeze({x}, {y}a)", 100),
    "fill": lambda: filled("d = Sin(c) y = Add(d, x)"),
    "sum of a fill": lambda: filled("d = CumSum(c, a) a = Constant<value_int=0>() y = ReduceMax(d)"),
    "range": lambda: model(
        "a = Constant<value_int=1>() b = Constant<value_int=99999999999>() y = Range(a, b, a)"
    ),
    "doubling": doubling_constant,
    "parts": lambda: model("y = SplitToSequence(x)", "float[1000000000] x"),
    "window": lambda: model(
        "c = Constant<value=float[1,1,1] {1}>() "
        "y = MaxPool<kernel_shape=[2000000001], pads=[1000000000, 1000000000]>(c)"
    ),
    "trips": lambda: model(
        "m = Constant<value_int=1000000000000>() z = Constant<value_float=1.0>() "
        'y = Loop<body = b (int64 i, bool c, float v) => (d, w) {d = Identity(c) w = Sin(v)}>(m, "", z)'
    ),
}


def outcome(source):
    try:
        graph = nk.parse(source) if isinstance(source, str) else nk.load(source)
        fast = nk.optimize(graph)
        assert str(fast) and sum(array.nbytes for array in fast.constants.values()) < 2**20
    except nk.NNKitError as error:
        return type(error).__name__
    return "problems" if graph.problems else "small"


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    print(json.dumps({name: outcome(SOURCES[name]()) for name in sys.argv[1:] or SOURCES}))
