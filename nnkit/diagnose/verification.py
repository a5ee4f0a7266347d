"""`verify=`: checking that rewrites kept a graph's results, and naming the first that did not."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nnkit.diagnose.edge_cases import edge_feeds, ordinary_feeds
from nnkit.diagnose.probing import CANNOT_RUN, start
from nnkit.diagnose.reduction import reproduce
from nnkit.diagnose.trial import Trial
from nnkit.errors import InputError, RuleError
from nnkit.ir import Graph, Node, Rewrite, Value, in_order, raise_problems
from nnkit.ops.evaluate import Values


class VerificationError(RuleError):
    """A rewrite changed the result.

    `rule` is its rule's name and `rewrite` its entry in the history. `reproducer` is a graph of a few nodes
    that the rule gets wrong on `feeds`.
    """

    def __init__(self, message: str, rule: str, rewrite: Rewrite, reproducer: Graph, feeds: Values) -> None:
        super().__init__(message)
        self.rule, self.rewrite, self.reproducer, self.feeds = rule, rewrite, reproducer, feeds


def verify(before: Graph, after: Graph, feeds: Any = True) -> None:
    """Raise a VerificationError if `after`, which rules made of `before`, gives other results.

    `feeds` is a dict of inputs, a list of them, or True to make some up.
    """
    raise_problems(before)
    rewrites = after.history.rewrites[len(before.history.rewrites) :]
    chosen = feeds if isinstance(feeds, list | tuple) else [feeds]
    if not chosen:
        raise InputError("verify= has no feeds, so it would check nothing. Give some, or True.")
    for given in ordinary_feeds(before) if feeds is True else chosen:
        try:
            trial = Trial(before.nodes, before.outputs, *start(before, given))
        except InputError as error:
            hint = "\nThese inputs were made up. Give your own, with verify={name: array}." * (feeds is True)
            raise InputError(f"Cannot verify {before.name!r}: {error}{hint}") from None
        if not trial.agrees(after.nodes, after.outputs):
            _check_sum(trial, after, rewrites, *_check_each(trial, rewrites))
    for given in edge_feeds(before) if feeds is True and rewrites else ():
        try:
            trial = Trial(before.nodes, before.outputs, *start(before, given))
        except CANNOT_RUN:  # the model does not take these, so there is no result to keep
            continue
        # At a tie, harmless rounding can tip a later node. So only a rewrite that is wrong by itself counts.
        if not trial.agrees(after.nodes, after.outputs):
            _check_each(trial, rewrites)


def _check_each(trial: Trial, rewrites: Sequence[Rewrite]) -> tuple[Values, dict[str, int]]:
    """Raise for the first rewrite that is wrong by itself. Returns all values and sizes on the way."""
    values, sizes = dict(trial.values), dict(trial.sizes)
    _add_constants(values, trial.nodes, trial.ends)
    for rewrite in rewrites:
        _add_constants(values, rewrite.after, rewrite.forwarded.values())
        if changed := _replay(rewrite, values, sizes):
            raise _blame(rewrite, changed, values, sizes)
    return values, sizes


def _check_sum(
    trial: Trial, after: Graph, rewrites: Sequence[Rewrite], values: Values, sizes: dict[str, int]
) -> None:
    """Raise for the rewrite at which small errors add up to more than rounding does, if they do."""

    def is_wrong(graph: Graph) -> bool:
        return bool(trial.changes(graph.nodes, graph.outputs))

    if not is_wrong(after):
        return
    index = bisect.bisect_left(rewrites, True, key=lambda rewrite: is_wrong(rewrite.graph_after))
    if index == len(rewrites):
        raise RuleError(f"{after.name!r} gives other results, but no rewrite in its history is the cause.")
    culprit = rewrites[index]
    worst = max(trial.changes(culprit.graph_after.nodes, culprit.graph_after.outputs).values())
    raise _blame(culprit, dict.fromkeys(_replacements(culprit), worst), values, sizes)


def _add_constants(values: Values, nodes: Sequence[Node], others: Iterable[Value]) -> None:
    """A rewrite may replace a constant, and then records only its name."""
    for value in (*others, *(value for node in nodes for value in node.inputs)):
        if value.is_constant:
            values.setdefault(value.name, value.data)


def _replay(rewrite: Rewrite, values: Values, sizes: dict[str, int]) -> dict[Value, float]:
    """The values that one rewrite changes when both its sides get equal inputs. New values join `values`.

    This costs a few runs of the model for all rewrites together, and an error that a model amplifies
    further down cannot mislead it.
    """
    swaps, added = _replacements(rewrite), _ordered(rewrite.after)
    if not swaps:
        return {}
    trial = Trial(_ordered(rewrite.before, list(swaps)), list(swaps), values, sizes)
    changed = trial.changes(added, list(swaps.values()))
    for name, array in trial.last.items():
        values.setdefault(name, array)
    return changed


def _replacements(rewrite: Rewrite) -> dict[Value, Value]:
    """Each old value that is still read, with what now stands for it."""
    new = {value.name: value for node in rewrite.after for value in node.outputs} | dict(rewrite.forwarded)
    old = {value.name for node in rewrite.before for value in node.outputs}
    names = [name for name in new if name in old or name in rewrite.forwarded]
    return {Value.of(name, new[name].type): new[name] for name in names}


def _ordered(nodes: Sequence[Node], ends: Sequence[Value] | None = None) -> Sequence[Node]:
    writers = {value.name: node for node in nodes for value in node.outputs}
    roots = nodes if ends is None else [writers[v.name] for v in ends if v.name in writers]
    return in_order(roots, lambda node: [writers[v.name] for v in node.inputs if v.name in writers])


def _blame(
    rewrite: Rewrite, changed: Mapping[Value, float], values: Values, sizes: dict[str, int]
) -> VerificationError:
    rule, reproducer, feeds = reproduce(rewrite, list(changed), values, sizes)
    value, error = max(changed.items(), key=lambda item: item[1])
    how = f"by {error:.2g} of an element's size"
    if math.isinf(error):
        how = "in its NaNs, its infinities or its shape, or can no longer be computed"
    count = f"{len(reproducer.nodes)} node{'s' * (len(reproducer.nodes) > 1)}"
    message = (
        f"Rule {rule!r} changed the result at node {rewrite.node!r}: {value.name!r} differs {how}.\n"
        f"  The rewrite: {rewrite!r}\n"
        f"  This error's .reproducer ({count}) shows it on .feeds, and nk.save can write it.\n"
        f"Fix the rule, or leave it out with skip=[{rule!r}]."
    )
    return VerificationError(message, rule, rewrite, reproducer, feeds)
