"""Putting quantize and dequantize around nodes, in the pattern that runtimes fuse into integer kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from nnkit.ir import Array, Builder, Graph, Node, Trait, Value, emit, has_trait, is_late
from nnkit.ir.ambient import contained
from nnkit.ops.windows import FIRST
from nnkit.precision.quantize.calibration import Grid, Observer

LAYER_OPS = ("conv", "linear", "matmul", "gather")
_SMALLEST_TABLE = 4096  # in weights; a smaller one saves nothing, and may be no embedding
# Between two layers, these run on integers too. The first kind only picks or moves codes.
_KEEP_THE_GRID = ("max_pool", "reshape", "transpose")
_NEED_A_GRID = ("add", "concat", "avg_pool", "reduce_mean")
_CLAMPS = ("relu", "clip")  # a runtime drops these when the grid that follows saturates alike
_BETWEEN_LAYERS = (*_KEEP_THE_GRID, *_NEED_A_GRID, *_CLAMPS)


def is_layer(graph: Graph, node: Node) -> bool:
    """Whether a node multiplies float32 data by constant weights, or looks rows up in an embedding table."""
    if node.op not in LAYER_OPS or is_late(node) or node.output.dtype != np.float32:
        return False
    x, weights, *bias = node.inputs[::-1] if node.op == "gather" else node.inputs
    if x.is_constant or not all(
        v.is_constant and v.size != 0 and np.isfinite(v.data).all() for v in (weights, *bias)
    ):
        return False
    if node.op == "gather":  # a table that other ops read would have to be stored twice
        unshared = all(reader.op == "gather" for reader in graph.consumers(weights))
        return (
            unshared
            and weights.rank == 2
            and node.attrs["axis"] == 0
            and weights.data.size >= _SMALLEST_TABLE
        )
    return node.op == "conv" or weights.rank == 2


def channel_axis(layer: Node) -> int:
    """Of the layer's input and result."""
    return 1 if layer.attrs.get("layout") == FIRST else layer.output.rank - 1


def stored_result(graph: Graph, node: Node) -> Value:
    """Where a node's result is rounded: behind its clamp, if it has one."""
    readers = graph.consumers(node.output)
    clamped = len(readers) == 1 and readers[0].op in _CLAMPS and node.output not in graph.outputs
    return readers[0].output if clamped else node.output


class Plan:
    """Which nodes run on integers, and which values get a grid."""

    def __init__(self, graph: Graph, layers: Collection[Node], kept: Collection[Node] = ()) -> None:
        self.graph, self.layers = graph, layers
        self.nodes: set[Node] = set()
        self.stored: set[str] = set()  # written as integers, so that all their readers see the rounding
        self.grid_of: dict[str, str] = {}  # for each value with a grid, the value whose range decides it
        feeding = self._feeding(layers)
        for node in graph.nodes:
            if node in layers and node.op != "gather":
                self.grid_of.setdefault(node.inputs[0].name, node.inputs[0].name)
                self._add(node, node.op == "conv" or node.output.name in feeding)
            elif node not in kept and node.output.name in feeding and self._follows_integers(node):
                self._add(node, True)

    def _follows_integers(self, node: Node) -> bool:
        fits = node.op in _BETWEEN_LAYERS or has_trait(node, Trait.ACTIVATION)
        return fits and self.stored.issuperset(map(str, node.inputs))

    def _feeding(self, layers: Collection[Node]) -> set[str]:
        """The values that reach a layer through ops that can run on integers."""
        feeding: set[str] = set()
        for node in reversed(self.graph.nodes):
            passes = node.op in _BETWEEN_LAYERS and node.output.name in feeding
            if node in layers or passes:
                feeding.update(map(str, node.inputs))
        return feeding

    def _add(self, node: Node, stores: bool) -> None:
        self.nodes.add(node)
        result = stored_result(self.graph, node)
        if stores and result not in self.graph.outputs:
            shares = node.op in _KEEP_THE_GRID and result == node.output
            self.stored.add(result.name)
            self.grid_of[result.name] = self.grid_of[node.inputs[0].name] if shares else result.name


