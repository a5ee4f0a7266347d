"""Finding the nodes that the keys of `pin=` mean.

A model is seen as three graphs: as given, optimised, and after the backends' own rewrites. A new node takes
the name of one that it replaces, so one name can be a `div` in the first and a `layer_norm` in the second.
A pin takes hold in the graph that its key comes from, and no rewrite before that point knows of it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from nnkit.errors import InputError, UnsupportedError, suggest
from nnkit.ir import OPS, Graph, Node, map_leaves
from nnkit.runtime.placing.pins import Key, Pin, UnknownPins, scopes
from nnkit.runtime.placing.placement import Candidates

Grouping: TypeAlias = Callable[[Graph], Mapping[str, Sequence[Node]]]


class PinKeys:
    """Fills in `pins.nodes` as one compilation goes along."""

    def __init__(self, source: Graph, candidates: Candidates) -> None:
        self.pins, self.refusal = candidates.pins, candidates.refusal
        self.graphs = [source]
        self.found: set[Key] = set()

    def optimised(self, optimise: Callable[[], Graph], targeted: Callable[[Graph], Graph]) -> Graph:
        """The optimised graph, in which the nodes that are pinned by now are marked."""
        graph = optimise()
        if self.pins.backends:
            by_name = not self._only_name_nodes_after(targeted, graph)
            given = list(self._meant(self.graphs[0])) if by_name else []
            while self._keep_what_was_lost(given, graph):  # keeping one node may change the fate of the next
                graph = optimise()
            heirs = [(key, graph.node(node.name)) for key, node in given if _has(graph, node.name)]
            order = {key: index for index, key in enumerate(self.pins.backends)}
            if by_name:
                self._mark(sorted([*heirs, *self._meant(graph)], key=lambda pair: order[pair[0]]))
            self.pins.closed_scopes.update(key for key in self.pins.backends if isinstance(key, str))
        self.graphs.append(graph)
        return graph

    def mark_the_rest(self, graph: Graph, grouping: Grouping | None) -> None:
        """The keys that are left come from the graph that runs, or from inside control flow."""
        self.graphs.append(graph)
        inside: dict[tuple[str, str], tuple[Key, str]] = {}  # by holder and inner node
        for key in self._open(self.pins.backends):
            for holder, node in self._places(key):
                if holder is node:
                    self._mark([(key, holder)])
                else:
                    inside[holder.name, node.name] = key, self.pins.backends[key]
        for (name, _), (key, backend) in inside.items():
            self._mark_holder(name, key, backend)
        if grouping:
            self._mark_groups(graph, grouping)

    def refuse_unknown(self, final: Graph, grouping: Grouping) -> None:
        self.graphs.append(final)
        if not (keys := [key for key in self._open(self.pins.backends) if not _has(final, key)]):
            return
        key, model = keys[0], self.graphs[0].name
        if isinstance(key, Node):
            raise UnknownPins(
                f"Cannot pin the {key.op} node {key.name!r}: these passes, backends and pins make no such "
                f"node of {model!r}. Take it from program.graph of a program with the same options.",
                keys,
            )
        nodes = [node for graph in self.graphs for node in graph.walk()]
        known = [*(name for n in nodes for name in (n.op, n.name, *scopes(n))), *grouping(final)]
        raise UnknownPins(
            f"Cannot pin {key!r}: {model!r} has no node, op, scope or group of that name. "
            f"{suggest(key, dict.fromkeys(known))}",
            keys,
        )

    def _meant(self, graph: Graph) -> Iterator[tuple[Key, Node]]:
        """The keys that mean nodes of the graph as given or as optimised, each with its node."""
        source = self.graphs[0]
        lowered: dict[str, list[Node]] = {}  # a file's name for a node reaches what that became
        for node in source.nodes if graph is source else ():
            for origin in node.origins:
                lowered.setdefault(origin.name, []).append(node)
        for key in self.pins.backends:
            if isinstance(key, Node):
                if _has(graph, key.name) and _same(key, graph.node(key.name)):
                    yield key, graph.node(key.name)
            elif key in OPS:
                # The first node of an op is often named after it, and then the key means the op.
                if _has(graph, key) and _has(source, key) and source.node(key).op != key:
                    yield key, graph.node(key)
            elif _has(graph, key):
                yield key, graph.node(key)
            elif key:
                yield from ((key, node) for node in lowered.get(key, ()))

    def _keep_what_was_lost(self, given: list[tuple[Key, Node]], graph: Graph) -> bool:
        """Keep from the optimiser the nodes and scopes that it removed, or made unfit for their backend."""
        backends = self.pins.backends

        def survives(key: Key, heirs: list[Node]) -> bool:
            if isinstance(key, Node):
                return any(_same(key, heir) for heir in heirs)
            return bool(heirs) and not any(self.refusal(backends[key], heir) for heir in heirs)

        nodes = [
            (key, node)
            for key, node in given
            if node.name not in self.pins.nodes and not survives(key, _named(graph, node.name))
        ]
        pinned = {scope for node in self.graphs[0].nodes for scope in scopes(node) if scope in backends}
        lost = {
            scope
            for scope in pinned - self.pins.closed_scopes
            if not survives(scope, [node for node in graph.nodes if scope in scopes(node)])
        }
        self._mark(nodes)
        self.pins.closed_scopes |= lost
        return bool(nodes or lost)

    def _only_name_nodes_after(self, targeted: Callable[[Graph], Graph], graph: Graph) -> bool:
        """Whether names were read off the graph that runs: it has them all, and some are in no other."""
        names = [key for key in self._open(self.pins.backends, graph) if isinstance(key, str)]
        earlier = [name for name in names if _has(graph, name) or _has(self.graphs[0], name)]
        if len(earlier) in (0, len(names)) or any(isinstance(key, Node) for key in self.pins.backends):
            return False
        try:
            last = targeted(graph)
        except UnsupportedError:  # without these pins there is no program to read names off
            return False
        return all(_has(last, name) for name in names)

    def _open(self, keys: Iterable[Key], *more: Graph) -> list[Key]:
        """The keys that have found no node, and are no op or scope. A graph may have none of some op."""
        if not (keys := [key for key in keys if key not in self.found]):
            return []
        broad = {name for g in (*self.graphs, *more) for n in g.nodes for name in (n.op, *scopes(n))}
        broad.update(name for name, op in OPS.items() if op.kernel)
        return [key for key in keys if key not in broad]

    def _places(self, key: Key) -> list[tuple[Node, Node]]:
        """The nodes that a key means, each after the node of the last graph that is it or holds it."""
        last = self.graphs[-1]
        name = key.name if isinstance(key, Node) else key
        outer = _named(last, name)
        if outer and (isinstance(key, str) or _same(key, outer[0])):
            return [(outer[0], outer[0])]
        places = [(node, node) for node in outer] + [
            (last.node(holder.name), node)
            for graph in self.graphs
            for holder in graph.nodes
            for body in holder.subgraphs
            if _has(last, holder.name)
            for node in body.walk()
            if name == node.name or name in scopes(node)
        ]
        if isinstance(key, str):
            return places
        # A node of the same model at other sizes, or in another layout, is still that node.
        alike = [(holder, node) for holder, node in places if (node.name, node.op) == (key.name, key.op)]
        return sorted(alike, key=lambda place: (place[1] is not key, not _same(key, place[1])))[:1]

    def _mark(self, pairs: Iterable[tuple[Key, Node]]) -> None:
        for key, node in pairs:
            name = key.name if isinstance(key, Node) else key
            self.pins.nodes[node.name] = Pin(self.pins.backends[key], f"pinned by its name {name!r}")
            self.found.add(key)

    def _mark_holder(self, holder: str, key: Key, backend: str) -> None:
        name = key.name if isinstance(key, Node) else key
        pin = self.pins.nodes.setdefault(holder, Pin(backend, f"pinned by {name!r} inside it"))
        if pin.backend != backend:
            raise InputError(
                f"Cannot pin {name!r} to {backend}: it is inside {holder!r}, which runs on one backend as a "
                f"whole and is {pin.reason} to {pin.backend}. Remove one of the two pins."
            )
        self.found.add(key)

    def _mark_groups(self, graph: Graph, grouping: Grouping) -> None:
        """A box of the picture stands for its nodes. An inner box wins over the one around it."""
        names = [key for key in self._open(self.pins.backends) if isinstance(key, str)]
        groups = grouping(graph) if names else {}
        holders = {inner: n for n in graph.nodes for body in n.subgraphs for inner in body.walk()}
        for name in sorted((name for name in names if name in groups), key=lambda name: len(groups[name])):
            # Variants of the program have other groups, so they are given the nodes.
            backend = self.pins.backends.pop(name)
            for node in groups[name]:
                if node in holders:
                    self._mark_holder(holders[node].name, name, backend)
                elif node.name in self.pins.nodes:
                    continue
                else:
                    self.pins.nodes[node.name] = Pin(backend, f"pinned by its group {name!r}")
                self.pins.backends[node] = backend
                self.found.add(node)


def _has(graph: Graph, name: Key) -> bool:
    return name in graph._nodes


def _named(graph: Graph, name: str) -> list[Node]:
    return [graph.node(name)] if _has(graph, name) else []


def _same(one: Node, other: Node) -> bool:
    """Each compilation makes its nodes anew, so they are compared by what they do."""
    return one is other or _description(one) == _description(other)


def _description(node: Node) -> tuple[Any, ...]:
    """Inputs go by type alone: a copy between backends changes their names."""

    def described(leaf: Any) -> Any:
        return [_description(inner) for inner in leaf.nodes] if isinstance(leaf, Graph) else repr(leaf)

    attrs = {name: map_leaves(attribute, described) for name, attribute in node.attrs.items()}
    return node.op, attrs, [str(v.type) for v in node.inputs], [(v.name, str(v.type)) for v in node.outputs]
