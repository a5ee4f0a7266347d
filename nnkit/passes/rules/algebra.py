"""Identities of arithmetic and logic that hold for NaN and infinity too."""

from __future__ import annotations

import numpy as np

from nnkit.ir import Node, Value, emit, is_float, is_integer
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.matching import is_pointwise, made_by, made_only_for, uniform, with_constant
from nnkit.shapes import Dim, broadcast_shapes, product, same, same_shape

rule = family("algebra")


@rule(example="(x: f32[n, 4], b: f32[4]) { wide = broadcast(b, shape=(n, 4)); y = add(x, wide) }")
def postpone_broadcast(graph: Neighbourhood, node: Node) -> Answer:
    """An elementwise op reads what was broadcast, and only its result is stretched, if need be."""
    if not is_pointwise(node):
        return None
    sources = [graph.producer(value) for value in node.inputs]
    stretched = [source for source in sources if source and source.op == "broadcast"]
    if not stretched or node.output.shape is None:
        return None
    operands = [s.inputs[0] if s and s in stretched else v for s, v in zip(sources, node.inputs, strict=True)]
    shape = node.output.shape
    for value in operands:
        if not all(n == 1 or same(n, m) for n, m in zip(value.shape[::-1], shape[::-1], strict=False)):
            return Declined(f"whether {value!r} is stretched depends on the sizes")
    implied = same_shape(broadcast_shapes(*(value.shape for value in operands)), shape)
    if not implied and all(graph.uses(source.output) > 1 for source in stretched):
        return Declined(f"{stretched[0].output.name!r} has other readers, so there would be a broadcast more")
    return build.broadcast(node.replace(*operands), shape)


@rule(
    "neg", "not", "abs", "sign", "floor", "ceil", "round",
    example="(x: f32[4]) { a = neg(x); b = neg(a); y = exp(b) }",
)  # fmt: skip
def merge_unary(graph: Neighbourhood, node: Node) -> Answer:
    """`-(-x)` and `not not x` are `x`, and a second rounding, `abs` or `sign` does nothing."""
    (x,), roundings = node.inputs, ("floor", "ceil", "round")
    if node.op in roundings and is_integer(x.dtype):
        return x
    if isinstance(inner := made_by(graph, x, *(roundings if node.op in roundings else [node.op])), Declined):
        return inner
    return inner.inputs[0] if node.op in ("neg", "not") else x


@rule("add", "sub", example="(x: f32[4], z: f32[4]) { m = neg(z); y = add(x, m) }")
def absorb_negation(graph: Neighbourhood, node: Node) -> Answer:
    """`a + -b` is `a - b`, and `a - -b` is `a + b`."""
    a, b = node.inputs
    if node.op == "add" and not made_by(graph, b, "neg"):
        a, b = b, a
    if isinstance(negation := made_by(graph, b, "neg"), Declined):
        return negation
    return a - negation.inputs[0] if node.op == "add" else a + negation.inputs[0]


@rule("where", example="(c: bool[4], a: f32[4], b: f32[4]) { d = not(c); y = where(d, a, b) }")
def absorb_not(graph: Neighbourhood, node: Node) -> Answer:
    """A `where` on a negated condition swaps its sides."""
    condition, yes, no = node.inputs
    if isinstance(negation := made_by(graph, condition, "not"), Declined):
        return negation
    return node.replace(negation.inputs[0], no, yes)


@rule(
    "and", "or", "mul", "maximum", "minimum",
    example="(x: bool[4]) { no: bool[] = const False; y = and(x, no) }",
)  # fmt: skip
def fold_settled_result(graph: Neighbourhood, node: Node) -> Answer:
    """`x and x` is `x`, `x and false` is false, and for integers `x * 0` is 0."""
    a, b = node.inputs
    if a == b and node.op != "mul":
        return a
    number = uniform(operands[1]) if (operands := with_constant(node)) else None
    settles = number is True if node.op == "or" else node.op in ("and", "mul") and number == 0
    if not settles:
        return Declined("neither input settles the result alone")
    if a.dtype.kind not in "biu":
        return Declined("0 times NaN or infinity is NaN")
    return build.full(node.output.shape, number, a.dtype)


