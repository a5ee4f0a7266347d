"""The rewrite engine: runs rules until none applies, and keeps the history."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from nnkit.errors import GraphError, InputError, RuleError, suggest
from nnkit.ir import OPS, Builder, Graph, Late, Node, Rewrite, Step, Value, find_op, is_late, map_leaves
from nnkit.ir.ambient import contained
from nnkit.ir.editor import Edit, Editor
from nnkit.ir.history import Log
from nnkit.passes.neighbourhood import Allowance, Neighbourhood
from nnkit.passes.rule import USER, Declined, Rule
from nnkit.passes.splice import Splice, heirs
from nnkit.stopping import stop_if_asked

STRATEGIES = ("saturate", "restart")
_MOST_VISITS = 40
_LONGEST_STEM = 200  # new nodes are named after old ones, and a long chain must not make names grow with it


Veto: TypeAlias = Callable[[Node, Sequence[Node], Sequence[Node]], str | None]
"""Given a rewrite's root, the nodes that would leave and those that would come: an objection, or None.

After None the edit is made, so a veto may take note of it.
"""


class Bounds(NamedTuple):
    """What keeps rules away from some nodes, such as those that are pinned or on another backend."""

    veto: Veto | None = None
    admits: Callable[[Node], bool] = lambda root: True


_UNBOUNDED = Bounds()


@contained
def run_rules(
    graph: Graph, rules: Sequence[Rule], strategy: str = "saturate", bounds: Bounds = _UNBOUNDED
) -> Graph:
    """`saturate` repeats the whole list while anything changes; `restart` goes back to its start at once."""
    if strategy not in STRATEGIES:
        raise InputError(f"There is no strategy {strategy!r}. {suggest(strategy, STRATEGIES)}")
    _check_ops(graph, rules)
    builder = Builder(graph.name)
    builder.facts = graph.facts()
    builder.reserve_names(graph)
    return _Rewriter(graph, rules, strategy, bounds, builder, Allowance()).run()


class _Rewriter:
    """One run on one graph. Each rule has a list of the nodes that it has yet to see, which edits refill."""

    def __init__(
        self,
        graph: Graph,
        rules: Sequence[Rule],
        strategy: str,
        bounds: Bounds,
        builder: Builder,
        allowance: Allowance,
    ) -> None:
        self.rules, self.strategy, self.bounds, self.builder = rules, strategy, bounds, builder
        builder.facts.learning = False  # a rewrite may not demand more of the inputs
        self.editor = Editor(graph)
        self.neighbourhood = Neighbourhood(self.editor, allowance)
        self.log = Log(graph)
        self.steps: list[Step] = []
        self.declined: defaultdict[str, dict[str, str]] = defaultdict(dict)  # node, rule, reason
        self.waiting: list[list[str]] = [[] for _ in rules]
        # By op, and whether the node has shapes: the waiting lists that it joins.
        self.audiences: dict[tuple[str, bool], list[list[str]]] = {}
        self.visits: Counter[tuple[Value, ...]] = Counter()
        self.broken = {problem.node for problem in graph.problems}
        self._offer(graph.nodes)

    def run(self) -> Graph:
        with self.builder:
            self._rewrite_subgraphs()
            while any(self.waiting):
                for index in range(len(self.rules)):
                    if self.waiting[index] and self._run_pass(index) and self.strategy == "restart":
                        break
        history = self.log.start.history.extended(self.steps, dict(self.declined))
        return dataclasses.replace(self._frozen(), history=history)

    def _offer(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.declined.setdefault(node.name, {})
            shaped = node.name not in self.broken and _has_shapes(node)
            if (node.op, shaped) not in self.audiences:
                self.audiences[node.op, shaped] = [
                    waiting
                    for rule, waiting in zip(self.rules, self.waiting, strict=True)
                    if not rule.ops or (node.op in rule.ops and (shaped or rule.family == USER))
                ]
            for waiting in self.audiences[node.op, shaped]:
                waiting.append(node.name)

    def _run_pass(self, index: int) -> bool:
        """Show one rule its waiting nodes, from the inputs down. True if it changed the graph."""
        rule, waiting, editor = self.rules[index], self.waiting[index], self.editor
        started, first = time.perf_counter(), len(self.log.rewrites)
        while waiting:
            names = sorted(dict.fromkeys(waiting), key=editor.position.__getitem__)
            waiting.clear()
            for name in names:
                node = editor.nodes.get(name)  # it may be gone, or its name may have passed to another op
                if node and (not rule.ops or node.op in rule.ops) and self.bounds.admits(node):
                    self.neighbourhood.asker = index, name
                    self._try(rule, node)
            self._wake()
        return self._close_step(rule.name, started, first)

    def _try(self, rule: Rule, node: Node) -> None:
        stop_if_asked()
        started, builder = time.perf_counter(), self.builder
        builder.nodes = []
        builder.stem = node.name[:_LONGEST_STEM]
        builder.scope, builder.annotations = node.scope, node.annotations
        try:
            answer = rule.function(self.neighbourhood, node)
        except Late:
            answer = Declined("a shape or operand is known only at run time")
        except Exception as error:
            raise RuleError(
                f"Rule {rule.name!r} raised {type(error).__name__} at node {node.name!r} ({node.op}): "
                f"{error}\nThe graph is as it was. Fix the rule, or leave it out with skip=[{rule.name!r}]."
            ) from error
        if answer is None:
            if rule.family == USER:
                self.declined[node.name][rule.name] = "it returned None"
            return
        if type(answer) is not Declined:
            answer = Splice(self.editor, builder, rule, node).plan(answer)
        if type(answer) is Edit and (objection := self._objection(node, answer)):
            answer = Declined(objection)
        if type(answer) is Declined:
            self.declined[node.name][rule.name] = answer.reason
        else:
            self._commit(rule.name, node, answer, started)

    def _objection(self, root: Node, edit: Edit) -> str | None:
        """A node that only has its result renamed leaves and comes again, which is no matter for a veto."""
        if self.bounds.veto is None:
            return None
        staying = {node.name for node in edit.leaving} & {node.name for node in edit.coming}
        leaving, coming = (
            [n for n in nodes if n.name not in staying] for nodes in (edit.leaving, edit.coming)
        )
        return self.bounds.veto(root, leaving, coming)

    def _commit(self, rule: str, root: Node, edit: Edit, started: float) -> None:
        """Make an edit and log it."""
        before, after = edit.leaving, self.editor.apply(edit)
        if after:
            names, after = [node.name for node in after], heirs(before, after, root)
            self.editor.relabel(names, after)
            for node in after:
                self.declined[node.name] = {}  # those reasons were about its namesake
        seconds, index = time.perf_counter() - started, len(self.log.rewrites)
        self.log.rewrites.append(
            Rewrite(rule, root.name, tuple(before), tuple(after), edit.forwarded, seconds, self.log, index)
        )
        if len(after) >= len(before):
            self._catch_cycle(root)

    def _wake(self) -> None:
        """Offer the changed nodes to every rule, and again those whose rule asked about what changed."""
        changes = self.editor.take_changes()
        self._offer(changes.nodes)
        for index, name in self.neighbourhood.outdated(changes):
            self.waiting[index].append(name)

    def _close_step(self, name: str, started: float, first: int) -> bool:
        rewrites = self.log.rewrites[first:]
        if rewrites:
            before, after = (partial(self.log.graph_at, count) for count in (first, first + len(rewrites)))
            self.steps.append(Step(name, time.perf_counter() - started, before, after, rewrites))
        return bool(rewrites)

    def _catch_cycle(self, root: Node) -> None:
        """Rewrites that shrink the graph must end. The others may not come back to one place for ever."""
        start, rewrites = self.log.start, self.log.rewrites
        place = (*root.outputs, *(value for value in root.inputs if value in start))
        self.visits[place] += 1
        if self.visits[place] > _MOST_VISITS:
            recent = [
                r for r in rewrites if r.node == root.name or root.outputs in (n.outputs for n in r.before)
            ]
        elif len(rewrites) > 1000 + _MOST_VISITS * len(start.nodes):
            recent = rewrites
        else:
            return
        names = sorted({rewrite.rule for rewrite in recent[-_MOST_VISITS:]})
        what = "undo each other" if len(names) > 1 else "keeps rewriting its own result"
        suspect = next(
            (rule.name for rule in self.rules if rule.name in names and rule.family == USER), names[0]
        )
        raise RuleError(
            f"{' and '.join(map(repr, names))} {what} at node {root.name!r}, so the graph never settles. "
            f"Make a rule decline there, or leave one out with skip=[{suspect!r}]."
        )

    def _frozen(self) -> Graph:
        try:
            return self.editor.freeze()
        except GraphError as error:
            names = sorted(
                {r.rule for r in self.log.rewrites} & {r.name for r in self.rules if r.family == USER}
            )
            raise RuleError(
                f"Rule {' or '.join(map(repr, names))} builds a result from a value that comes after it. "
                f"The graph is as it was. {str(error).partition('. ')[0]}."
            ) from error

    def _rewrite_subgraphs(self) -> None:
        started, first = time.perf_counter(), len(self.log.rewrites)

        def rewritten(leaf: Any) -> Any:
            if not isinstance(leaf, Graph):
                return leaf
            builder = Builder(leaf.name, self.builder)
            for constraint in leaf.raw_constraints:
                builder.facts.assume(constraint)
            inner = _Rewriter(
                leaf, self.rules, self.strategy, self.bounds, builder, self.neighbourhood.allowance
            )
            result = inner.run()
            for name, reasons in inner.declined.items():
                self.declined.setdefault(name, reasons)
            return result if inner.steps else leaf

        for name in [node.name for node in self.log.start.nodes if node.subgraphs and not is_late(node)]:
            if node := self.editor.nodes.get(name):
                attrs = {key: map_leaves(attribute, rewritten) for key, attribute in node.attrs.items()}
                new = dataclasses.replace(node, attrs=attrs)
                if new.subgraphs != node.subgraphs:
                    self._commit(
                        "rewrite_subgraphs", node, self.editor.plan(name, [name], [new], {}), started
                    )
        self._wake()
        self._close_step("rewrite_subgraphs", started, first)


def _check_ops(graph: Graph, rules: Sequence[Rule]) -> None:
    """A misspelt op would leave its rule idle without a word."""
    for rule in rules:
        for op in rule.ops:
            if find_op(op) is None and all(node.op != op for node in graph.walk()):
                core = [name for name, known in OPS.items() if known.core]
                raise RuleError(
                    f"Rule {rule.name!r} is for {op!r}, which is no op. {suggest(op.lower(), core)}"
                )


def _has_shapes(node: Node) -> bool:
    """Built-in rules count on tensors with shapes, which a late or broken node may not have."""
    return not any(value.shape is None or value.sequence for value in node.inputs + node.outputs)
