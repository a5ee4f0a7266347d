"""The rewrite engine: runs rules until none applies, and keeps the history."""

from __future__ import annotations

import dataclasses
import heapq
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from nnkit.errors import InputError, RuleError, suggest
from nnkit.ir import Builder, Graph, Late, Node, Rewrite, Step, Value, is_late, map_leaves
from nnkit.ir.editor import Editor
from nnkit.ir.history import Log
from nnkit.ir.lowering import reserve_names
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import USER, Declined, Rule
from nnkit.shapes import Facts, same_shape

STRATEGIES = ("saturate", "restart")
_MOST_REWRITES_OF_A_VALUE = 40
_MOST_ORIGINS = 64


def run_rules(graph: Graph, rules: Sequence[Rule], strategy: str = "saturate") -> Graph:
    """`saturate` repeats the whole list while anything changes; `restart` goes back to its start at once."""
    if strategy not in STRATEGIES:
        raise InputError(f"There is no strategy {strategy!r}. {suggest(strategy, STRATEGIES)}")
    return _Engine(graph, rules, strategy, graph.facts()).run()


class _Engine:
    def __init__(self, graph: Graph, rules: Sequence[Rule], strategy: str, facts: Facts) -> None:
        self.rules, self.strategy = rules, strategy
        self.editor = Editor(graph)
        self.view = Neighbourhood(self.editor)
        self.builder = Builder(graph.name)
        self.builder.facts, facts.learning = facts, False  # a rewrite may not demand more of the inputs
        reserve_names(self.builder, graph)
        self.log = Log(graph)
        self.steps: list[Step] = []
        self.declined: dict[str, dict[str, str]] = {}
        self.waiting: list[set[str]] = [set() for _ in rules]  # per rule, the nodes that it has yet to see
        self.rules_for: dict[str, list[int]] = {}
        self.rewrites_of: Counter[str] = Counter()
        for node in graph.nodes:
            self._offer(node)

    def run(self) -> Graph:
        start = self.editor.graph
        with self.builder:
            self._rewrite_subgraphs()
            while any(self.waiting):
                for index in range(len(self.rules)):
                    if self.waiting[index] and self._run_pass(index) and self.strategy == "restart":
                        break
        return dataclasses.replace(
            self.editor.freeze(), history=start.history.extended(self.steps, self.declined)
        )

    def _offer(self, node: Node) -> None:
        if node.op not in self.rules_for:
            self.rules_for[node.op] = [i for i, r in enumerate(self.rules) if not r.ops or node.op in r.ops]
        self.declined.setdefault(node.name, {})
        # Built-in rules for an op count on its shapes, which a late or broken node does not have.
        unshaped = any(value.shape is None for value in (*node.inputs, *node.outputs))
        for index in self.rules_for[node.op]:
            if not (unshaped and self.rules[index].ops and self.rules[index].family != USER):
                self.waiting[index].add(node.name)

    def _run_pass(self, index: int) -> bool:
        """Show one rule its waiting nodes, from the inputs down. True if it changed the graph."""
        rule, waiting, editor = self.rules[index], self.waiting[index], self.editor
        started, first = time.perf_counter(), len(self.log.rewrites)
        queue: list[tuple[int, str]] = []
        queued: set[str] = set()
        while waiting or queue:
            for name in waiting - queued:
                heapq.heappush(queue, (editor.position[name], name))
            queued |= waiting
            waiting.clear()
            name = heapq.heappop(queue)[1]
            queued.remove(name)
            if name in editor.nodes:
                self.view.asker = index, name
                self._try(rule, editor.nodes[name])
        return self._close_step(rule.name, started, first)

    def _close_step(self, name: str, started: float, first: int) -> bool:
        rewrites = self.log.rewrites[first:]
        if rewrites:
            before, after = (
                partial(self.log.graph_at, first),
                partial(self.log.graph_at, len(self.log.rewrites)),
            )
            self.steps.append(Step(name, time.perf_counter() - started, before, after, rewrites))
        return bool(rewrites)

    def _try(self, rule: Rule, node: Node) -> None:
        started, builder = time.perf_counter(), self.builder
        builder.nodes = []
        builder.stem, builder.scope, builder.annotations = node.name, node.scope, node.annotations
        try:
            answer = rule.function(self.view, node)
        except Late:
            answer = Declined("a shape or operand is known only at run time")
        except Exception as error:
            raise RuleError(
                f"Rule {rule.name!r} raised {type(error).__name__} at node {node.name!r} ({node.op}): {error}\n"
                f"The graph is as it was. Fix the rule, or leave it out with skip=[{rule.name!r}]."
            ) from error
        if answer is None:
            if rule.family == USER:
                self.declined[node.name][rule.name] = "it returned None"
            return
        if type(answer) is not Declined:
            answer = self._apply(rule, node, _replacements(rule, node, answer), started)
        if answer is not None:
            self.declined[node.name][rule.name] = answer.reason

    def _apply(self, rule: Rule, root: Node, swaps: Mapping[Value, Value], started: float) -> Declined | None:
        """Put the new values in place of the old, under the old names."""
        editor, builder = self.editor, self.builder
        for old, new in swaps.items():
            if old.dtype != new.dtype or not (old.shape == new.shape or same_shape(old.shape, new.shape)):
                if rule.family != USER and old.dtype == new.dtype:
                    return Declined(f"the new shape {new.type} cannot be shown to equal {old.type}")
                raise RuleError(
                    f"Rule {rule.name!r} at node {root.name!r} replaces {old!r} with a value of type {new.type}. "
                    "The graph is as it was. Return a value of the same dtype and shape, or decline."
                )
        made = {value.name for node in builder.nodes for value in node.outputs}
        renamed: dict[str, Value] = {}
        forwarded: dict[str, Value] = {}
        replaced = {editor.writer[old.name]: None for old in swaps}
        for old, new in swaps.items():
            if new.is_constant:
                keeps_name = old.name in editor.outputs or new.name not in editor.readers
                forwarded[old.name] = (
                    dataclasses.replace(new, name=old.name, annotations=old.annotations)
                    if keeps_name
                    else new
                )
            elif new.name in made and new.name not in renamed:
                renamed[new.name] = old
            elif old.name not in editor.outputs:
                forwarded[old.name] = renamed.get(new.name, new)
            elif (writer := self._renamable_writer(new, forwarded)) and writer.name not in replaced:
                # An output keeps its name, so the node that it now comes from takes that name.
                builder.add(
                    writer.rewired(writer.inputs, tuple(old if v == new else v for v in writer.outputs))
                )
                replaced[writer.name], forwarded[new.name] = None, old
            elif root.op == "identity" and root.inputs[0] == new:
                return Declined(f"the output {old.name!r} needs a node to give it its name")
            else:
                renamed[builder.emit("identity", new).name] = old
        for name in replaced:  # of a node that goes, only what nothing reads may be left unanswered
            for value in editor.nodes[name].outputs:
                answered = (
                    value in swaps
                    or value.name in forwarded
                    or name not in map(editor.writer.get, map(str, swaps))
                )
                if not answered and self.view.uses(value):
                    raise RuleError(
                        f"Rule {rule.name!r} gives nothing for {value.name!r}, which is still read."
                    )
            if editor.nodes[name].defines and not any(
                n.defines == editor.nodes[name].defines for n in builder.nodes
            ):
                return Declined(f"{name!r} finds a size that other nodes may use")
        if any(v in swaps for node in builder.nodes for v in node.inputs):
            raise RuleError(
                f"Rule {rule.name!r} at node {root.name!r} builds its result from the very value that it replaces. "
                "Start from the node's inputs, with node.replace(...) for a copy of the node."
            )
        heir = next((new for new, old in renamed.items() if old in root.outputs), "")
        builder.rename(0, renamed, root.name, heir)
        self._commit(rule.name, root, list(replaced), builder.nodes, forwarded, started)
        return None

    def _renamable_writer(self, value: Value, forwarded: Mapping[str, Value]) -> Node | None:
        free = value.name not in self.editor.outputs and value.name not in forwarded
        return self.view.producer(value) if free and not self.builder.nodes else None

    def _commit(
        self, rule: str, root: Node, replaced: list[str], added: list[Node], forwarded: Any, started: float
    ) -> None:
        editor = self.editor
        before, after = editor.edit(root.name, replaced, added, forwarded)
        if after:
            origins = tuple(dict.fromkeys(origin for node in before for origin in node.origins))[
                -_MOST_ORIGINS:
            ]
            after = [dataclasses.replace(node, origins=origins) for node in after]
            for node in after:
                editor.relabel(node)
        seconds, index = time.perf_counter() - started, len(self.log.rewrites)
        self.log.rewrites.append(
            Rewrite(rule, root.name, tuple(before), tuple(after), forwarded, seconds, self.log, index)
        )
        self._wake()
        if len(after) >= len(before):
            self._catch_cycle(root)

    def _wake(self) -> None:
        """Offer the changed nodes to every rule, and again those whose rule asked about what changed."""
        editor, view = self.editor, self.view
        for node in editor.changed_nodes:
            self._offer(node)
        for keys, watchers in (
            (editor.changed_writers, view.writer_watchers),
            (editor.changed_readers, view.reader_watchers),
        ):
            for key in keys:
                for index, name in watchers.pop(key, ()):
                    self.waiting[index].add(name)
        editor.clear_changes()

    def _catch_cycle(self, root: Node) -> None:
        self.rewrites_of[root.output.name] += 1
        runaway = len(self.log.rewrites) > 1000 + 100 * len(self.log.start.nodes)
        if runaway or self.rewrites_of[root.output.name] > _MOST_REWRITES_OF_A_VALUE:
            recent = [
                r for r in self.log.rewrites if runaway or any(root.output in n.outputs for n in r.before)
            ]
            names = sorted({rewrite.rule for rewrite in recent[-20:]})
            what = "undo each other" if len(names) > 1 else "keeps rewriting its own result"
            raise RuleError(
                f"{' and '.join(map(repr, names))} {what} at node {root.name!r}, so the graph never settles. "
                f"Make a rule decline there, or leave one out with skip=[{names[0]!r}]."
            )

    def _rewrite_subgraphs(self) -> None:
        started, first = time.perf_counter(), len(self.log.rewrites)

        def rewritten(leaf: Any) -> Any:
            if not isinstance(leaf, Graph):
                return leaf
            facts = self.builder.facts.nested()
            for constraint in leaf.requirements:
                facts.assume(constraint)
            inner = _Engine(leaf, self.rules, self.strategy, facts)
            inner.builder.value_names, inner.builder.node_names = (
                self.builder.value_names,
                self.builder.node_names,
            )
            result = inner.run()
            return result if inner.steps else leaf

        for node in [node for node in self.editor.nodes.values() if node.subgraphs and not is_late(node)]:
            new = dataclasses.replace(
                node, attrs={k: map_leaves(v, rewritten) for k, v in node.attrs.items()}
            )
            if new.subgraphs != node.subgraphs and node.name in self.editor.nodes:
                self._commit("rewrite_subgraphs", node, [node.name], [new], {}, started)
        self._close_step("rewrite_subgraphs", started, first)


def _replacements(rule: Rule, node: Node, answer: Any) -> Mapping[Value, Value]:
    if isinstance(answer, Value):
        answer = (answer,)
    if isinstance(answer, tuple | list) and len(answer) == len(node.outputs):
        answer = dict(zip(node.outputs, answer, strict=True))
    if isinstance(answer, dict) and all(type(v) is Value for pair in answer.items() for v in pair):
        return answer
    raise RuleError(
        f"Rule {rule.name!r} returned {answer!r} for node {node.name!r}, which has {len(node.outputs)} outputs. "
        "Return one value for each, or nk.Declined(reason)."
    )
