"""Recognising activation functions that were spelled out.

Most of these rules start at the one op that gives the function away, such as `erf` for GELU.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnkit.ir import Node, Value, emit, is_float
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.formulas import (
    ARITHMETIC,
    ONE,
    Formula,
    around_curve,
    expand,
    formula_text,
    formulas_below,
    matches,
    term,
    values_in,
)
from nnkit.passes.rules.matching import both_ways, made_by, uniform, with_constant

rule = family("activations")


@rule(
    "erf", "tanh",
    example="""(x: f32[n, 4]) { root: f32[] = const 1.4142135; one: f32[] = const 1.0; half: f32[] = const 0.5
        d = div(x, root); e = erf(d); p = add(e, one); m = mul(x, p); y = mul(m, half) }""",
)  # fmt: skip
def recognize_gelu(graph: Neighbourhood, node: Node) -> Answer:
    """`x / 2 * (1 + erf(x / √2))`, or its `tanh` approximation, becomes `gelu`."""
    inner = expand(graph, node.inputs[0])
    if len(values_in(inner)) != 1:
        return Declined(f"{node.inputs[0].name!r} is {formula_text(inner)}, not a formula of one value")
    (x,) = values_in(inner)
    sign = math.copysign(1, inner.get(term(x), 1))  # both curves are odd, and erfc(-x) is 1 - erf(-x)
    approximate = node.op == "tanh"
    argument, wanted = around_curve("gelu", x, {term(node.output): sign}, approximate=approximate)
    argument = {factors: sign * coefficient for factors, coefficient in argument.items()}
    if not matches(inner, argument, x):
        return Declined(f"it reads {formula_text(inner)}, where GELU has {formula_text(argument)}")
    for top, formula in formulas_below(graph, node.output, lambda n: _scales_only(graph, n, x)):
        if matches(formula, wanted, x):
            return {top: emit("gelu", x, approximate=approximate)}
    return _not_used_as(graph, node.output, wanted)


def _scales_only(graph: Neighbourhood, node: Node, x: Value) -> bool:
    return node.op in ("mul", "div") and x in node.inputs and graph.uses(node.output) == 1


def _not_used_as(graph: Neighbourhood, value: Value, wanted: Formula) -> Declined:
    if graph.is_output(value):
        return Declined(f"{value.name!r} is also an output of the graph")
    return Declined(f"{value.name!r} does not go only into {formula_text(wanted)}")


@rule("sigmoid", example="(x: f32[n, 4]) { s = sigmoid(x); y = mul(x, s) }")
def recognize_silu(graph: Neighbourhood, node: Node) -> Answer:
    """`x * sigmoid(x)` becomes `silu`."""
    (x,) = node.inputs
    for top, formula in formulas_below(graph, node.output):
        if formula == {term(x, node.output): 1}:
            return {top: emit("silu", x)}
    return _not_used_as(graph, node.output, {term(x, node.output): 1})


@rule(
    "exp",
    example="(x: f32[4]) { k: f32[] = const 1.0; m = neg(x); e = exp(m); d = add(e, k); y = div(k, d) }",
)
def recognize_sigmoid(graph: Neighbourhood, node: Node) -> Answer:
    """`1 / (1 + exp(-x))` becomes `sigmoid`, and `x / (1 + exp(-x))` becomes `silu`."""
    inner = expand(graph, node.inputs[0])
    x = next(iter(values_in(inner)), node.output)
    if inner != {term(x): -1} or not is_float(x.dtype):
        return Declined(f"{node.inputs[0].name!r} is not a negated value")
    total, formula = next(formulas_below(graph, node.output), (x, {}))
    if formula != {ONE: 1, term(node.output): 1}:
        return _not_used_as(graph, node.output, {ONE: 1, term(node.output): 1})
    for top, formula in formulas_below(graph, total):
        for op, numerator in (("sigmoid", ONE), ("silu", term(x))):
            if formula == {numerator | {(total, -1)}: 1}:
                return {top: emit(op, x)}
    return Declined(f"{total.name!r} does not only divide 1 or {x.name!r}")


def bounds(node: Node | None) -> tuple[Value, Any, Any] | None:
    """What a relu, clip, maximum or minimum clamps, and between which numbers. None is no bound."""
    if node is None or node.op not in _CLAMPS or node.output.dtype.kind in "bc":
        return None
    if node.op in ("relu", "clip"):
        x, low, high = node.inputs[0], node.attrs.get("low", 0), node.attrs.get("high")
    elif (operands := with_constant(node)) and operands[0].shape == node.output.shape:
        x, bound = operands[0], uniform(operands[1])
        low, high = (bound, None) if node.op == "maximum" else (None, bound)
    else:
        return None
    given = [bound for bound in (low, high) if bound is not None]
    plain = all(isinstance(bound, int | float) and str(bound) not in ("nan", "-0.0") for bound in given)
    return (x, low, high) if given and plain else None


_CLAMPS = ("relu", "clip", "maximum", "minimum")


@rule(*_CLAMPS, example="(x: f32[4]) { six: f32[] = const 6.0; a = relu(x); y = minimum(a, six) }")
def recognize_clip(graph: Neighbourhood, node: Node) -> Answer:
    """Clamps in a row become one `clip`, as in ReLU6, and `maximum(x, 0)` becomes `relu`."""
    if not (outer := bounds(node)):
        return Declined("its bounds are not plain numbers")
    x, low, high = outer
    if inner := bounds(graph.producer(x)):

        def clamped(bound: Any) -> Any:
            bound = bound if low is None else max(bound, low)
            return bound if high is None else min(bound, high)

        x, inner_low, inner_high = inner
        low, high = (
            low if inner_low is None else clamped(inner_low),
            high if inner_high is None else clamped(inner_high),
        )
    elif node.op == "relu" or (low, high) != (0, None):
        return Declined(f"{x.name!r} is not clamped already")
    return emit("relu", x) if (low, high) == (0, None) else emit("clip", x, low=low, high=high)


@rule(
    "clip",
    example="""(x: f32[4]) { three: f32[] = const 3.0; six: f32[] = const 6.0
        a = add(x, three); c = clip(a, low=0, high=6); m = mul(x, c); y = div(m, six) }""",
)
def recognize_hard_sigmoid(graph: Neighbourhood, node: Node) -> Answer:
    """`clip(x + 3, 0, 6) / 6` and its kin become `hard_sigmoid`, also inside hard-swish."""
    _, low, high = bounds(node) or (None, None, None)
    if low != 0 or high is None or not 0 < high < math.inf or not is_float(node.output.dtype):
        return Declined("it does not clip floats to between 0 and a positive number")
    line = expand(graph, node.inputs[0], lambda n: _is_linear_step(graph, n))
    x = next(iter(values_in(line)), node.output)
    if line.keys() != {term(x), ONE} or not all(0 < abs(number) < 1e3 for number in line.values()):
        return Declined(f"{node.inputs[0].name!r} is not one value times a number, plus a number")
    attrs = {"slope": line[term(x)] / high, "offset": line[ONE] / high}
    if high == 1:
        return emit("hard_sigmoid", x, **attrs)
    for top, formula in formulas_below(graph, node.output):
        if matches(formula, {term(node.output): 1 / high}, x):
            return {top: emit("hard_sigmoid", x, **attrs)}
        if matches(formula, {term(x, node.output): 1 / high}, x):
            return {top: x * emit("hard_sigmoid", x, **attrs)}
    return _not_used_as(graph, node.output, {term(node.output): 1 / high})


def _is_linear_step(graph: Neighbourhood, node: Node) -> bool:
    by_number = any(uniform(value) is not None for value in node.inputs)
    return node.op in ARITHMETIC and by_number and graph.uses(node.output) == 1


@rule(
    "where", "maximum",
    example="""(x: f32[4]) { zero: f32[] = const 0.0; slope: f32[] = const 0.1
        c = less(zero, x); m = mul(x, slope); y = where(c, x, m) }""",
)  # fmt: skip
def recognize_leaky_relu(graph: Neighbourhood, node: Node) -> Answer:
    """A choice between `x` and `x * slope`, by sign or by size, becomes `leaky_relu`."""
    if not is_float(node.output.dtype):
        return Declined(f"{node.output!r} does not hold floats")
    if node.op == "maximum":
        for x, other in both_ways(node):
            if 0 < _slope(graph, other, x) <= 1:
                return emit("leaky_relu", x, slope=_slope(graph, other, x))
        return Declined("neither input is the other times a number between 0 and 1")
    condition, yes, no = node.inputs
    if isinstance(test := made_by(graph, condition, "less", "less_equal"), Declined):
        return test
    left, right = test.inputs
    x, positive, negative = (right, yes, no) if uniform(left) == 0 else (left, no, yes)
    if x != positive or 0 not in (uniform(left), uniform(right)):
        return Declined(f"{condition.name!r} does not test the sign of {positive.name!r}")
    if str(uniform(negative)) == "0.0":
        return (
            emit("relu", x) if x == no else Declined(f"it turns NaN in {x.name!r} into 0, and relu does not")
        )
    if not 0 < _slope(graph, negative, x) < math.inf:
        return Declined(f"{negative.name!r} is not {x.name!r} times a positive number")
    return emit("leaky_relu", x, slope=_slope(graph, negative, x))


def _slope(graph: Neighbourhood, value: Value, x: Value) -> float:
    """The number by which `value` is a multiple of `x`, or NaN."""
    formula = expand(graph, value, lambda node: node.op in ("mul", "neg") and x in node.inputs)
    return formula[term(x)] if formula.keys() == {term(x)} else math.nan


@rule(
    "add", "sub",
    example="""(x: f32[n, 4]) { slope: f32[4] = const
        p = relu(x); m = neg(x); r = relu(m); s = mul(r, slope); y = sub(p, s) }""",
)  # fmt: skip
def recognize_prelu(graph: Neighbourhood, node: Node) -> Answer:
    """`relu(x) - slope * relu(-x)` becomes `leaky_relu`, or the `where` that stands for PReLU."""
    for positive, rest in list(both_ways(node))[: 2 if node.op == "add" else 1]:
        if relu := graph.sole_producer(positive, "relu"):
            x, formula = relu.inputs[0], expand(graph, rest)
            parts = [v for v in values_in(formula) if not v.is_constant]
            slopes = [v for v in values_in(formula) if v.is_constant]
            sign = len(parts) == 1 and is_float(x.dtype) and _negative_part(graph, parts[0], x)
            if sign and len(slopes) <= 1 and formula.keys() == {term(*parts, *slopes)}:
                slope = sign * formula[term(*parts, *slopes)] * (1 if node.op == "add" else -1)
                return prelu(x, slopes[0].data * slope if slopes else slope)
    return Declined("it does not join relu(x) with a multiple of the negative part of x")


def _negative_part(graph: Neighbourhood, value: Value, x: Value) -> int:
    """1 if `value` is `min(x, 0)`, -1 if it is `max(-x, 0)`, and else 0."""
    clamp = bounds(graph.producer(value))
    if clamp == (x, None, 0):
        return 1
    if clamp is None or clamp[1:] != (0, None):
        return 0
    return -1 if _slope(graph, clamp[0], x) == -1 else 0


def prelu(x: Value, slope: Any) -> Value | Declined:
    if not np.isfinite(slope).all():
        return Declined("the slope holds NaN or infinity")
    if np.ndim(slope) == 0:
        return emit("leaky_relu", x, slope=float(slope))
    return emit("where", x < 0, x * np.asarray(slope, x.dtype), x)
