"""Filling a cost table by running things on this machine."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.backends import Backend
from nnkit.backends.function import at_sizes, detached
from nnkit.backends.pieces import piece_of
from nnkit.backends.structure import structure
from nnkit.errors import NNKitError
from nnkit.ir import Graph, Node
from nnkit.ops import needs_host
from nnkit.runtime.dispatcher import Dispatcher
from nnkit.runtime.examples import generate
from nnkit.runtime.feeds import accept
from nnkit.runtime.placing.costs import Costs, copy_kind, kind, number, work
from nnkit.runtime.placing.heft import Choice, Forecast, favouring
from nnkit.runtime.profile import time_tasks
from nnkit.shapes import symbol

_WARM_UPS, _RUNS = 2, 5  # the first call compiles, and the second still touches new pages
_SECONDS_PER_WORK = 1e-10  # for a node that cannot be run alone
_COPIED_BYTES = (1 << 10, 1 << 22)

Row = tuple[str, str, int, float]


class Bench:
    """Times a graph and its nodes on generated inputs. `build(graph, choice)` readies a placed graph."""

    def __init__(
        self,
        graph: Graph,
        sizes: Mapping[str, int],
        backends: Mapping[str, Backend],
        build: Callable[[Graph, Choice], Dispatcher],
    ) -> None:
        self.graph, self.sizes, self.backends, self.build = graph, dict(sizes), backends, build

    def measure(self, able: Mapping[Node, list[str]], order: Sequence[str]) -> Costs:
        """Nodes are timed alone, and then scaled to add up to what each backend takes for the whole graph.

        That accounts for what a node alone does not show: fusion, cold caches, and the cost of a call.
        """
        choices = {backend: favouring(backend, able) for backend in order}
        whole = {backend: self._busy(choice, backend) for backend, choice in choices.items()}
        alone = self.complete(Costs(), able)
        forecast, scales = Forecast(self.graph, alone, self.sizes, parallel=False), {}
        for backend, choice in choices.items():
            summed = sum(forecast.run_time(node, backend) for node in choice if choice[node] == backend)
            scales[backend] = whole[backend] / summed if summed and whole[backend] else 1.0
        return Costs(
            (backend, op, size, seconds * (1 if op.startswith(copy_kind("")) else scales.get(backend, 1)))
            for backend, op, size, seconds in alone.rows
        )

    def complete(self, costs: Costs, able: Mapping[Node, list[str]]) -> Costs:
        """The table, with rows added for every op and copy of which it knows nothing."""
        rows, seen = list(costs.rows), set()
        for node, backends in able.items():
            if unknown := [name for name in backends if costs.seconds(name, kind(node), 1) is None]:
                piece = self._alone(node)
                shape = structure(piece, [v for v in dict.fromkeys(node.inputs) if v.is_constant], {})
                for backend in (name for name in unknown if (name, shape) not in seen):
                    seen.add((backend, shape))
                    rows.append(
                        (backend, kind(node), work(node, self.sizes), self._node_time(piece, backend))
                    )
        used = dict.fromkeys(backend for backends in able.values() for backend in backends)
        for source, target in ((a, b) for a in used for b in used if a != b):
            if costs.seconds(target, copy_kind(source), 1) is None:
                rows += _copy_rows(self.backends[source], self.backends[target])
        return Costs(rows)

    def pays(self, split: Choice, single: Choice) -> bool:
        split_time, single_time = (self._run(self.graph, choice, self.sizes)[0] for choice in (split, single))
        return split_time <= single_time

    def _busy(self, choice: Choice, backend: str) -> float:
        """A backend's share of a whole run."""
        seconds, busy = self._run(self.graph, choice, self.sizes)
        return seconds * busy.get(backend, 0) / (sum(busy.values()) or 1)

    def _alone(self, node: Node) -> Graph:
        symbols = piece_of(self.graph, [node], node.name, every_output=True).mentioned_symbols
        sized = at_sizes(node, {name: number(symbol(name), self.sizes) for name in symbols})
        return piece_of(self.graph, [sized], node.name, every_output=True)

    def _node_time(self, piece: Graph, backend: str) -> float:
        (node,) = piece.nodes
        guess = work(node, self.sizes) * _SECONDS_PER_WORK
        if needs_host(node) or node.subgraphs:  # on made-up inputs, a loop might never end
            return guess
        return sum(self._run(piece, {node: backend}, {})[1].values()) or guess

    def _run(self, graph: Graph, choice: Choice, sizes: Mapping[str, int]) -> tuple[float, dict[str, float]]:
        """The time of a call, and each backend's time in one. Zeros if the graph refuses made-up inputs."""
        busy: dict[str, float] = {}
        try:
            dispatcher = self.build(graph, choice)
            arrays = accept(graph, generate(graph, {name: sizes[name] for name in graph.symbols}))
            seconds = _typical(lambda: dispatcher.run(arrays, 0))
        except NNKitError:
            return 0.0, busy
        self.sizes = {**dispatcher.last_sizes, **self.sizes}
        for task, _, duration in min(
            (time_tasks(dispatcher, arrays, 0) for _ in range(2)), key=lambda r: r[0]
        )[1]:
            busy[task.backend] = busy.get(task.backend, 0) + duration
        return seconds, busy


def _copy_rows(source: Backend, target: Backend) -> Iterator[Row]:
    for size in _COPIED_BYTES:
        tensor = source.upload(np.ones(size // 4, np.float32))

        def copy(tensor: Any = tensor) -> None:
            target.upload(detached(source.download(tensor)[:]))
            target.wait()

        yield target.name, copy_kind(source.name), size, _typical(copy)


def _typical(action: Callable[[], object]) -> float:
    times = []
    for _ in range(_WARM_UPS + _RUNS):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times[_WARM_UPS:])
