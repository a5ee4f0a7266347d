"""Which nodes of a GraphDef run: its references, its control edges, and its Switch and Merge nodes.

A Switch passes its input to one of two results, and all that follows the other is dead, up to a Merge.
So each result has guards: the truths that predicates must have for it to be computed.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeAlias

from nnkit.errors import GraphError, UnsupportedError, suggest
from nnkit.formats.tensorflow.graphdef.results import NAMED_RESULTS

End: TypeAlias = tuple[str, int]  # a node's name, and which of its results
Guards: TypeAlias = frozenset[tuple[End, bool]] | None  # None if it is never computed

_PASS_ON = ("Identity", "PlaceholderWithDefault", "Snapshot", "StopGradient", "Switch")
_ALWAYS: Guards = frozenset()


def end_of(reference: str, sources: Mapping[str, Any], who: str = "A node reads") -> End:
    """`node`, `node:1`, or inside a function `node:result_name:1`."""
    name, *rest = reference.split(":")
    if name not in sources or len(rest) > 2 or not re.fullmatch("[0-9]{1,9}", rest[-1] if rest else "0"):
        raise GraphError(f"{who} {reference!r}, which no node provides. {suggest(name, sources)}")
    named = NAMED_RESULTS.get(sources[name].op, ())
    if len(rest) == 2 and named:
        return name, named.index(rest[0]) if rest[0] in named else len(named)
    return name, int(rest[-1]) if rest else 0


def reachable(starts: Iterable[str], following: Callable[[str], Iterable[str]]) -> dict[str, None]:
    seen: dict[str, None] = {}
    waiting = list(starts)
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen[name] = None
            waiting += following(name)
    return seen


@dataclasses.dataclass(frozen=True)
class Fork:
    """A Merge that only a run can settle, as an If: the nodes before it that depend on the predicate."""

    predicate: End
    inside: Mapping[str, None]
    captured: tuple[End, ...]


@dataclasses.dataclass(frozen=True)
class Wiring:
    """The nodes of a graph or function, given what is fed. A branch is its `inside`, with more `assumed`."""

    sources: Mapping[str, Any]
    fed: tuple[End, ...] = ()
    captured: tuple[End, ...] = ()
    assumed: tuple[tuple[End, bool], ...] = ()
    inside: Container[str] | None = None
    _reads: dict[str, list[End]] = dataclasses.field(default_factory=dict, init=False)
    _guards: dict[str, Guards] = dataclasses.field(default_factory=dict, init=False)
    _forks: dict[str, Fork] = dataclasses.field(default_factory=dict, init=False)

    @cached_property
    def given(self) -> frozenset[End]:
        return frozenset((*self.fed, *self.captured))

    def reads(self, name: str) -> list[End]:
        """A node's operands as the file lists them."""
        if name not in self._reads:
            references = (reference for reference in self.sources[name].input if reference[:1] != "^")
            self._reads[name] = [end_of(each, self.sources, f"Node {name!r} reads") for each in references]
        return self._reads[name]

    def awaits(self, name: str) -> list[str]:
        """The nodes at the other end of its control edges."""
        others = (reference[1:] for reference in self.sources[name].input if reference[:1] == "^")
        present = self.sources if self.inside is None else self.inside
        return [other for other in others if other in present and (other, 0) not in self.given]

    def operands(self, name: str) -> list[End]:
        """What a node needs. An Assert's further operands are only for its message."""
        ends, op = self.reads(name), self.sources[name].op
        if fork := self.fork(name):
            return [fork.predicate, *fork.captured]
        if op == "Merge":
            return [end for end in ends if self.guards(end) is not None]
        return ends[:1] if op == "Assert" else ends

    def makers(self, ends: Iterable[End]) -> list[str]:
        return [end[0] for end in ends if end not in self.given]

    def needed(self, names: Iterable[str]) -> dict[str, None]:
        """These nodes, and those that compute their operands."""
        return reachable(names, lambda name: self.makers(self.operands(name)))

    def run_with(self, names: Iterable[str]) -> dict[str, None]:
        """All the nodes that TensorFlow runs to get these, control edges included."""

        def before(name: str) -> list[str]:
            return [*self.makers(self.operands(name)), *filter(self.always_runs, self.awaits(name))]

        return reachable(names, before)

    def always_runs(self, name: str) -> bool:
        return self._guards_of_node(name) == _ALWAYS

    def guards(self, end: End) -> Guards:
        if end in self.given:
            return _ALWAYS
        name, index = end
        guards = self._guards_of_node(name)
        if guards is None or self.sources[name].op != "Switch":
            return guards
        predicate = self.origin(self._predicate(name))
        truth = self._truth(predicate)
        if truth is None:
            return _all_of([guards, frozenset([(predicate, bool(index))])])
        return guards if truth == bool(index) else None

    def origin(self, end: End, stops: Container[End] = ()) -> End:
        """Where a value comes from, through the nodes that only pass it on."""
        seen = set(self.fed)
        while end not in seen and end not in stops and self.sources[end[0]].op in _PASS_ON:
            seen.add(end)
            end = next(iter(self.reads(end[0])), end)
        return end

    @cached_property
    def predicates(self) -> set[End]:
        switches = (name for name, source in self.sources.items() if source.op == "Switch")
        return {self.origin(self._predicate(name)) for name in switches}

    def fork(self, name: str) -> Fork | None:
        """The If that a node stands for, if it is a Merge of which several inputs may be computed."""
        if self.sources[name].op != "Merge" or name in self._forks:
            return self._forks.get(name)
        ends = self.reads(name)
        live = [guards for guards in map(self.guards, ends) if guards is not None]
        if len(live) < 2 or any(self.sources[other].op == "Enter" for other, _ in ends):
            return None
        inside = reachable([name], self._guarded_before)
        shared = set.intersection(*({predicate for predicate, _ in guards} for guards in live))
        asked = (self._predicate(other) for other in inside if self.sources[other].op == "Switch")
        for end in (self.origin(end, self.given) for end in asked):
            if self.origin(end) in shared and self.guards(end) == _ALWAYS:
                outside = (e for other in inside for e in self.reads(other) if self.guards(e) == _ALWAYS)
                return self._forks.setdefault(name, Fork(end, inside, tuple(dict.fromkeys(outside))))
        raise UnsupportedError(
            f"No Switch chooses between the inputs of the Merge {name!r}. Build the choice with tf.cond."
        )

    def branch(self, fork: Fork, truth: bool) -> Wiring:
        assumed = (*self.assumed, (self.origin(fork.predicate), truth))
        return Wiring(self.sources, self.fed, fork.captured, assumed, fork.inside)

    def _guarded_before(self, name: str) -> list[str]:
        makers = [end[0] for end in self.reads(name) if self.guards(end) != _ALWAYS]
        return makers + [other for other in self.awaits(name) if not self.always_runs(other)]

    def _predicate(self, switch: str) -> End:
        ends = self.reads(switch)
        if len(ends) != 2:
            raise GraphError(f"The Switch {switch!r} must read a value and a predicate. Export it again.")
        return ends[1]

    def _truth(self, predicate: End) -> bool | None:
        source = self.sources[predicate[0]]
        if source.op != "Const" or predicate in self.fed:
            return dict(self.assumed).get(predicate)
        tensor = source.attr["value"].tensor
        return any(tensor.bool_val) or any(tensor.tensor_content)

    def _guards_of_node(self, name: str) -> Guards:
        """Without recursion, since graphs are deep. An edge that closes a loop adds no guard."""
        if self.inside is None and not self.predicates:
            return _ALWAYS
        waiting = [(name, False)]
        while waiting:
            current, is_ready = waiting.pop()
            if is_ready:
                self._guards[current] = self._from_edges(current)
            elif current not in self._guards:
                self._guards[current] = _ALWAYS
                earlier = (*self.makers(self.reads(current)), *self.awaits(current))
                waiting += [(current, True), *((other, False) for other in earlier)]
        return self._guards[name]

    def _from_edges(self, name: str) -> Guards:
        if self.sources[name].op == "Exit":  # of a loop, whose own Switch it undoes
            return _ALWAYS
        operands = list(map(self.guards, self.reads(name)))
        if self.sources[name].op != "Merge":
            return _all_of([*operands, *map(self._guards_of_node, self.awaits(name))])
        live = [guards for guards in operands if guards is not None]
        return frozenset.intersection(*live) if live else None


def _all_of(parts: list[Guards]) -> Guards:
    if None in parts:
        return None
    guards = frozenset(guard for part in parts for guard in part or ())
    return guards if len(dict(guards)) == len(guards) else None