@rule("pow", example="(x: f32[4]) { two: f32[] = const 2.0; y = pow(x, two) }")
def square_by_multiplying(graph: Neighbourhood, node: Node) -> Answer:
    """`x ** 2` becomes `x * x`, which every backend does faster."""
    x, exponent = node.inputs
    return x * x if uniform(exponent) == 2 else Declined(f"{exponent.name!r} is not the constant 2")


@rule(
    "div", "mul",
    example="(x: f32[n, 4]) { four: f32[] = const 4.0; s = reduce_sum(x, axes=(1,)); y = div(s, four) }",
)  # fmt: skip
def recognize_mean(graph: Neighbourhood, node: Node) -> Answer:
    """A sum over the number of its terms is a mean."""
    total, divisor = with_constant(node) or node.inputs
    if isinstance(inner := made_only_for(graph, total, "reduce_sum"), Declined):
        return inner
    count, number = product(inner.inputs[0].shape[axis] for axis in inner.attrs["axes"]), uniform(divisor)
    if isinstance(count, Dim):
        known = divisor.contents is not None and divisor.contents.size == 1
        divides = node.op == "div" and known and divisor.contents.item() == count
    else:
        divides = number == count if node.op == "div" else count and number == total.dtype.type(1 / count)
    if not divides or not is_float(total.dtype):
        return Declined(f"it does not divide floats by {count}, the number of terms in {total.name!r}")
    return emit("reduce_mean", *inner.inputs, **inner.attrs)


@rule(
    "add", "mul",
    example="(x: f32[4]) { a: f32[] = const 2.0; b: f32[] = const 3.0; m = mul(x, a); y = mul(m, b) }",
)  # fmt: skip
def merge_constant_operands(graph: Neighbourhood, node: Node) -> Answer:
    """`x * a * b` is `x * (a * b)`, and for integers `x + a + b` is `x + (a + b)`."""
    if isinstance(chain := constant_chain(graph, node), Declined):
        return chain
    x, a, b = chain
    if x.dtype.kind not in "iu":
        if node.op == "add" or not is_float(x.dtype):
            return Declined(f"{a.name!r} may round away digits of {x.name!r} on purpose")
        with np.errstate(all="ignore"):
            p, q, both = np.abs(a.data), np.abs(b.data), np.abs(a.data * b.data)
            one_way = ((p >= 1) == (q >= 1)) | (p == 1) | (q == 1)
            if not (one_way & (both > 1e-4) & (both < 1e4)).all():
                return Declined(f"{x.name!r} times {a.name!r} may overflow or underflow on the way")
    return joined(node, x, a, b)


def joined(node: Node, x: Value, a: Value, b: Value) -> Value:
    with np.errstate(all="ignore"):
        both = np.asarray(a.data + b.data if node.op == "add" else a.data * b.data, x.dtype)
    return x + both if node.op == "add" else x * both


def constant_chain(graph: Neighbourhood, node: Node) -> tuple[Value, Value, Value] | Declined:
    """`x`, `a` and `b`, if the node is `op(op(x, a), b)` with constants that join without growing."""
    if not (outer := with_constant(node)):
        return Declined("it does not apply one constant to a computed value")
    if isinstance(first := made_only_for(graph, outer[0], node.op), Declined):
        return first
    if not (inner := with_constant(first)):
        return Declined(f"{first.name!r} does not apply one constant to a computed value")
    (x, a), b = inner, outer[1]
    if product(broadcast_shapes(a.shape, b.shape)) not in (a.size, b.size):
        return Declined(f"{a!r} and {b!r} would make a larger constant")
    if any(v.size != 1 and graph.uses(v) > 1 and not graph.may_grow(v.data.nbytes) for v in (a, b)):
        return Declined(f"{a!r} or {b!r} is shared, and too large to copy")
    return x, a, b
