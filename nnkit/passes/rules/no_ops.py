"""Nodes that give back what they were given."""

from __future__ import annotations

import math

from nnkit.ir import Node, Value, is_float
from nnkit.ops import build
from nnkit.ops.reductions import highest_value, lowest_value
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.chains import REDUCTIONS
from nnkit.passes.rules.matching import is_core, uniform, with_constant
from nnkit.shapes import same, same_shape

rule = family("no_ops")


@rule("identity", example="(x: f32[4]) { a = identity(x); y = exp(a) }")
def remove_identity(graph: Neighbourhood, node: Node) -> Answer:
    """The readers of an `identity` read its input."""
    return node.inputs[0]


@rule("cast", "bitcast", example="(x: f32[4]) { a = cast(x, dtype=f32); y = exp(a) }")
def remove_idle_cast(graph: Neighbourhood, node: Node) -> Answer:
    """A cast to the dtype that a value already has goes."""
    (x,) = node.inputs
    return x if x.dtype == node.output.dtype else Declined(f"it changes the dtype of {x!r}")


@rule(
    "reshape", "broadcast", "tile", "slice", "pad", "transpose",
    example="(x: f32[n, 4]) { a = slice(x, axes=(1,), starts=(0,), stops=(9,), steps=(1,)); y = exp(a) }",
)  # fmt: skip
def remove_idle_move(graph: Neighbourhood, node: Node) -> Answer:
    """A reshape, broadcast, tile, slice, pad or transpose that leaves every element in place goes."""
    (x,), attrs = node.inputs, node.attrs
    if not same_shape(x.shape, node.output.shape):
        return Declined(f"it changes the shape of {x!r}")
    if node.op == "slice" and any(
        step < 0 and x.shape[axis] != 1 for axis, step in zip(attrs["axes"], attrs["steps"], strict=True)
    ):
        return Declined(f"it reverses {x.name!r}")
    if node.op == "pad" and not all(same(before, 0) for before, _ in attrs["pads"]):
        return Declined(f"it shifts {x.name!r}")
    if node.op == "transpose" and any(to != at and x.shape[at] != 1 for at, to in enumerate(attrs["perm"])):
        return Declined(f"it reorders the axes of {x.name!r}")
    return x


@rule("split", example="(x: f32[4]) { a = split(x, axis=0, sizes=(4,)); y = exp(a) }")
def remove_idle_split(graph: Neighbourhood, node: Node) -> Answer:
    """A split into one part goes."""
    return node.inputs[0] if len(node.outputs) == 1 else Declined(f"it makes {len(node.outputs)} parts")


@rule("concat", example="(x: f32[4], none: f32[0]) { a = concat(none, x, axis=0); y = exp(a) }")
def remove_empty_parts(graph: Neighbourhood, node: Node) -> Answer:
    """Empty parts leave a concat, and a concat of one part goes."""
    axis = node.attrs["axis"]
    parts = [part for part in node.inputs if part.shape[axis] != 0] or [node.inputs[0]]
    if len(parts) == len(node.inputs) > 1:
        return Declined(f"no part is certain to be empty along axis {axis}")
    return build.concat(parts, axis)


@rule(
    *REDUCTIONS, "max_pool", "avg_pool", "resize",
    example="(x: f32[n, 1]) { a = reduce_max(x, axes=(1,), keepdims=True); y = exp(a) }",
)  # fmt: skip
def remove_idle_window(graph: Neighbourhood, node: Node) -> Answer:
    """A reduction, pool or resize that takes each result from one element, where it was, goes."""
    (x,), attrs = node.inputs, node.attrs
    if node.op in REDUCTIONS:
        idle = all(same(x.shape[axis], 1) for axis in attrs["axes"])
    elif node.op == "resize":
        plain = not attrs["coordinates"].startswith("tf_") and set(attrs["scales"] or [1]) == {1}
        idle = plain and attrs["mode"] == "nearest" and same_shape(x.shape, node.output.shape)
    else:
        idle = {*attrs["window"], *attrs["strides"]} == {1} and set(attrs["pads"]) == {(0, 0)}
    return build.reshape(x, node.output.shape) if idle else Declined(f"it mixes or moves elements of {x!r}")


@rule(
    "conv", "conv_transpose", "linear",
    example="(x: f32[n, 3], w: f32[3, 2]) { b: f32[2] = const [0, 0]; y = linear(x, w, b) }",
)  # fmt: skip
def remove_zero_bias(graph: Neighbourhood, node: Node) -> Answer:
    """A bias of zeros goes."""
    x, weights, *bias = node.inputs
    if not bias:
        return Declined("it has no bias")
    source = graph.producer(bias[0])
    if uniform(source.inputs[0] if source and source.op == "broadcast" else bias[0]) != 0:
        return Declined(f"{bias[0].name!r} is not all 0")
    return node.replace(x, weights)


@rule(
    "add", "sub", "mul", "div", "pow", "maximum", "minimum", "and", "or", "xor",
    example="(x: f32[4]) { one: f32[] = const 1.0; a = mul(x, one); y = exp(a) }",
)  # fmt: skip
def remove_neutral_operand(graph: Neighbourhood, node: Node) -> Answer:
    """`x + 0`, `x * 1` and the like become `x`, stretched if the constant stretched it."""
    if not (operands := with_constant(node)):
        return Declined("it does not apply one constant to a computed value")
    x, constant = operands
    number = uniform(constant)
    if number is None or number != _neutral(node.op, x):
        return Declined(f"{constant.name!r} is not all {_neutral(node.op, x)}")
    drops_sign = is_float(x.dtype) and number == 0 and (math.copysign(1, number) > 0) == (node.op == "add")
    if drops_sign and (reader := _reader_of_zeros_sign(graph, node.output)):
        return Declined(f"it turns -0.0 into 0.0, and {reader.name!r} may tell them apart")
    return build.broadcast(x, node.output.shape)


def _neutral(op: str, x: Value) -> float:
    if op in ("maximum", "minimum"):
        return (lowest_value if op == "maximum" else highest_value)(x.dtype)
    if op == "and":
        return -1 if x.dtype.kind == "i" else highest_value(x.dtype)
    return 1 if op in ("mul", "div", "pow") else 0


_LOSE_ZEROS_SIGN = frozenset({
    "abs", "exp", "log", "cos", "cosh", "acos", "sigmoid", "hard_sigmoid", "softmax", "log_softmax", "equal",
    "less", "less_equal", "argmax", "argmin", "quantize", "shape", "nonzero", "matmul", "linear", "einsum",
    "conv", "conv_transpose", "attention", "layer_norm", "rms_norm", "batch_norm",
})  # fmt: skip
_MOST_FOLLOWED = 64


def _reader_of_zeros_sign(graph: Neighbourhood, value: Value) -> Node | None:
    """A later node that might turn the sign of a zero into more than that, as `1 / x` does."""
    waiting, seen = [value], {value}
    while waiting:
        value = waiting.pop()
        for node in graph.consumers(value) if is_float(value.dtype) else ():
            shifts = node.op == "add" and any(v.is_constant and v.data.all() for v in node.inputs)
            if node.op in _LOSE_ZEROS_SIGN or shifts:
                continue
            inverts = node.op == "div" and node.inputs[1] == value
            opaque = node.op in ("rsqrt", "pow", "bitcast") or node.subgraphs or not is_core(node)
            if inverts or opaque or len(seen) > _MOST_FOLLOWED:
                return node
            waiting += [result for result in node.outputs if result not in seen]
            seen.update(node.outputs)
    return None
