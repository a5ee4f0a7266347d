"""`tune=True`: measure each way of running a layer on this machine, and remember the winner."""

from __future__ import annotations

import dataclasses
import json
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nnkit.errors import FormatError
from nnkit.formats.files import replacing
from nnkit.ir import Builder, Drawable, Graph, Node, Type, emit, map_leaves
from nnkit.ir.ambient import contained
from nnkit.ir.printer import attribute_text
from nnkit.passes import Declined, Neighbourhood, Rule, presets, run_rules
from nnkit.passes.target import METHODS
from nnkit.runtime.feeds import GUESSED_SIZE, generate
from nnkit.shapes import Dim, evaluate

FORMAT_VERSION = 1
AS_IT_IS = "as it is"
_ROUNDS = 9
_MARGIN = 0.95  # a way must win by more than the noise to replace the usual one


@dataclass(frozen=True)
class Trial:
    """The seconds that each way took on one kind of layer, with the usual way first."""

    layer: str
    seconds: Mapping[str, float]

    @property
    def winner(self) -> str:
        usual, best = next(iter(self.seconds)), min(self.seconds, key=self.seconds.__getitem__)
        return best if self.seconds[best] < _MARGIN * self.seconds[usual] else usual


@dataclass(frozen=True, repr=False)
class Tuning(Drawable):
    """What tuning found for one program: one of `rows` per kind of layer."""

    rows: tuple[Trial, ...]

    def __repr__(self) -> str:
        lines = []
        for row in self.rows:
            ways = (f"{way} {1e3 * s:.3f} ms{' *' * (way == row.winner)}" for way, s in row.seconds.items())
            lines.append(f"{row.layer}\n    {', '.join(ways)}")
        return "\n".join(lines) or "No layer has more than one way to run."


class Tuner:
    """Wraps target rules, so that measurements and not their own conditions decide where they apply."""

    def __init__(
        self, cache: str | os.PathLike[str] | bool, sizes: Mapping[str, int], build: Callable[[Graph], Any]
    ) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.path = home / "nnkit" / "tuning.json" if isinstance(cache, bool) else Path(cache)
        self.sizes, self.build = sizes, build
        self.machine = f"{platform.node()}, {os.cpu_count()} cores, jaxlib {version('jaxlib')}"
        self.known = read_cache(self.path).get(self.machine, {})
        self.trials: dict[str, Trial] = {}

    def steer(self, rules: Sequence[Rule]) -> list[Rule]:
        methods = [rule for rule in rules if rule in METHODS]

        def decide(rule: Rule, graph: Neighbourhood, node: Node) -> Any:
            if node.attrs.get("layout") == "channels_first" or not node.inputs[1].is_constant:
                return rule(graph, node)
            trial = self._trial(node, [method for method in methods if node.op in method.ops])
            if rule.name not in trial.seconds or len(trial.seconds) == 1:
                return rule(graph, node)
            if trial.winner != rule.name:
                return Declined(f"tuning found {trial.winner!r} faster")
            return rule.function(graph, node, forced=rule.name != next(iter(trial.seconds)))

        return [dataclasses.replace(r, function=partial(decide, r)) if r in methods else r for r in rules]

    def finish(self) -> Tuning:
        """Save what was measured, beside whatever others have saved meanwhile."""
        if new := {layer: trial.seconds for layer, trial in self.trials.items() if layer not in self.known}:
            machines = read_cache(self.path)
            machines.setdefault(self.machine, {}).update(new)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.path) as temporary:
                saved = {"format": "nnkit tuning", "version": FORMAT_VERSION, "machines": machines}
                temporary.write_text(json.dumps(saved, indent=1), encoding="utf-8")
        return Tuning(tuple(trial for trial in self.trials.values() if len(trial.seconds) > 1))

    def _trial(self, node: Node, methods: Sequence[Rule]) -> Trial:
        alone = self._alone(node)
        attrs = (f"{key}={attribute_text(value)}" for key, value in sorted(alone.nodes[0].attrs.items()))
        layer = f"{node.op}({', '.join([*(str(v.type) for v in alone.nodes[0].inputs), *attrs])})"
        if layer not in self.trials:
            ways, saved = _ways(alone, methods), self.known.get(layer, {})
            if not ways.keys() <= saved.keys():
                self.known.pop(layer, None)
                saved = self._measure(ways, generate(alone)) if len(ways) > 1 else dict.fromkeys(ways, 0.0)
            self.trials[layer] = Trial(layer, {way: saved[way] for way in ways})
        return self.trials[layer]

    @contained
    def _alone(self, node: Node) -> Graph:
        """The node as a graph of its own, at the sizes to tune for."""

        def fixed(leaf: Any) -> Any:
            if not isinstance(leaf, Dim):
                return leaf
            return evaluate(leaf, {name: self.sizes.get(name, GUESSED_SIZE) for name in leaf.symbols})

        with Builder() as builder:
            inputs = [
                builder.constant(value.data)
                if value.is_constant and index
                else builder.input("x", Type(value.dtype, map_leaves(value.shape, fixed)))
                for index, value in enumerate(node.inputs)
            ]
            attrs = {key: map_leaves(value, fixed) for key, value in node.attrs.items()}
            return builder.finish([emit(node.op, *inputs, **attrs)])

    def _measure(self, ways: Mapping[str, Graph], feeds: Mapping[str, Any]) -> dict[str, float]:
        """The ways take turns, so that a slow moment of the machine hits all alike."""
        programs = {way: self.build(graph) for way, graph in ways.items()}
        times: dict[str, list[float]] = {way: [] for way in ways}
        for _ in range(1 + _ROUNDS):
            for way, program in programs.items():
                started = time.perf_counter()
                program.run(feeds)
                times[way].append(time.perf_counter() - started)
        return {way: statistics.median(seconds[1:]) for way, seconds in times.items()}


def _ways(alone: Graph, methods: Sequence[Rule]) -> dict[str, Graph]:
    """The layer under each method that can take it. The one that would apply untuned comes first."""
    ways, clean_up = {AS_IT_IS: alone}, presets.select("basic")
    for method in methods:
        rewritten = run_rules(
            alone, [dataclasses.replace(method, function=partial(method.function, forced=True))]
        )
        if rewritten.history:
            ways[method.name] = run_rules(rewritten, clean_up)
    usual = next((step.name for step in run_rules(alone, methods).history), AS_IT_IS)
    return {usual: ways[usual], **ways}


def read_cache(path: Path) -> dict[str, dict[str, Mapping[str, float]]]:
    """Seconds by machine, layer and way."""
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] > FORMAT_VERSION:
            raise FormatError(
                f"The tuning cache {str(path)!r} has version {saved['version']}, and this nnkit reads up to "
                f"{FORMAT_VERSION}. Upgrade nnkit, or give tune= another path."
            )
        return {
            machine: {layer: {way: float(s) for way, s in ways.items()} for layer, ways in layers.items()}
            for machine, layers in saved["machines"].items()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FormatError(f"Cannot read the tuning cache {str(path)!r} ({error!r}). Delete it.") from None
