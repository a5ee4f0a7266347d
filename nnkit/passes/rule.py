"""What a rewrite rule is, and the registry of rules by name and family."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from nnkit.drawable import Drawable
from nnkit.errors import InputError
from nnkit.ir import Value


class Declined:
    """What a rule returns to leave a node alone. `history.why_not` shows the reason."""

    __slots__ = ("reason",)

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Declined({self.reason!r})"


Answer: TypeAlias = Value | Sequence[Value] | Mapping[Value, Value] | Declined | None


@dataclass(frozen=True, eq=False, repr=False)
class Rule(Drawable):
    """`function(graph, node)` returns what stands for the node's outputs, or says why it declines.

    It may return a value, one value per output, a mapping from any old values to new ones, or
    `Declined`. None declines without a word, for a rule that looks at every node. `example` is a small
    graph, in the text form, on which the rule fires.
    """

    name: str
    ops: tuple[str, ...]  # the root ops; none means every op
    function: Callable[..., Any]
    family: str
    description: str
    example: str = ""

    def __call__(self, graph: Any, node: Any) -> Any:
        return self.function(graph, node)

    def __repr__(self) -> str:
        return f"<Rule {self.name} on {', '.join(self.ops) or 'every op'}: {self.description}>"


RULES: dict[str, Rule] = {}
USER = "user"


def rule(*ops: str, family: str = USER, example: str = "") -> Callable[[Callable[..., Any]], Rule]:
    """Turn `function(graph, node)` into a rewrite rule for nodes of these ops.

    The docstring's first line describes it. Defining a rule of the same name again replaces it.
    """

    if not all(isinstance(op, str) for op in ops):
        raise InputError(
            'Name the ops that a rule looks at: @nk.rule("add", "sub"), or @nk.rule() for every op.'
        )

    def define(function: Callable[..., Any]) -> Rule:
        description = (inspect.getdoc(function) or "").partition("\n")[0]
        made = Rule(
            function.__name__, ops, function, family, description, in_full(function.__name__, example)
        )
        if family != USER or made.name not in RULES or RULES[made.name].family == USER:
            RULES[made.name] = made
        return made

    return define


def family(name: str) -> Callable[..., Callable[[Callable[..., Any]], Rule]]:
    """`rule`, for the rules of one family."""
    return partial(rule, family=name)


def in_full(name: str, example: str) -> str:
    """An example may be short: `(inputs) { a = ...; y = ... }` is a graph that returns its last value."""
    if not example.startswith("("):
        return inspect.cleandoc(example)
    inputs, _, body = example.partition("{")
    lines = [line.strip() for line in body.rpartition("}")[0].replace(";", "\n").splitlines() if line.strip()]
    if not lines[-1].startswith("return "):
        lines.append(f"return {lines[-1].partition(' =')[0]}")
    return "\n  ".join([f"graph {name}{inputs}{{", *lines]) + "\n}"
