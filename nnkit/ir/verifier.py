"""Checks what every graph must keep to. It runs when a `.nnk` file opens, and in tests."""

from __future__ import annotations

import re
from collections.abc import Iterable

from nnkit.errors import GraphError, NNKitError
from nnkit.ir.ambient import contained
from nnkit.ir.builder import Builder
from nnkit.ir.graph import Graph
from nnkit.ir.node import Node, leaves
from nnkit.ir.op import find_op, is_late
from nnkit.ir.value import Value
from nnkit.shapes import Facts, Shape, Size, equal, known, symbols_of


@contained
def verify(graph: Graph) -> None:
    """Raise a GraphError unless names are unique, all is defined before use, and types follow the rules."""
    _verify(graph, graph.facts(), set())


def _verify(graph: Graph, facts: Facts, outer_symbols: set[str]) -> None:
    def fail(message: str) -> None:
        raise GraphError(f"The graph {graph.name!r} is malformed: {message}.")

    values: dict[str, Value] = {}
    names: set[str] = set()
    symbols = outer_symbols | set(graph.symbols)
    broken = {problem.node for problem in graph.problems}
    facts.learning = False

    def define(new: Iterable[Value]) -> None:
        for value in new:
            if value.name in values:
                fail(f"the name {value.name!r} is given to two values")
            values[value.name] = value

    def read(value: Value, reader: str) -> None:
        if value.is_constant and value.name not in values:
            define([value])
        if value.name not in values:
            fail(f"{reader} reads {value.name!r} before anything writes it")
        written = values[value.name]
        if written != value or written.is_constant != value.is_constant or not _same_type(written, value):
            fail(f"{reader} reads {value!r}, which was written as {written!r}")

    with facts:
        define(graph.inputs)
        for node in graph.nodes:
            if node.name in names:
                fail(f"two nodes are called {node.name!r}")
            names.add(node.name)
            for value in node.inputs:
                read(value, f"node {node.name!r}")
            for subgraph in () if is_late(node) else node.subgraphs:
                inner = facts.nested()
                for constraint in subgraph.raw_constraints:
                    inner.assume(constraint)
                _verify(subgraph, inner, symbols)
            symbols.update(node.defines)
            used = symbols_of([*leaves(node.attrs.values()), *leaves(v.shape for v in node.outputs)])
            if not used <= symbols:
                fail(f"node {node.name!r} uses the size {min(used - symbols)!r}, which nothing provides")
            if node.name not in broken and not is_late(node) and (misfit := _misfit(node, facts)):
                fail(f"in node {node.name!r}, {misfit}")
            define(node.outputs)
        for value in graph.outputs:
            read(value, "the graph's result")


def shapes_agree(said: Shape | None, found: Shape | None) -> bool:
    """A `min` or `max` has many spellings, so it passes unless it is known to differ."""

    def agree(a: Size, b: Size) -> bool:
        answer = known(equal(a, b))
        return bool(re.search(r"\b(min|max)\(", str(a - b))) if answer is None else answer

    if said is None or found is None:
        return said is found
    return len(said) == len(found) and all(map(agree, said, found))


def _same_type(a: Value, b: Value) -> bool:
    return a.dtype == b.dtype and (a.shape == b.shape or shapes_agree(a.shape, b.shape))


def _misfit(node: Node, facts: Facts) -> str | None:
    """How a node's outputs differ from what its shape rule gives."""
    op = find_op(node.op)
    if op is None or not op.core:  # a user's op may have been defined anew since
        return None
    builder = Builder()
    builder.facts, builder.reusable_symbols = facts, list(node.defines)
    try:
        with builder:
            results = builder.emit(node.op, *node.inputs, **node.attrs)
    except (NNKitError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        return str(error)
    results = results if isinstance(results, tuple) else (results,)
    if len(results) < len(node.outputs):
        return f"there are {len(node.outputs)} outputs, but the op gives {len(results)}"
    pairs = zip(node.outputs, results, strict=False)
    return next((f"{old!r} should be {new.type}" for old, new in pairs if not _same_type(old, new)), None)
