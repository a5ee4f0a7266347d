"""Loops and branches: the op's own kernel steers, and each body runs as native stages."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.backends.context import Call, Context, Runner
from nnkit.backends.native.scan import whole_scan
from nnkit.backends.numpy import HostRunner
from nnkit.backends.pieces import piece_of
from nnkit.ir import OPS, Array, Graph, map_leaves
from nnkit.ops import Arrays, run_node
from nnkit.ops.evaluate import Body
from nnkit.shapes.legal import check_sizes, read_sizes


class ControlRunner(HostRunner):
    def __init__(self, piece: Graph, context: Context) -> None:
        super().__init__(piece, context)
        self.bodies = {graph: _pieces(graph, context) for graph in self.node.subgraphs}
        self.scan = whole_scan(self.node, context)
        self.op = dataclasses.replace(
            OPS[self.node.op], kernel=_Steering(OPS[self.node.op].kernel, self.bodies)
        )

    def run(self, arrays: Sequence[Any], sizes: dict[str, int], xp: Arrays) -> list[Any]:
        results = self.scan and self.scan(arrays, sizes)
        return results or run_node(xp, self.node, arrays, sizes, self.op)

    @property
    def runners(self) -> list[Runner]:
        steered = [runner for pieces in self.bodies.values() for _, runner in pieces]
        return [self.scan.stage] if self.scan else steered


def _pieces(body: Graph, context: Context) -> list[tuple[Graph, Runner]]:
    inner, backend = context.for_body(body), context.backend
    runs = [(fuses, list(nodes)) for fuses, nodes in itertools.groupby(body.nodes, backend.fuses)]
    groups = [group for fuses, nodes in runs for group in ([nodes] if fuses else [[node] for node in nodes])]
    pieces = [
        piece_of(body, group, f"the body {body.name!r}", not backend.fuses(group[0])) for group in groups
    ]
    return [(piece, backend.runner(piece, inner)) for piece in pieces]


@dataclasses.dataclass
class _Steering:
    kernel: Any
    bodies: dict[Graph, list[tuple[Graph, Runner]]]

    def __call__(self, xp: Arrays, *arrays: Array, **attrs: Any) -> Any:
        def compiled(leaf: Any) -> Any:
            return _CompiledBody(leaf, self.bodies[leaf.graph]) if isinstance(leaf, Body) else leaf

        return self.kernel(xp, *arrays, **{key: map_leaves(value, compiled) for key, value in attrs.items()})


class _CompiledBody(Body):
    def __init__(self, body: Body, pieces: list[tuple[Graph, Runner]]) -> None:
        self.graph, self.sizes, self.pieces = body.graph, body.sizes, pieces
        self._last: tuple[Any, dict[str, int]] = None, {}

    def __call__(self, xp: Arrays, *arrays: Array) -> list[Array]:
        graph = self.graph
        live = dict(zip(graph.inputs, arrays, strict=True))
        shapes = [
            (value.name, value.shape, np.shape(array)) for value, array in live.items() if not value.sequence
        ]
        if shapes != self._last[0]:  # most trips have the sizes of the one before
            sizes = dict(self.sizes)
            read_sizes(shapes, sizes)
            check_sizes(graph.raw_constraints, sizes)
            self._last = shapes, sizes
        call = Call(dict(self._last[1]), (), xp, {})
        for piece, runner in self.pieces:
            live.update(
                zip(piece.outputs, runner([live[value] for value in piece.inputs], call), strict=True)
            )
            if piece.nodes[0].defines:
                check_sizes(graph.raw_constraints, call.sizes)
        return [value.data if value.is_constant else live[value] for value in graph.outputs]
