"""What a workbench is set to, and what follows from that. Settings never change in place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from nnkit import api
from nnkit.ir import Graph
from nnkit.passes.rule import Rule
from nnkit.runtime import Profile, Program, feeds

T = TypeVar("T")

_OPTIMIZE = "passes", "skip", "strategy"

# Which results a setting leaves standing. Any other setting is an option of `compile`.
_KEEPS: dict[str, tuple[str, ...]] = {
    "sizes": ("graph", "program"),
    "feeds": ("graph", "program"),
    "seed": ("graph", "program"),
}
_KEEPS |= dict.fromkeys(_OPTIMIZE, ("feeds",))


@dataclass(frozen=True, eq=False)
class State:
    source: Graph
    settings: Mapping[str, Any] = field(default_factory=dict)
    _results: dict[str, Any] = field(default_factory=dict)

    def changed(self, **settings: Any) -> State:
        """None puts a setting back to its default."""
        kept = set(self._results).intersection(*(_KEEPS.get(name, ("graph", "feeds")) for name in settings))
        merged = {name: given for name, given in {**self.settings, **settings}.items() if given is not None}
        return dataclasses.replace(
            self, settings=merged, _results={name: self._results[name] for name in kept}
        )

    def __getitem__(self, name: str) -> Any:
        return self.settings.get(name)

    @property
    def pass_options(self) -> dict[str, Any]:
        return {name: given for name, given in self.settings.items() if name in _OPTIMIZE}

    @property
    def compile_options(self) -> dict[str, Any]:
        return self.pass_options | {
            name: given for name, given in self.settings.items() if name not in _KEEPS
        }

    @property
    def graph(self) -> Graph:
        return self.once("graph", lambda: api.optimize(self.source, **self.pass_options))

    @property
    def program(self) -> Program:
        return self.once("program", lambda: api.compile(self.source, **self.compile_options))

    @property
    def feeds(self) -> Mapping[str, Any]:
        """The inputs that were given, or else random ones of the chosen sizes."""
        return self["feeds"] or self.once(
            "feeds", lambda: feeds.generate(self.source, self["sizes"], self["seed"] or 0)
        )

    @property
    def fed_sizes(self) -> Mapping[str, int]:
        """The sizes of a run: feeds that were given do not follow the sliders."""
        return sizes_of(self.source, self["feeds"]) if self["feeds"] else dict(self["sizes"])

    @property
    def outputs(self) -> Mapping[str, Any]:
        return self.once("outputs", lambda: self.program.run(self.feeds))

    @property
    def profile(self) -> Profile:
        return self.once("profile", lambda: self.program.profile(self.feeds))

    def has(self, result: str) -> bool:
        return result in self._results

    @property
    def code(self) -> str:
        """The calls that lead from the graph `g` to this state."""
        lines = [
            f"graph = {_call('nk.optimize', self.pass_options)}",
            f"program = {_call('nk.compile', self.compile_options)}",
        ]
        if self["sizes"]:
            lines.append(f"graph.draw(sizes={self['sizes']!r})")
        return "\n".join(lines)

    def once(self, result: str, compute: Callable[[], T]) -> T:
        if result not in self._results:
            self._results[result] = compute()
        return cast(T, self._results[result])


def sizes_of(graph: Graph, given: Mapping[str, Any]) -> dict[str, int]:
    return feeds.input_sizes(graph, feeds.accept(graph, given))


def _call(function: str, options: Mapping[str, Any]) -> str:
    return (
        f"{function}({', '.join(['g', *(f'{name}={_literal(given)}' for name, given in options.items())])})"
    )


def _literal(given: Any) -> str:
    if isinstance(given, list | tuple):
        return f"[{', '.join(map(_literal, given))}]"
    if isinstance(given, Rule):
        return repr(given.name)
    return f"{type(given).__name__}()" if hasattr(given, "create") else repr(given)
