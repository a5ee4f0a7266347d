"""Recognising softmax and the normalisations that were spelled out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nnkit.ir import Node, Value, emit, is_float
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.activations import bounds
from nnkit.passes.rules.formulas import ARITHMETIC, ONE, Formula, expand, formulas_below, term, values_in
from nnkit.passes.rules.matching import both_ways, is_per_channel, made_by, made_only_for, read_by, uniform
from nnkit.shapes import product, same, same_shape

rule = family("norms")


def reduction_of(graph: Neighbourhood, value: Value, op: str, x: Value) -> tuple[int, ...] | Declined:
    """The axes over which `value` reduces `x`, if it also lines up with `x` again when it broadcasts."""
    node = graph.producer(_unshaped(graph, value))
    if node and node.op == op and node.inputs[0] == x:
        axes = tuple(sorted(node.attrs["axes"]))
    elif not (axes := _reduced_before_moving(graph, _unshaped(graph, value), op, x)):
        return Declined(f"{value.name!r} is not a {op} of {x.name!r}")
    return axes if _lines_up(value, x, axes) else _misaligned(value, x, axes)


def _reduced_before_moving(graph: Neighbourhood, value: Value, op: str, x: Value) -> tuple[int, ...]:
    """`jax.vmap` reduces first, and then rearranges both the result and the operand, which becomes `x`."""
    (reduced, order), (source, perm) = _untransposed(graph, value), _untransposed(graph, x)
    node = graph.producer(reduced)
    if node is None or node.op != op:
        return ()
    (operand,), gone = node.inputs, tuple(node.attrs["axes"])
    if operand == _unshaped(graph, x) and reduced == value and gone == (operand.rank - 1,):
        return (x.rank - 1,) if same_shape(x.shape[-1:], operand.shape[-1:]) else ()
    if operand != source:
        return ()
    kept = [axis for axis in range(source.rank) if node.attrs["keepdims"] or axis not in gone]
    ours, theirs = (
        [axis for axis in axes if axis not in gone and source.shape[axis] != 1]
        for axes in (perm, [kept[axis] for axis in order])
    )
    return tuple(sorted(map(perm.index, gone))) if ours == theirs else ()


def _untransposed(graph: Neighbourhood, value: Value) -> tuple[Value, Sequence[int]]:
    node = graph.producer(value)
    return (
        (node.inputs[0], node.attrs["perm"])
        if node and node.op == "transpose"
        else (value, range(value.rank))
    )


def _unshaped(graph: Neighbourhood, value: Value) -> Value:
    node = graph.producer(value)
    return node.inputs[0] if node and node.op == "reshape" else value


def _lines_up(statistic: Value, x: Value, axes: Sequence[int]) -> bool:
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return same_shape((1,) * (x.rank - statistic.rank) + statistic.shape, kept)


def _misaligned(statistic: Value, x: Value, axes: Sequence[int]) -> Declined:
    return Declined(f"{statistic!r} has lost axes {list(axes)}, so it broadcasts along others of {x!r}")


def _less_its(graph: Neighbourhood, value: Value, op: str) -> tuple[Value, tuple[int, ...]] | Declined:
    """`x` and the axes, if `value` is `x - op(x, axes)`."""
    if isinstance(difference := made_by(graph, value, "sub"), Declined):
        return difference
    x, statistic = difference.inputs
    if op == "reduce_max" and not isinstance(stop := made_by(graph, statistic, "stop_gradient"), Declined):
        statistic = stop.inputs[0]  # a softmax has no gradient through its shift
    axes = reduction_of(graph, statistic, op, x)
    return axes if isinstance(axes, Declined) else (x, axes)


@rule(
    "exp",
    example="""(x: f32[n, 4]) { top = reduce_max(x, axes=(1,), keepdims=True); d = sub(x, top); e = exp(d)
        total = reduce_sum(e, axes=(1,), keepdims=True); y = div(e, total) }""",
)
def recognize_softmax(graph: Neighbourhood, node: Node) -> Answer:
    """`exp(x - max(x))` over its sum becomes `softmax`, and the form with logarithms `log_softmax`."""
    if isinstance(shifted := _less_its(graph, node.inputs[0], "reduce_max"), Declined):
        return Declined(f"{shifted.reason}, so exp may overflow where softmax would not")
    x, axes = shifted
    if len(axes) != 1:
        return Declined(f"the maximum is over {len(axes)} axes, and softmax has one")
    return softmax_below(graph, node, x, axes[0])


def softmax_below(graph: Neighbourhood, exp: Node, x: Value, axis: int) -> Answer:
    """The softmax or log-softmax of `x`, in place of what the nodes below `exp` make of it."""
    total = next((reader.output for reader in read_by(graph, exp.output, "reduce_sum")), None)
    if total is None or graph.uses(exp.output) > 2:
        return Declined(f"{exp.output.name!r} does not go only into a sum and a division")
    if (axes := reduction_of(graph, total, "reduce_sum", exp.output)) != (axis,):
        return axes if isinstance(axes, Declined) else Declined(f"{total.name!r} is not over axis {axis}")
    for top, formula in formulas_below(graph, total):
        if formula == {term(exp.output) | {(total, -1)}: 1}:
            return {top: emit("softmax", x, axis=axis)}
    for log in read_by(graph, total, "log"):
        for top, formula in formulas_below(graph, log.output):
            if formula == {term(exp.inputs[0]): 1, term(log.output): -1}:
                return {top: emit("log_softmax", x, axis=axis)}
    return Declined(f"{total.name!r} does not only divide {exp.output.name!r}")


@rule(
    "softmax", "log_softmax",
    example="""(x: f32[n, 4]) { top = reduce_max(x, axes=(1,), keepdims=True); d = sub(x, top)
        y = softmax(d, axis=1) }""",
)  # fmt: skip
def remove_shift_before_softmax(graph: Neighbourhood, node: Node) -> Answer:
    """Softmax subtracts the maximum itself, so a subtraction before it goes."""
    if isinstance(shifted := _less_its(graph, node.inputs[0], "reduce_max"), Declined):
        return shifted
    x, axes = shifted
    return node.replace(x) if axes == (node.attrs["axis"],) else Declined(f"the maximum is over axes {axes}")


@rule(
    "stop_gradient",
    example="""(x: f32[n, 4]) { mean = reduce_mean(x, axes=(1,), keepdims=True); held = stop_gradient(mean)
        d = sub(x, held); squares = mul(d, d); y = reduce_mean(squares, axes=(1,), keepdims=True) }""",
)
def release_mean_in_variance(graph: Neighbourhood, node: Node) -> Answer:
    """A variance has no gradient through its mean, so the `stop_gradient` of `tf.nn.moments` goes."""
    chain = [node]
    for op in ("sub", "mul", "reduce_mean"):
        value = chain[-1].output
        reader = next(iter(read_by(graph, value, op)), None)
        if reader is None or graph.uses(value) > 1 or (op == "mul" and reader.inputs != (value, value)):
            return Declined(f"{node.output.name!r} does not serve only to centre a variance")
        chain.append(reader)
    axes = reduction_of(graph, node.inputs[0], "reduce_mean", chain[1].inputs[0])
    if axes != tuple(sorted(chain[-1].attrs["axes"])):
        return axes if isinstance(axes, Declined) else Declined(f"the mean is over the other axes {axes}")
    return node.inputs[0]


@dataclass(frozen=True)
class _Spread:
    """The variance of `x` if it is `centred`, and else its mean square, plus epsilon."""

    x: Value
    axes: tuple[int, ...]
    centred: bool
    epsilon: float


@rule(
    "sqrt", "rsqrt", "pow",
    example="""(x: f32[n, 4]) { epsilon: f32[] = const 1e-5
        mean = reduce_mean(x, axes=(1,), keepdims=True); d = sub(x, mean); squares = mul(d, d)
        variance = reduce_mean(squares, axes=(1,), keepdims=True); v = add(variance, epsilon)
        deviation = sqrt(v); y = div(d, deviation) }""",
)  # fmt: skip
def recognize_norm(graph: Neighbourhood, node: Node) -> Answer:
    """Division by a standard deviation becomes `layer_norm`, and by a root mean square `rms_norm`.

    Over other axes, `layer_norm` is InstanceNorm and GroupNorm too.
    """
    exponent = uniform(node.inputs[1]) if node.op == "pow" else 0.5 if node.op == "sqrt" else -0.5
    if exponent not in (0.5, -0.5) or not is_float(node.output.dtype):
        return Declined("it is not a square root")
    if isinstance(spread := _spread(graph, node.inputs[0]), Declined):
        return spread
    x, root = spread.x, node.output
    if graph.uses(root) == 1:
        root = next((reader.output for reader in read_by(graph, root, "reshape")), root)
    if not _lines_up(root, x, spread.axes):
        return _misaligned(root, x, spread.axes)

    def centres(other: Node) -> bool:
        return spread.centred and other.op == "sub" and other.inputs[0] == x

    def is_mean(value: Value) -> bool:
        return reduction_of(graph, value, "reduce_mean", x) == spread.axes

    for top, formula in formulas_below(graph, root, centres):
        affine = _affine_parts(
            formula, x, (root, -1 if exponent > 0 else 1), is_mean if spread.centred else None
        )
        if affine is not None and same_shape(top.shape, x.shape):
            op = "layer_norm" if spread.centred else "rms_norm"
            return {top: emit(op, x, *affine, axes=spread.axes, epsilon=spread.epsilon)}
    wanted = f"{x.name!r} less its mean" if spread.centred else repr(x.name)
    return Declined(f"{root.name!r} does not serve only to scale {wanted}")


@rule(
    "rsqrt",
    example="""(x: f32[n, 6]) { epsilon: f32[] = const 1e-5; groups = reshape(x, shape=(n, 2, 3))
        mean = reduce_mean(groups, axes=(2,), keepdims=True); d = sub(groups, mean); squares = mul(d, d)
        variance = reduce_mean(squares, axes=(2,), keepdims=True)
        a = broadcast(mean, shape=(n, 2, 3)); means = reshape(a, shape=(n, 6))
        b = broadcast(variance, shape=(n, 2, 3)); variances = reshape(b, shape=(n, 6))
        v = add(variances, epsilon); r = rsqrt(v); centred = sub(x, means); y = mul(centred, r) }""",
)
def recognize_group_norm(graph: Neighbourhood, node: Node) -> Answer:
    """Flax's GroupNorm, which repeats each group's statistics for its channels, becomes a `layer_norm`."""
    root, variances = node.output, expand(graph, node.inputs[0])
    epsilon, repeated = variances.pop(ONE, 0.0), values_in(variances)
    if len(repeated) != 1 or variances != {term(*repeated): 1} or not epsilon >= 0:
        return Declined(f"{node.inputs[0].name!r} is not a variance plus a small number")
    if isinstance(spread := _spread(graph, variance := _unrepeated(graph, repeated[0])), Declined):
        return spread
    groups, axes = spread.x, spread.axes
    if not spread.centred or groups.rank < 2 or axes[-1:] != (groups.rank - 1,) or groups.rank - 2 in axes:
        return Declined(f"the last two axes of {groups!r} are not groups and their channels")
    if not same(variance.size, product(n for axis, n in enumerate(groups.shape) if axis not in axes)):
        return _misaligned(variance, groups, axes)
    channels = groups.shape[-2] * groups.shape[-1]

    def is_ungrouped(value: Value) -> bool:
        same_cells = _unshaped(graph, groups) in (value, _unshaped(graph, value))
        return same_cells and same_shape(value.shape, (*groups.shape[:-2], channels))

    def lines_up(statistic: Value, x: Value) -> bool:
        """That of a single group needs no repeating."""
        return _lines_up(statistic, x, axes[:-1]) or _lines_up(statistic, x, (*axes[:-1], x.rank - 1))

    def is_mean(x: Value, value: Value) -> bool:
        mean = graph.producer(_unrepeated(graph, value))
        if mean is None or mean.op != "reduce_mean" or mean.inputs[0] != groups:
            return False
        return sorted(mean.attrs["axes"]) == list(axes) and lines_up(value, x)

    def grouped(parameter: Value) -> Value:
        return build.reshape(parameter, () if parameter.size == 1 else groups.shape[-2:])

    below = formulas_below(graph, root, lambda other: other.op == "sub" and is_ungrouped(other.inputs[0]))
    for top, formula in reversed(list(below)):  # the furthest has the bias too
        for x in filter(is_ungrouped, values_in(formula)):
            affine = _affine_parts(formula, x, (root, 1), functools.partial(is_mean, x))
            if affine is None or not all(is_per_channel(part, x, x.rank - 1) for part in affine):
                continue
            if same_shape(top.shape, x.shape) and lines_up(repeated[0], x):
                epsilon += spread.epsilon
                y = emit("layer_norm", groups, *map(grouped, affine), axes=axes, epsilon=epsilon)
                return {top: build.reshape(y, x.shape)}
    return Declined(f"{root.name!r} does not serve only to scale the channels of {groups.name!r}")


def _unrepeated(graph: Neighbourhood, value: Value) -> Value:
    """What `value` is made from by repeating each element in a row, as `np.repeat` does."""
    value = _unshaped(graph, value)
    node = graph.producer(value)
    if node is None or node.op != "broadcast":
        return value
    (x,) = node.inputs
    repeats = any(_lines_up(x, value, range(first, value.rank)) for first in range(value.rank))
    return _unshaped(graph, x) if repeats else value


def _spread(graph: Neighbourhood, value: Value) -> _Spread | Declined:
    def opens(node: Node) -> bool:
        return node.op == "reshape" or (node.op in ARITHMETIC and graph.uses(node.output) == 1)

    formula = expand(graph, value, opens)
    epsilon = formula.pop(ONE, 0.0)
    clamp = bounds(graph.producer(values_in(formula)[0])) if list(formula.values()) == [1] else None
    if clamp and clamp[1:] == (0, None) and formula == {term(values_in(formula)[0]): 1}:
        formula = expand(graph, clamp[0], opens)  # rounding can make E[x²] - E[x]² negative
    means = [(v, graph.producer(v)) for v in values_in(formula) if formula.get(term(v)) == 1]
    if len(means) != 1 or (mean := means[0][1]) is None or mean.op != "reduce_mean" or not epsilon >= 0:
        return Declined(f"{value.name!r} is not a mean of squares plus a small number")
    axes, x = tuple(sorted(mean.attrs["axes"])), _base_of_square(graph, mean.inputs[0])
    if x is None:
        return Declined(f"{mean.inputs[0].name!r} is not a square")
    if len(formula) == 1:
        centred = _less_its(graph, x, "reduce_mean")
        if isinstance(centred, Declined) or centred[1] != axes or not same_shape(centred[0].shape, x.shape):
            return _Spread(x, axes, False, epsilon)
        return _Spread(centred[0], axes, True, epsilon)
    for other in map(graph.producer, values_in(formula)):
        if other and other.op == "reduce_mean" and other.inputs[0] == x:
            variance = {term(mean.output): 1, term(other.output, other.output): -1}
            if formula == variance and sorted(other.attrs["axes"]) == list(axes):
                return _Spread(x, axes, True, epsilon)
    return Declined(f"{value.name!r} is not the variance of {x.name!r} plus a small number")


def _base_of_square(graph: Neighbourhood, value: Value) -> Value | None:
    node = graph.producer(value)
    if node is None or node.op not in ("mul", "pow") or node.inputs[0].shape != value.shape:
        return None
    base, other = node.inputs
    return base if (other == base if node.op == "mul" else uniform(other) == 2) else None


def _affine_parts(
    formula: Formula, x: Value, root: tuple[Value, int], is_mean: Callable[[Value], bool] | None
) -> list[Any] | None:
    """Scale and bias, if the formula is `(x - mean) * root * scale + bias`. Either may be missing.

    Without `is_mean`, no mean is subtracted.
    """
    scaled = {factors - {root}: c for factors, c in formula.items() if root in factors}
    bias = {factors: c for factors, c in formula.items() if root not in factors}
    own = next((factors for factors in scaled if (x, 1) in factors), None)
    if own is None or root[0] in values_in(bias):
        return None
    gain, coefficient = own - {(x, 1)}, scaled[own]
    wanted = {own: coefficient}
    if is_mean:
        means = list(filter(is_mean, values_in(scaled)))
        if len(means) != 1:
            return None
        wanted[gain | term(*means)] = -coefficient
    parts = [{gain: coefficient}, bias] if bias else [{gain: coefficient}]
    if scaled != wanted or not all(map(_is_single, parts)):
        return None
    return [] if parts == [{ONE: 1}] else [_single(part, x) for part in parts]


def _is_single(formula: Formula) -> bool:
    """Whether a formula is a number, or a number times one value."""
    return len(values_in(formula)) <= 1 and formula.keys() == {term(*values_in(formula))}


def _single(formula: Formula, like: Value) -> Value:
    (coefficient,) = formula.values()
    for value in values_in(formula):
        return value if coefficient == 1 else value * coefficient
    return build.constant(coefficient, like.dtype)


@rule(
    "mul", "add",
    example="(x: f32[n, 4]) { gain: f32[4] = const; a = layer_norm(x, axes=(1,)); y = mul(a, gain) }",
)  # fmt: skip
def fuse_norm_parameters(graph: Neighbourhood, node: Node) -> Answer:
    """The scale and then the bias that follow a normalisation become its inputs."""
    normed, parameter = next(
        ((a, b) for a, b in both_ways(node) if made_by(graph, a, "layer_norm", "rms_norm")), node.inputs
    )
    if isinstance(norm := made_only_for(graph, normed, "layer_norm", "rms_norm"), Declined):
        return norm
    x, *affine = norm.inputs
    fixed = parameter.has_fixed_shape and (parameter.is_constant or parameter.size != x.size or x.rank == 1)
    if parameter == normed or not fixed or not same_shape(node.output.shape, x.shape):
        return Declined(f"{parameter!r} is not a parameter that broadcasts to {x!r}")
    if len(affine) > (node.op == "add"):
        return Declined(f"{norm.name!r} already has a {'scale' if len(affine) == 1 else 'bias'}")
    if node.op == "add" and not affine:
        affine = [build.full(parameter.shape, 1, x.dtype)]
    return norm.replace(x, *affine, parameter)
