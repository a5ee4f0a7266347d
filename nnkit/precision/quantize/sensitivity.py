"""How much each layer's rounding alone changes the model's results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnkit.drawable import Drawable
from nnkit.ir import Array, Graph, Node, is_float
from nnkit.runtime import Options, compile_graph

_MOST_SAMPLES, _ENOUGH_ELEMENTS = 16, 100_000  # each layer costs one run per sample


@dataclass(frozen=True)
class LayerSensitivity:
    """Errors are ‖quantised − float‖ / ‖float‖, with only this layer quantised."""

    name: str
    op: str
    output_error: float  # at the model's outputs
    layer_error: float  # at the layer's own result
    weights: int
    quantized: bool


class Sensitivity(Drawable):
    """One row per layer, the most sensitive first. They are measured when first asked for."""

    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Mapping[str, Any]],
        layers: Mapping[Node, bool],
        quantize_alone: Callable[[Node], Graph],
    ) -> None:
        self._graph, self._layers, self._quantize_alone = graph, layers, quantize_alone
        totals = np.cumsum([sum(map(np.size, feeds.values())) for feeds in samples[:_MOST_SAMPLES]])
        self._samples = samples[: min(int(np.searchsorted(totals, _ENOUGH_ELEMENTS)) + 1, _MOST_SAMPLES)]

    @cached_property
    def rows(self) -> tuple[LayerSensitivity, ...]:
        outputs = [v.name for v in self._graph.outputs if is_float(v.dtype) and not v.sequence]
        outputs = outputs or [value.name for value in self._graph.outputs]
        exact = self._run(self._graph, [*outputs, *(layer.output.name for layer in self._layers)])
        rows = []
        for layer, quantized in self._layers.items():
            weights = next(value.data.size for value in layer.inputs if value.is_constant)
            own = [layer.output.name]
            rounded = self._run(self._quantize_alone(layer), outputs + own)
            overall, local = (_relative_error(rounded, exact, names) for names in (outputs, own))
            rows.append(LayerSensitivity(layer.name, layer.op, overall, local, weights, quantized))
        return tuple(sorted(rows, key=lambda row: -row.output_error))

    def _run(self, graph: Graph, names: list[str]) -> list[Mapping[str, Array]]:
        program = compile_graph(graph, Options(backend="numpy", optimize=False))
        return [program.run(feeds, outputs=list(dict.fromkeys(names))) for feeds in self._samples]

    def __repr__(self) -> str:
        lines = [f"{'output error':>12}  {'layer error':>11}  {'weights':>11}  {'runs in':7}  layer"]
        lines += [
            f"{row.output_error:12.2e}  {row.layer_error:11.2e}  {row.weights:11,}  "
            f"{'int8' if row.quantized else 'float':7}  {row.name} ({row.op})"
            for row in self.rows
        ]
        return "\n".join(lines)


def _relative_error(
    ours: Sequence[Mapping[str, Array]], exact: Sequence[Mapping[str, Array]], names: list[str]
) -> float:
    pairs = [
        (a[name], np.asarray(b[name], np.float64)) for a, b in zip(ours, exact, strict=True) for name in names
    ]
    if any(np.shape(a) != b.shape for a, b in pairs):  # a size that depends on data has changed
        return float("inf")
    error, norm = np.sum([(np.sum((a - b) ** 2), np.sum(b**2)) for a, b in pairs], 0)
    return float(np.sqrt(error / max(norm, 1e-60)))
