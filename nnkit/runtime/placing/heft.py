"""Heterogeneous earliest finish time: placing nodes by a table of measured costs.

Nodes are taken by falling rank, the length of the way from them to the end. Each goes to the backend on
which it finishes first, counting the copies that it needs and the cheapest way on from there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import NamedTuple, TypeAlias

from nnkit.ir import Graph, Node, Value
from nnkit.runtime.placing.costs import Costs, copy_kind, kind, value_bytes, work
from nnkit.runtime.placing.placement import Candidates, Placement, place_manually

BORDER_SECONDS = 100e-6
"""What a change of backend costs beyond the copy: a new stage starts, or a worker wakes."""
WORTH_A_SPLIT = 0.9
"""A split must be predicted to take at most this share of the best single backend's time."""

Choice: TypeAlias = dict[Node, str]


class Span(NamedTuple):
    backend: str
    start: float
    end: float


class Forecast:
    """What the table predicts for one graph at one set of sizes."""

    def __init__(self, graph: Graph, costs: Costs, sizes: Mapping[str, int], parallel: bool) -> None:
        self.graph, self.costs, self.sizes, self.parallel = graph, costs, sizes, parallel
        self._work = {node: work(node, sizes) for node in graph.nodes}

    def run_time(self, node: Node, backend: str) -> float:
        return self.costs.seconds(backend, kind(node), self._work[node]) or 0.0

    def copy_time(self, value: Value, source: str, target: str) -> float:
        if source == target:
            return 0.0
        return BORDER_SECONDS + (
            self.costs.seconds(target, copy_kind(source), value_bytes(value, self.sizes)) or 0
        )

    def play(
        self, order: list[Node], choose: Callable[[Node, Callable[[str], Span]], Span]
    ) -> dict[Node, Span]:
        """Lay nodes on the timeline one by one. `choose` picks among the spans that backends would give."""
        spans: dict[Node, Span] = {}
        free: dict[str, float] = {}  # per worker; without the parallel executor there is only one
        copied: set[tuple[Value, str]] = set()

        def worker(backend: str) -> str:
            return backend if self.parallel else ""

        for node in order:

            def span(backend: str, node: Node = node) -> Span:
                start = max(
                    [free.get(worker(backend), 0), *(spans[n].end for n in self.graph.dependencies(node))]
                )
                for value in set(node.inputs):
                    if (writer := self.graph.producer(value)) and (value, backend) not in copied:
                        start += self.copy_time(value, spans[writer].backend, backend)
                return Span(backend, start, start + self.run_time(node, backend))

            spans[node] = chosen = choose(node, span)
            free[worker(chosen.backend)] = chosen.end
            copied.update((value, chosen.backend) for value in node.inputs)
        return spans

    def timeline(self, choice: Choice) -> dict[Node, Span]:
        order = self.by_rank({node: [backend] for node, backend in choice.items()})
        return self.play(order, lambda node, span: span(choice[node]))

    def total(self, choice: Choice) -> float:
        return max((span.end for span in self.timeline(choice).values()), default=0.0)

    def by_rank(self, able: Mapping[Node, list[str]]) -> list[Node]:
        """A node's rank is never below its readers', so this is an order in which the graph can run."""
        ranks = dict.fromkeys(self.graph.nodes, 0.0)
        for node in reversed(self.graph.nodes):
            ranks[node] += fmean(self.run_time(node, backend) for backend in able[node])
            for earlier in self.graph.dependencies(node):
                ranks[earlier] = max(ranks[earlier], ranks[node])
        return sorted(self.graph.nodes, key=lambda node: -ranks[node])

    def earliest_finish(self, able: Mapping[Node, list[str]]) -> Choice:
        onward = self._cheapest_way_on(able)

        def choose(node: Node, span: Callable[[str], Span]) -> Span:
            return min(map(span, able[node]), key=lambda option: option.end + onward[node][option.backend])

        return {node: span.backend for node, span in self.play(self.by_rank(able), choose).items()}

    def _cheapest_way_on(self, able: Mapping[Node, list[str]]) -> dict[Node, dict[str, float]]:
        """Without this look ahead, no copy would be paid for a gain that only several nodes together make."""
        onward: dict[Node, dict[str, float]] = {}

        def through(value: Value, source: str, reader: Node) -> float:
            return min(
                self.copy_time(value, source, target) + self.run_time(reader, target) + onward[reader][target]
                for target in able[reader]
            )

        for node in reversed(self.graph.nodes):
            uses = [(value, reader) for value in node.outputs for reader in self.graph.consumers(value)]
            onward[node] = {
                backend: max((through(value, backend, reader) for value, reader in uses), default=0.0)
                for backend in able[node]
            }
        return onward


def able_backends(graph: Graph, candidates: Candidates) -> dict[Node, list[str]]:
    """For each node, its pin, or else the backends of the list that can run it."""
    placed = place_manually(graph, candidates)
    return {
        node: [placed[node.name].backend]
        if placed[node.name].pinned
        else [backend for backend in candidates.order if not candidates.refusal(backend, node)]
        for node in graph.nodes
    }


def favouring(backend: str, able: Mapping[Node, list[str]]) -> Choice:
    """Everything on one backend, as far as that can be."""
    return {node: backend if backend in options else options[0] for node, options in able.items()}


def place_by_heft(
    forecast: Forecast, candidates: Candidates, pays: Callable[[Choice, Choice], bool]
) -> dict[str, Placement]:
    """`pays(split, single)` has the last word on a split: a table cannot tell what fusion it loses."""
    able = able_backends(forecast.graph, candidates)
    totals = {backend: forecast.total(favouring(backend, able)) for backend in candidates.order}
    best = min(totals, key=totals.__getitem__)
    choice, split = favouring(best, able), forecast.earliest_finish(able)
    times = ", ".join(f"{backend} {seconds * 1e3:.3g} ms" for backend, seconds in totals.items())
    reason = f"no split pays, and the whole graph is quickest on {best} ({times})"
    if (total := forecast.total(split)) < WORTH_A_SPLIT * totals[best] and pays(split, choice):
        choice, reason = split, f"earliest finish, in a split that takes {total * 1e3:.3g} ms ({times})"

    def explain(node: Node) -> Placement:
        costs = {backend: forecast.run_time(node, backend) for backend in able[node]}
        if pin := candidates.pinned(node):
            return Placement(node.name, pin.backend, pin.reason, costs=costs, pinned=True)
        declined = {name: why for name in candidates.order if (why := candidates.refusal(name, node))}
        fell = f"{best} cannot run it: {declined[best]}" if choice is not split and best in declined else ""
        return Placement(node.name, choice[node], fell or reason, declined, costs)

    return {node.name: explain(node) for node in forecast.graph.nodes}
