"""`tune=True`: measure each way of running a layer on this machine, and remember the winner."""

from __future__ import annotations

import dataclasses
import hashlib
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

from nnkit.drawable import Drawable
from nnkit.errors import FormatError
from nnkit.formats.files import as_path, replacing
from nnkit.ir import Builder, Graph, Node, Type, emit, map_leaves
from nnkit.ir.ambient import contained
from nnkit.ir.printer import attribute_text
from nnkit.passes import Declined, Neighbourhood, Rule, presets, run_rules
from nnkit.passes.target import METHODS
from nnkit.runtime.examples import GUESSED_SIZE, generate
from nnkit.shapes import Dim, evaluate
from nnkit.shapes.legal import broken

FORMAT_VERSION = 1
AS_IT_IS = "as it is"
_ROUNDS = 9
_MARGIN = 0.95  # a way must win by more than the noise to replace the usual one


@dataclass(frozen=True)
class Race:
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

    rows: tuple[Race, ...]

    def __repr__(self) -> str:
        lines = []
        for row in self.rows:
            ways = (f"{way} {1e3 * s:.3f} ms{' *' * (way == row.winner)}" for way, s in row.seconds.items())
            lines.append(f"{row.layer}\n    {', '.join(ways)}")
        return "\n".join(lines) or "No layer has more than one way to run."


class Tuner:
    """Lets measurements decide where XLA's target rules apply, and which schedule a native kernel gets."""

    def __init__(
        self, cache: str | os.PathLike[str] | bool, sizes: Mapping[str, int], build: Callable[[Graph], Any]
    ) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.path = home / "nnkit" / "tuning.json" if isinstance(cache, bool) else as_path(cache)
        self.sizes, self.build = sizes, build
        self.machine = f"{platform.node()}, {os.cpu_count()} cores, jaxlib {version('jaxlib')}"
        self.known = read_cache(self.path).get(self.machine, {})
        self.trials: dict[str, Race] = {}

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

    def reschedule(self, stage: Any) -> None:
        """Give each kernel of a native stage the fastest of the schedules that are worth trying."""
        from nnkit.backends.native import search

        sizes = {name: self.sizes.get(name, GUESSED_SIZE) for name in stage.context.graph.mentioned_symbols}
        if broken(stage.context.graph.raw_constraints, sizes):  # guessed sizes from data may not go together
            return
        for index, kernel in enumerate(stage.kernels):
            if (
                len(kernel.schedules) == 1
                and len(ways := search.candidates(kernel.schedule, stage.target)) > 1
            ):
                trial = self._race(
                    _description(kernel, sizes),
                    list(ways),
                    lambda way, kernel=kernel, ways=ways: search.alone(
                        kernel, ways[way], stage.context, sizes
                    ),  # type: ignore[misc]
                )
                stage.reschedule(index, ways[trial.winner])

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

    def _trial(self, node: Node, methods: Sequence[Rule]) -> Race:
        alone = self._alone(node)
        attrs = (f"{key}={attribute_text(value)}" for key, value in sorted(alone.nodes[0].attrs.items()))
        layer = f"{node.op}({', '.join([*(str(v.type) for v in alone.nodes[0].inputs), *attrs])})"
        if layer in self.trials:
            return self.trials[layer]
        ways, feeds = _ways(alone, methods), generate(alone)
        return self._race(layer, list(ways), lambda way: partial(self.build(ways[way]).run, feeds))

    def _race(self, layer: str, ways: Sequence[str], prepare: Callable[[str], Callable[[], object]]) -> Race:
        if layer not in self.trials:
            saved = self.known.get(layer, {})
            if not saved.keys() >= set(ways):
                self.known.pop(layer, None)
                saved = _measured({way: prepare(way) for way in ways}) if len(ways) > 1 else {ways[0]: 0.0}
            self.trials[layer] = Race(layer, {way: saved[way] for way in ways})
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


def _measured(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The ways take turns, so that a slow moment of the machine hits all alike."""
    times: dict[str, list[float]] = {way: [] for way in runs}
    for _ in range(1 + _ROUNDS):
        for way, run in runs.items():
            started = time.perf_counter()
            run()
            times[way].append(time.perf_counter() - started)
    return {way: statistics.median(seconds[1:]) for way, seconds in times.items()}


def _description(kernel: Any, sizes: Mapping[str, int]) -> str:
    """For people, and then a digest of all that its time depends on."""
    main = next(node for node in kernel.nodes if node.name == kernel.name)
    types = (Type(v.dtype, tuple(evaluate(size, sizes) for size in v.shape)) for v in main.inputs[:2])
    facts = f"{kernel.loops} {kernel.backend.cpu} {kernel.backend.threads} {sorted(sizes.items())}"
    digest = hashlib.sha256(facts.encode()).hexdigest()[:8]
    return f"{' + '.join(node.op for node in kernel.nodes)}({', '.join(map(str, types))}) #{digest}"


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
