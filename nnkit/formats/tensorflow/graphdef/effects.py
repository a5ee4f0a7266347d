"""The nodes that must run though nothing reads them: checks, and custom ops that a control edge waits for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from nnkit.formats.dialects import LOWERINGS
from nnkit.formats.tensorflow.graphdef.wiring import Wiring, reachable

CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")
PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
VARIABLES = ("Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather")
_HARMLESS = ("Const", "NoOp", *PLACEHOLDERS, *VARIABLES)


def is_custom(source: Any) -> bool:
    return f"tf.{source.op}" not in LOWERINGS and source.op not in _HARMLESS


def _functions(source: Any) -> list[str]:
    references = (f for attribute in source.attr.values() for f in (attribute.func, *attribute.list.func))
    return [reference.name for reference in references if reference.name]


class Effects:
    """Knows which functions of a file's library may have effects, themselves or through others."""

    def __init__(self, library: Mapping[str, Any]) -> None:
        callers: dict[str, list[str]] = {}
        direct = []
        for name, function in library.items():
            for source in function.node_def:
                direct += [name] * (source.op in CHECKS or is_custom(source))
                for called in _functions(source):
                    callers.setdefault(called, []).append(name)
        self._functions = reachable(direct, lambda name: callers.get(name, ()))

    def are_inside(self, wiring: Wiring, name: str) -> bool:
        """Whether a call, a branch or a loop may have effects."""
        if fork := wiring.fork(name):
            sources = map(wiring.sources.__getitem__, fork.inside)
            return any(s.op in CHECKS or is_custom(s) or self._calls_one(s) for s in sources)
        return self._calls_one(wiring.sources[name])

    def on_the_way(self, wiring: Wiring, makers: Iterable[str], awaited: Iterable[str] = ()) -> list[str]:
        """The nodes with effects that TensorFlow runs for the `makers` of some results and for `awaited`."""
        makers, awaited = list(makers), list(filter(wiring.always_runs, awaited))
        ran, needed = wiring.run_with([*makers, *awaited]), wiring.needed(makers)
        idle = {*awaited, *(other for name in ran for other in wiring.awaits(name))} - needed.keys()
        return [
            name
            for name in ran
            if wiring.sources[name].op in CHECKS
            or self.are_inside(wiring, name)
            or (name in idle and is_custom(wiring.sources[name]))
        ]

    def _calls_one(self, source: Any) -> bool:
        called = _functions(source) if self._functions and not is_custom(source) else ()
        return any(name in self._functions for name in called)
