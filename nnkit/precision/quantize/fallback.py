"""Noticing that a quantised graph is far off, and finding the layers that must stay in float."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.diagnose.probing import SEED
from nnkit.errors import InputError
from nnkit.ir import Array, Graph, Node, is_float
from nnkit.ir.cost import flops
from nnkit.ops import Arrays, run_graph
from nnkit.runtime.feeds import accept, input_sizes
from nnkit.shapes import evaluate
from nnkit.shapes.legal import GUESSED_SIZE

FAR_OFF = 0.1
_FLOPS_PER_STEP, _FLOPS_PER_NODE = 6e10, 5e6  # what judging or ranking may cost, and the price of a call
_FEWEST_SAMPLES = 8
_MOST_SPREADS = 3
_ORDINARY = 0.75  # the share of an output's rows that are judged again without the larger ones
_LENIENCE = 4  # for those rows, since small results have larger relative errors

Feeds = Mapping[str, Any]


def guilty_layers(
    graph: Graph,
    samples: Sequence[Feeds],
    layers: Sequence[Node],
    quantized: Callable[[Collection[Node]], Graph],
    max_error: float,
) -> list[Node]:
    """The most harmful layers, as many as must stay in float for an error of at most `max_error`."""
    affordable = int(_FLOPS_PER_STEP / _cost(graph, samples[0]))
    count = min(len(samples), max(affordable, _FEWEST_SAMPLES))
    samples = [samples[index * len(samples) // count] for index in range(count)]
    names = _judged(graph)
    exact = [_run(graph, names, feeds) for feeds in samples]

    def results(chosen: Collection[Node], indices: Sequence[int] = range(count)) -> list[list[Array]]:
        small = quantized(chosen)
        return [_run(small, names, samples[index]) for index in indices]

    rounded = results(layers)
    if output_error(rounded, exact) <= max_error:
        return []
    hardest = sorted(range(count), key=lambda i: -output_error([rounded[i]], [exact[i]]))
    hardest = hardest[: max(affordable // len(layers), 1)]
    harm = {layer: output_error(results([layer], hardest), [exact[i] for i in hardest]) for layer in layers}
    ranked = sorted(layers, key=lambda layer: -harm[layer])

    def is_close(kept: int) -> bool:
        return output_error(results(ranked[kept:]), exact) <= max_error

    return ranked[: bisect.bisect_left(range(len(ranked)), True, lo=1, key=is_close)]


def output_error(found: Sequence[Sequence[Array]], exact: Sequence[Sequence[Array]]) -> float:
    """The error of the worst output, over all samples."""
    if any(list(map(np.shape, a)) != list(map(np.shape, b)) for a, b in zip(found, exact, strict=True)):
        return math.inf  # a size that depends on data has changed, or an index has left its range
    outputs = zip(zip(*found, strict=True), zip(*exact, strict=True), strict=True)
    return max((_error(ours, theirs) for ours, theirs in outputs), default=0.0)


def _error(found: Sequence[Array], exact: Sequence[Array]) -> float:
    """Rows of huge numbers, from a stray sample, must not hide that the ordinary ones are lost."""
    x, y = (np.concatenate([np.ravel(a) for a in arrays]).astype(np.float64) for arrays in (exact, found))
    heights = np.concatenate([_row_heights(array) for array in exact])
    moved = (x != y) & ((x == x) | (y == y))
    if not moved.any():
        return 0.0
    if not np.isfinite(x[moved] - y[moved]).all():
        return math.inf
    usable = np.isfinite(x) & (moved | (np.abs(x) <= np.abs(x[moved]).max()))  # leaves a mask's fill out
    ordinary = usable & (heights <= np.quantile(heights[usable], _ORDINARY))
    return max(_share(y[usable], x[usable]), _share(y[ordinary], x[ordinary]) / _LENIENCE)


def _row_heights(array: Array) -> Array:
    """For each element, the largest finite magnitude along the last axis."""
    rows = array.reshape(-1, 1) if array.ndim < 2 else array
    magnitudes = np.abs(np.nan_to_num(rows, posinf=0, neginf=0))
    return np.broadcast_to(magnitudes.max(-1, keepdims=True, initial=0), magnitudes.shape).ravel()


def _share(found: Array, exact: Array) -> float:
    """As a share of the norm. A large common offset must not hide that the differences are lost."""
    size = min(np.sqrt(np.mean(exact**2)), _MOST_SPREADS * exact.std() or math.inf)
    return float(np.sqrt(np.mean((found - exact) ** 2)) / (size or 1))


def _judged(graph: Graph) -> list[str]:
    """The outputs. For labels and other integers, the floats that decide them: a near tie may always tip."""
    wanted = set(graph.outputs)
    for node in reversed(graph.nodes):
        if any(value in wanted and (value.sequence or not is_float(value.dtype)) for value in node.outputs):
            wanted.update(node.inputs)
    written = (value for node in graph.nodes for value in node.outputs)
    return [
        value.name for value in written if value in wanted and is_float(value.dtype) and not value.sequence
    ]


def _run(graph: Graph, names: Sequence[str], feeds: Feeds) -> list[Array]:
    watched = Graph(graph.name, graph.inputs, graph.nodes, tuple(graph[name] for name in names))
    try:
        return run_graph(Arrays(SEED), watched, accept(graph, feeds))
    except InputError:
        return []


def _cost(graph: Graph, feeds: Feeds) -> float:
    sizes = dict.fromkeys(graph.data_symbols, GUESSED_SIZE) | input_sizes(graph, accept(graph, feeds))
    return sum(evaluate(flops(node), sizes) + _FLOPS_PER_NODE for node in graph.nodes)
