"""Moving reshapes through the ops that do not mind them, so that they meet and cancel."""

from __future__ import annotations

import numpy as np

from nnkit.ir import Node, Value
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.matching import is_pointwise, made_by, made_only_for, with_constant
from nnkit.shapes import Dim, Shape, at_least, known, product, same, same_shape

rule = family("layout")

_LONGEST_CHAIN = 16


@rule(
    "reshape",
    example="""(x: f32[n, m, 3]) { w: f32[3, 4] = const; rows = reshape(x, shape=(n * m, 3))
        a = linear(rows, w); r = exp(a); y = reshape(r, shape=(n, m, 4)) }""",
)
def cancel_reshapes(graph: Neighbourhood, node: Node) -> Answer:
    """Two reshapes with only unary ops and linears between them become one, or none."""
    value = node.inputs[0]
    between: list[tuple[Node, Value]] = []  # each step with its operand
    while len(between) < _LONGEST_CHAIN and (step := graph.producer(value)) and graph.uses(value) == 1:
        if not (operand := _row_by_row(step)):
            break
        between.append((step, value := operand))
    if not between:
        return Declined(f"{value.name!r} does not come from a unary op or linear that only this node reads")
    if isinstance(first := made_by(graph, value, "reshape"), Declined):
        return first
    (result,), shape = first.inputs, node.output.shape
    if not all(is_pointwise(step) for step, _ in between) and not same_shape(
        result.shape[-1:], value.shape[-1:]
    ):
        if not same_shape(shape[-1:], node.inputs[0].shape[-1:]):
            return Declined(f"both {first.name!r} and {node.name!r} change the last axis")
        result = build.reshape(result, (*shape[:-1], value.shape[-1]))
    for step, operand in reversed(between):
        result = step.replace(*(result if v == operand else v for v in step.inputs))
    return build.reshape(result, shape)


def _row_by_row(node: Node) -> Value | None:
    """The one input whose leading axes a node could as well see in any other shape."""
    if node.op in ("linear", "matmul"):
        x, weights = node.inputs[:2]
        is_matrix = weights.rank == 2 and all(known(at_least(size, 1)) for size in weights.shape)
        return x if is_matrix and x not in node.inputs[1:] else None
    computed = {value for value in node.inputs if not (value.is_constant and value.rank == 0)}
    return computed.pop() if is_pointwise(node) and len(computed) == 1 else None


@rule(
    "add", "sub", "mul", "div", "where", "equal", "less", "less_equal", "and", "or", "matmul",
    example="(x: f32[n, 4], b: f32[4]) { row = reshape(b, shape=(1, 4)); y = add(x, row) }",
)  # fmt: skip
def remove_leading_ones(graph: Neighbourhood, node: Node) -> Answer:
    """A reshape that only puts axes of size 1 in front goes, where broadcasting would add them anyway."""
    for value in node.inputs:
        x = _without_leading_ones(graph, value)
        if x is None or (node.op == "matmul" and x.rank < 2):
            continue
        if any(other.rank >= value.rank for other in node.inputs if other != value):
            return node.replace(*(x if other == value else other for other in node.inputs))
    return Declined("no input gains axes in front that another input has")


def _without_leading_ones(graph: Neighbourhood, value: Value) -> Value | None:
    source = made_by(graph, value, "reshape")
    if isinstance(source, Declined):
        return None
    (x,) = source.inputs
    return x if value.shape == (1,) * (value.rank - x.rank) + x.shape else None


@rule(
    "softmax",
    example="(x: f32[n, 4]) { a = reshape(x, shape=(1, n, 4)); y = softmax(a, axis=2) }",
)
def postpone_leading_ones(graph: Neighbourhood, node: Node) -> Answer:
    """Axes of size 1 are put in front after a softmax and its mask, so that attention shows."""
    (scores,) = node.inputs
    mask = graph.sole_producer(scores, "where", "add")
    for value in mask.inputs if mask else [scores]:
        x = _without_leading_ones(graph, value)
        if x is None or graph.uses(value) > 1 or node.attrs["axis"] < scores.rank - x.rank:
            continue
        if mask is None or all(other.rank <= x.rank for other in mask.inputs if other != value):
            x = mask.replace(*(x if other == value else other for other in mask.inputs)) if mask else x
            return build.reshape(node.replace(x, axis=node.attrs["axis"] - scores.rank), scores.shape)
    return Declined(f"{scores.name!r} does not owe its leading axes to a reshape")


