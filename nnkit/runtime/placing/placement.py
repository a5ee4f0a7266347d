"""Which backend runs each node, and why. The manual scheduler is here; `heft` has a file of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nnkit.backends import Context
from nnkit.drawable import Drawable
from nnkit.errors import InputError, NoSuchName, UnsupportedError, suggest
from nnkit.ir import Graph, Node
from nnkit.ops import needs_host
from nnkit.runtime.placing.pins import Pins


@dataclass(frozen=True, slots=True)
class Placement:
    """`declined` has the backends that cannot run the node, and `costs` the seconds that `heft` weighed."""

    node: str
    backend: str
    reason: str
    declined: Mapping[str, str] = field(default_factory=dict)
    costs: Mapping[str, float] = field(default_factory=dict)
    pinned: bool = False

    def __repr__(self) -> str:
        return f"{self.node} on {self.backend}: {self.reason}"


class Placements(Mapping[str, Placement], Drawable):
    """By node name. The name of a node that was fused away finds the node that took its place.

    A node inside control flow finds the node that holds it.
    """

    def __init__(self, graph: Graph, placements: Mapping[str, Placement]) -> None:
        self.graph = graph
        self._placements = {node.name: placements[node.name] for node in graph.nodes}
        self._holders = {
            inner.name: node.name for node in graph.nodes for body in node.subgraphs for inner in body.walk()
        }

    def __getitem__(self, node: str | Node) -> Placement:
        name = asked = node.name if isinstance(node, Node) else node
        if name not in self._placements:
            name = self._holders.get(name, name)
        for rewrite in () if name in self._placements else self.graph.history.rewrites:
            if any(old.name == name for old in rewrite.before) and all(n.name != name for n in rewrite.after):
                if not rewrite.after:
                    raise NoSuchName(f"Node {asked!r} runs nowhere: the rule {rewrite.rule} removed it.")
                name = rewrite.after[-1].name
        if name not in self._placements:
            raise NoSuchName(f"The program has no node {asked!r}. {suggest(asked, self._placements)}")
        return self._placements[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._placements)

    def __len__(self) -> int:
        return len(self._placements)

    def __repr__(self) -> str:
        counts = Counter((placement.backend, placement.reason) for placement in self.values())
        lines = [f"{count:6} on {backend}: {reason}" for (backend, reason), count in counts.most_common()]
        return "\n".join([f"{len(self)} nodes", *lines[:20], *["   ..."] * (len(lines) > 20)])


class NoBackendError(UnsupportedError):
    """Every backend of the list declines some node."""


class Candidates:
    """The backends that a program may use: those of the list in order, and any others that pins name."""

    def __init__(self, contexts: Mapping[str, Context], order: Sequence[str], pins: Pins) -> None:
        self.contexts, self.order, self.pins = contexts, tuple(order), pins

    def consider(self, graph: Graph) -> None:
        """Show the backends the graph whose nodes they will be asked about."""
        for context in self.contexts.values():
            context.graph = graph

    def refusal(self, backend: str, node: Node) -> str | None:
        """Why a backend cannot run a node, or None if it can."""
        context = self.contexts[backend]
        if context.backend.writes_in_place and needs_host(node):
            return "it needs its data on the host"
        reason = context.backend.check(node, context)
        if isinstance(reason, bool):
            raise InputError(
                f"check() of the backend {backend!r} gives {reason} for node {node.name!r}. "
                "Return None if it can run the node, and else a sentence that says why not."
            )
        return None if reason is None else str(getattr(reason, "reason", reason))

    def pinned(self, node: Node) -> Placement | None:
        if not (pin := self.pins.find(node)):
            return None
        backend, reason = pin
        if refusal := self.refusal(backend, node):
            able = [name for name in self.contexts if not self.refusal(name, node)] or ["xla"]
            raise UnsupportedError(
                f"Node {node.name!r} ({node.op}) is {reason} to {backend}, which cannot run it: {refusal}. "
                f"Remove the pin, or pin this node to {' or '.join(able)}."
            )
        return Placement(node.name, backend, reason, pinned=True)

    def first_able(self, node: Node) -> Placement:
        declined: dict[str, str] = {}
        for backend in self.order:
            if (refusal := self.refusal(backend, node)) is None:
                passed = "; ".join(f"{name} cannot run it: {why}" for name, why in declined.items())
                return Placement(node.name, backend, passed or "first in the list of backends", declined)
            declined[backend] = refusal
        reasons = "".join(f"\n  {name}: {why}" for name, why in declined.items())
        fix = "" if "xla" in self.order else f"\nAdd one to fall back on: backend={[*self.order, 'xla']}."
        raise NoBackendError(f"No backend can run node {node.name!r} ({node.op}).{reasons}{fix}")


def place_manually(graph: Graph, candidates: Candidates) -> dict[str, Placement]:
    """A pin if there is one, else the first backend of the list that can run the node."""
    return {node.name: candidates.pinned(node) or candidates.first_able(node) for node in graph.nodes}
