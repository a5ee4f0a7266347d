"""Reducing a wrong rewrite to the few nodes on which its rule goes wrong."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from nnkit.diagnose.probing import CANNOT_RUN, start
from nnkit.diagnose.trial import Trial
from nnkit.ir import Graph, Node, Rewrite, Value, rebuild
from nnkit.ops.evaluate import Values
from nnkit.passes.engine import run_rules
from nnkit.passes.rule import RULES

_MOST_NODES = 5


def reproduce(
    rewrite: Rewrite, changed: Sequence[Value], values: Values, sizes: dict[str, int]
) -> tuple[str, Graph, Values]:
    """The guilty rule, the smallest piece above the changed values that it gets wrong, and feeds for it.

    A piece is larger than five nodes only if the rule's pattern is. If the rule acts on no piece, as one that
    looks for a certain place may not, the piece holds the nodes that it replaced.
    """
    graph = rewrite.graph_before
    readers = [node for value in changed if not graph.producer(value) for node in graph.consumers(value)[:1]]
    changed = [*filter(graph.producer, changed), *(node.output for node in readers)]  # a constant is no end
    replaced = {node.name for node in rewrite.before}
    nearest = _nearest(graph, changed, replaced, max(_MOST_NODES, len(replaced)))
    inside = [r.rule for node in rewrite.after for body in node.subgraphs for r in _rewrites_within(body)]
    suspects = [RULES[name] for name in dict.fromkeys([rewrite.rule, *inside]) if name in RULES]
    for count in range(1, len(nearest) + 1):
        for piece in _pieces(graph, nearest[:count], changed, sizes):
            feeds = {value.name: values[value.name] for value in piece.inputs}
            for rule in suspects:
                with contextlib.suppress(*CANNOT_RUN):  # a rule may count on nodes that the piece lacks
                    after = run_rules(piece, [rule])
                    if Trial(piece.nodes, piece.outputs, *start(piece, feeds)).changes(
                        after.nodes, after.outputs
                    ):
                        return rule.name, piece, feeds
    own = [node for node in nearest if node.name in replaced][:_MOST_NODES]
    piece = next(_pieces(graph, own or nearest[:1], changed, sizes))
    return rewrite.rule, piece, {value.name: values[value.name] for value in piece.inputs}


def _rewrites_within(body: Graph) -> Iterator[Rewrite]:
    yield from body.history.rewrites
    for node in body.nodes:
        for inner in node.subgraphs:
            yield from _rewrites_within(inner)


def _nearest(graph: Graph, ends: Sequence[Value], preferred: set[str], count: int) -> list[Node]:
    """The writers of the ends and the nodes above them: the preferred first, and then the nearest."""
    found: list[Node] = []
    waiting = list(ends)
    while len(found) < count:
        writers = [node for node in map(graph.producer, waiting) if node and node not in found]
        if not writers:
            break
        found.append(min(writers, key=lambda node: node.name not in preferred))
        waiting += found[-1].inputs
    return found


def _pieces(
    graph: Graph, chosen: Sequence[Node], ends: Sequence[Value], sizes: dict[str, int]
) -> Iterator[Graph]:
    """The nodes as a graph: at the sizes of the run, then with their symbols, which a fault may need."""
    nodes = tuple(node for node in graph.nodes if node in chosen)
    written = dict.fromkeys(value for node in nodes for value in node.outputs)
    read = dict.fromkeys(v for node in nodes for v in node.inputs if not v.is_constant and v not in written)
    inputs = tuple(dataclasses.replace(value, contents=None) for value in read)
    piece = Graph("reproducer", inputs, nodes, tuple(v for v in written if v.name in map(str, ends)))
    yield rebuild(piece, {name: size for name, size in sizes.items() if name not in piece.data_symbols})
    if piece.symbols:
        yield rebuild(piece)
