"""A GraphDef names no ends of its own: choosing its inputs and outputs, and the checks between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nnkit.errors import GraphError
from nnkit.formats.tensorflow.graphdef.effects import PLACEHOLDERS
from nnkit.formats.tensorflow.graphdef.results import result_count
from nnkit.formats.tensorflow.graphdef.wiring import End, Wiring

_WITHOUT_RESULTS = ("NoOp", "Assert", "PrintV2")


def placeholders(sources: Mapping[str, Any], among: Iterable[str]) -> tuple[End, ...]:
    """In the file's order."""
    found = {name for name in among if sources[name].op in PLACEHOLDERS}
    return tuple((name, 0) for name in sources if name in found)


def unread(wiring: Wiring) -> list[End]:
    """The results of the nodes that nothing reads. Those that something only waits for come second."""
    sources = wiring.sources
    read = {other for name in sources for other, _ in wiring.reads(name)}
    awaited = {other for name in sources for other in wiring.awaits(name)}
    ends = [s for name, s in sources.items() if name not in read and s.op not in _WITHOUT_RESULTS]
    ends = [s for s in ends if not _only_steers(wiring, s)] or ends
    computed = [s for s in ends if s.op not in ("Const", *PLACEHOLDERS)] or ends
    last = [s for s in computed if s.name not in awaited] or computed
    if not last:
        raise GraphError(
            "Every result is read by some node, so the graph has a cycle or no output. Give outputs=."
        )
    return [(source.name, index) for source in last for index in range(result_count(source))]


def _only_steers(wiring: Wiring, source: Any) -> bool:
    """Whether a node is left over from a tf.cond: part of one branch, or a copy of the predicate."""
    if source.op == "Switch" or not wiring.always_runs(source.name):
        return True
    if source.op != "Identity":
        return False
    is_guard = source.name.endswith("/AssertGuard/Identity")  # tf.Assert returns its predicate through an If
    return is_guard or wiring.origin((source.name, 0)) in wiring.predicates


def within_reach(wiring: Wiring, effects: Sequence[str]) -> list[str]:
    """For a piece of a graph: the effects that need nothing from the part that is cut off."""
    return [e for e in effects if all(wiring.sources[n].op not in PLACEHOLDERS for n in wiring.needed([e]))]