@rule(
    "add", "sub", "mul", "div",
    example="""(x: f32[n, 3]) { w: f32[3, 4] = const; b: f32[2, 2] = const
        a = matmul(x, w); heads = reshape(a, shape=(n, 2, 2)); y = add(heads, b) }""",
)  # fmt: skip
def move_constant_before_reshape(graph: Neighbourhood, node: Node) -> Answer:
    """A bias or scale that is applied after a linear's columns were split into heads is applied before."""
    if not (operands := with_constant(node)) or operands[1].size == 1:
        return Declined("it does not apply a constant of several numbers to a computed value")
    heads, constant = operands
    if isinstance(split := made_only_for(graph, heads, "reshape"), Declined):
        return split
    if isinstance(layer := made_only_for(graph, split.inputs[0], "linear", "matmul"), Declined):
        return layer
    columns = constant.shape[next(axis for axis, size in enumerate(constant.shape) if size != 1) :]
    if heads.shape[-len(columns) :] != columns or layer.output.shape[-1:] != (constant.size,):
        return Declined(f"{constant!r} is not one number per column of {layer.output!r}")
    return build.reshape(node.replace(layer.output, constant.data.ravel()), node.output.shape)


@rule(
    "reshape",
    example="""(x: f32[n, 2, 3, 4]) { a = reshape(x, shape=(2 * n, 3, 4)); t = transpose(a, perm=(0, 2, 1))
        y = reshape(t, shape=(n, 2, 4, 3)) }""",
)
def merge_reshapes_around_transpose(graph: Neighbourhood, node: Node) -> Answer:
    """A reshape that only splits or only joins axes moves past a transpose, and meets the reshape there."""
    if isinstance(turn := made_only_for(graph, node.inputs[0], "transpose"), Declined):
        return turn
    if isinstance(first := made_by(graph, turn.inputs[0], "reshape"), Declined):
        return first
    (x,), perm, shape = first.inputs, turn.attrs["perm"], node.output.shape
    if groups := _groups(x.shape, first.output.shape):
        return build.reshape(build.transpose(x, [axis for old in perm for axis in groups[old]]), shape)
    if groups := _groups(shape, turn.output.shape):
        order = [axis for old in range(len(perm)) for axis in groups[perm.index(old)]]
        return build.transpose(build.reshape(x, [shape[axis] for axis in order]), np.argsort(order).tolist())
    return Declined(f"{first.name!r} does not only join axes, and {node.name!r} does not only split them")


def _groups(fine: Shape, coarse: Shape) -> list[list[int]] | None:
    """For each axis of `coarse`, the run of axes of `fine` that it joins."""
    groups: list[list[int]] = []
    axis = 0
    for size in coarse:
        groups.append([])
        while not same(product(fine[a] for a in groups[-1]), size):
            if axis == len(fine):
                return None
            groups[-1].append(axis)
            axis += 1
    if not groups or any(size != 1 for size in fine[axis:]):
        return None
    groups[-1] += range(axis, len(fine))
    return groups


@rule("transpose", example="(x: f32[n, 1, 4]) { y = transpose(x, perm=(1, 0, 2)) }")
def transpose_as_reshape(graph: Neighbourhood, node: Node) -> Answer:
    """A transpose that moves only axes of size 1 becomes a reshape, which copies nothing."""
    (x,) = node.inputs
    moved = [axis for axis in node.attrs["perm"] if x.shape[axis] != 1]
    if moved != sorted(moved):
        return Declined(f"it reorders the elements of {x!r}")
    beside = [graph.producer(x), *graph.consumers(node.output)]
    if sum(isinstance(size, Dim) for size in x.shape) > 1 and not any(
        n and n.op == "reshape" for n in beside
    ):
        return Declined(f"a reshape would have to spell out the sizes of {x!r}")
    return build.reshape(x, node.output.shape)
