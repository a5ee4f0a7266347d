"""Named lists of rules, and choosing among them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from nnkit.errors import InputError, suggest
from nnkit.ir import Graph
from nnkit.passes import rules  # noqa: F401 - registers the built-in rules
from nnkit.passes.engine import run_rules
from nnkit.passes.rule import RULES, Rule

Choice: TypeAlias = "str | Rule | Iterable[str | Rule]"

_BASIC = ("cleanup", "folding", "no_ops")
# Recognition comes before the families that would take a pattern's constants into a layer.
_DEFAULT = (
    *_BASIC, "chains", "indexing", "algebra", "activations", "norms", "attention", "layout", "affine", "fusion",
    "quantization", "constant_chains", "late_scale", "activation_fusion", "last", "sharing",
)  # fmt: skip

PRESETS: dict[str, tuple[str, ...]] = {
    "none": (),
    "basic": _BASIC,
    "default": _DEFAULT,
    "fast": (*_DEFAULT, "fast_math"),
    "float": ("unquantize", *_DEFAULT),
}
"""Each preset's families, in the order in which they run."""


def select(passes: Choice | None = None, skip: Choice = ()) -> list[Rule]:
    """The rules that some presets, families, rule names and rules stand for, each once and in order."""
    skipped = {rule.name for rule in _expand(skip or ())}
    chosen = dict.fromkeys(_expand("default" if passes is None else passes))
    return [rule for rule in chosen if rule.name not in skipped]


def optimize(
    graph: Graph, passes: Choice | None = None, skip: Choice = (), strategy: str = "saturate"
) -> Graph:
    return run_rules(graph, select(passes, skip), strategy)


def _expand(choice: Choice) -> list[Rule]:
    if isinstance(choice, Rule):
        return [choice]
    if isinstance(choice, str):
        return _named(choice)
    if not isinstance(choice, Iterable):
        raise InputError(f"{choice!r} is not a rule. Give a name, or a function decorated with @nk.rule.")
    return [rule for item in choice for rule in _expand(item)]


def _named(name: str) -> list[Rule]:
    if name in PRESETS:
        return _expand(PRESETS[name])
    if name in RULES:
        return [RULES[name]]
    family = [rule for rule in RULES.values() if rule.family == name]
    if not family:
        names = dict.fromkeys([*PRESETS, *(rule.family for rule in RULES.values()), *RULES])
        raise InputError(f"There is no preset, family or rule {name!r}. {suggest(name, names)}")
    return family