class Rewriter:
    """Carries out plans on one graph."""

    def __init__(self, observers: Mapping[str, Observer], per_channel: bool) -> None:
        self._observers, self._per_channel = observers, per_channel
        self._grids = {name: observer.grid() for name, observer in observers.items()}

    @contained
    def apply(self, plan: Plan) -> Graph:
        graph, rounded = plan.graph, {}
        with Builder(graph.name) as builder:
            builder.reserve_names(graph)
            for node in graph.nodes:
                builder.stem, builder.scope, builder.origins = node.name, node.scope, node.origins
                if node in plan.layers and node.op == "gather":
                    self._look_up(builder, node)
                    continue
                inputs = list(node.inputs)
                for index, value in enumerate(inputs):
                    if value.name in plan.stored or (node in plan.nodes and value.name in plan.grid_of):
                        if value not in rounded:
                            rounded[value] = _rounded(builder, value, self._grids[plan.grid_of[value.name]])
                        inputs[index] = rounded[value]
                if node in plan.layers:
                    inputs[1:] = self._parameters(
                        builder, node, self._grids[plan.grid_of[node.inputs[0].name]]
                    )
                builder.add(node.rewired(tuple(inputs), node.outputs))
        return dataclasses.replace(graph, nodes=tuple(builder.nodes), spare_constants=())

    def _parameters(self, builder: Builder, layer: Node, grid: Grid) -> list[Value]:
        """Weights as int8, and a bias that makes up for the mean of their rounding."""
        x, weights, *rest = layer.inputs
        axis = 0 if layer.attrs.get("layout") == FIRST else weights.rank - 1
        rows = np.moveaxis(weights.data, axis, 0)
        bias = rest[0].data.astype(np.float64) if rest else np.zeros(len(rows))
        # A channel of tiny weights still needs a step large enough for its bias to fit 32 bits.
        codes, scale = self._encoded(rows, np.abs(bias) / grid.scale / 2**30)
        parameters = [self._decoded(builder, weights.name, np.moveaxis(codes, 0, axis), scale, axis)]
        if not rest and layer.op != "conv":
            return parameters
        bias = bias + _mean_result(
            layer, rows - (codes.T * scale).T, self._observers[x.name].means(channel_axis(layer))
        )
        name = rest[0].name if rest else f"{layer.name}/bias"
        if layer.op != "conv" and x.rank != 2:  # there, runtimes add the bias in float
            return [*parameters, builder.constant(bias.astype(np.float32), name)]
        bias_codes = np.round(bias / (scale * grid.scale)).astype(np.int32)
        return [*parameters, self._decoded(builder, name, bias_codes, scale * grid.scale, 0)]

    def _look_up(self, builder: Builder, lookup: Node) -> None:
        """Rows are fetched as codes, so that only those are dequantised."""
        table, indices = lookup.inputs
        codes, scale = self._encoded(table.data.T)
        rows = emit("gather", builder.constant(codes.T, f"{table}/codes"), indices, axis=0)
        floats = self._decoded(builder, table.name, rows, scale, -1)
        builder.rename(len(builder.nodes) - 1, {floats.name: lookup.output}, lookup.name, floats.name)

    def _encoded(self, rows: Array, least_scale: Array = 0) -> tuple[Array, Array]:
        """Symmetric int8 codes, and the scale of each row or of all."""
        reach = np.abs(rows).reshape(len(rows), -1).max(1)
        scale = np.maximum(np.where(reach > 0, reach, 1e-6) / 127, least_scale)
        scale = np.maximum(scale if self._per_channel else scale.max(), 1e-15).astype(np.float32)
        return np.round(rows.T / scale).astype(np.int8).T, scale

    def _decoded(self, builder: Builder, name: str, codes: Any, scale: Array, axis: int) -> Any:
        operands = {"codes": codes, "scale": scale, "zero_point": np.zeros(scale.shape, codes.dtype)}
        values = [
            x if isinstance(x, Value) else builder.constant(x, f"{name}/{role}")
            for role, x in operands.items()
        ]
        return emit("dequantize", *values, axis=axis if self._per_channel else None)


def _rounded(builder: Builder, value: Value, grid: Grid) -> Any:
    parameters = [
        builder.constant(getattr(grid, role), f"{value}/{role}") for role in ("scale", "zero_point")
    ]
    return emit("dequantize", emit("quantize", value, *parameters), *parameters)


def _mean_result(layer: Node, rows: Array, means: Array) -> Array:
    """What weights, with output channels first, make of an input that is at its mean everywhere."""
    groups, inner = layer.attrs.get("groups", 1), 1 if layer.attrs.get("layout") == FIRST else -1
    sums = np.moveaxis(rows, inner, 1).reshape(groups, len(rows) // groups, rows.shape[inner], -1).sum(-1)
    return (sums @ np.broadcast_to(means, groups * sums.shape[-1]).reshape(groups, -1, 1)).ravel()
