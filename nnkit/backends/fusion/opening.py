"""An op without an element of its own is opened into ops that have one."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from nnkit.backends.pieces import alone
from nnkit.errors import NNKitError, ShapeError
from nnkit.ir import (
    DTYPES,
    Builder,
    Graph,
    Node,
    Op,
    Trait,
    Type,
    Value,
    emit,
    find_op,
    map_leaves,
)
from nnkit.ir.ambient import contained
from nnkit.ops import needs_host
from nnkit.ops.elements import ELEMENTS
from nnkit.shapes import Dim, Facts, Size, same_shape, substitute, symbol

_DTYPES = {dtype for dtype in DTYPES.values() if dtype.kind != "c"}


def why_no_formula(node: Node, ops: Mapping[str, Op], facts: Facts) -> str | None:
    for value in (*node.inputs, *node.outputs):
        if value.dtype not in _DTYPES:
            return f"it has no loops for {value.dtype.name}"
    if node.op in ELEMENTS:
        objection = ELEMENTS[node.op].objection
        return objection(node) if objection else None
    try:
        parts = opened(alone(node), ops, facts)
    except NNKitError as error:
        return f"{node.op} cannot be spelled in core ops: {str(error).splitlines()[0]}"
    for part in parts:
        if part.op not in ELEMENTS or needs_host(part):
            return f"{part.op} has no formula for its elements"
        if reason := why_no_formula(part, ops, facts):
            return reason
    return None


@contained
def opened(piece: Graph, ops: Mapping[str, Op], facts: Facts) -> dict[Node, Node]:
    """The nodes to make kernels of, each with the node of the piece that it is, or is a part of."""
    if all(node.op in ELEMENTS for node in piece.nodes):
        return {node: node for node in piece.nodes}
    wholes: dict[Node, Node] = {}
    builder = Builder()
    builder.facts = facts.nested()
    builder.reserve_names(piece)

    def add(node: Node, whole: Node) -> None:
        op = ops.get(node.op) or find_op(node.op)
        if node.op in ELEMENTS or op is None or not (op.decompose or Trait.USERS in op.traits):
            wholes[node] = whole
            return
        start = len(builder.nodes)
        results = (op.decompose or partial(_traced, op, builder))(*node.inputs, **node.attrs)
        for part in builder.nodes[start:]:
            add(part, whole)
        for result, output in zip(
            [results] if isinstance(results, Value) else results, node.outputs, strict=True
        ):
            if result.dtype != output.dtype or not same_shape(result.shape, output.shape):
                raise ShapeError(f"its parts give {result.type}, and not {output.type}")
            wholes[Node(builder.node_names.fresh(node.name), "identity", (result,), (output,))] = whole

    with builder:
        for node in piece.nodes:
            add(node, node)
    for demand in builder.facts.constraints:  # no call would check it, and the code would count on it
        raise ShapeError(f"its parts would need {demand}")
    return wholes


def _traced(op: Op, builder: Builder, /, *inputs: Value, **attrs: Any) -> list[Value]:
    """A user's op, as the core ops that its function traces to."""
    from nnkit.formats.jax import trace
    from nnkit.formats.jax.guards import OTHER_BRANCH

    dims = dict.fromkeys(size for value in inputs for size in value.shape if isinstance(size, Dim))
    names: dict[Size, Size] = {size: symbol(f"size_{number}") for number, size in enumerate(dims)}
    specs = [Type(value.dtype, tuple(names.get(size, size) for size in value.shape)) for value in inputs]
    function = op.kernel.__self__  # type: ignore[union-attr]
    graph = contained(trace)(lambda *arrays: function.function(*arrays, **attrs), *specs)
    if any(OTHER_BRANCH in demand.reason for demand in graph.raw_constraints):
        raise ShapeError("it branches on a size that varies")
    values = {value.name: given for value, given in zip(graph.inputs, inputs, strict=True)}
    for value in graph.values.values():
        if value.is_constant:
            values[value.name] = builder.constant(value.data)
    sizes = {str(name): size for size, name in names.items()}
    for node in graph.nodes:
        operands = [values[value.name] for value in node.inputs]
        attributes = {
            key: map_leaves(leaf, lambda x: substitute(x, sizes) if isinstance(x, Dim) else x)
            for key, leaf in node.attrs.items()
        }
        made = emit(node.op, *operands, **attributes)
        values.update(zip(map(str, node.outputs), [made] if isinstance(made, Value) else made, strict=True))
    return [values[value.name] for value in graph.outputs]
