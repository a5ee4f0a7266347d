"""Keeping a rule away from some nodes: those that are pinned, or that belong to another backend."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from nnkit.ir import Node, Value, current_builder
from nnkit.passes import Declined, Neighbourhood, Rule

Judge: TypeAlias = Callable[[Node, Sequence[Node], Sequence[Node]], str | None]
"""Given a rewrite's root, the nodes that would go and those that would come: an objection, or None."""


def fenced(rule: Rule, judge: Judge, admits: Callable[[Node], bool] = lambda node: True) -> Rule:
    """The same rule, tried only on the roots that `admits` lets in, and declining where `judge` objects."""

    def function(graph: Neighbourhood, root: Node) -> Any:
        answer = rule.function(graph, root) if admits(root) else None
        if answer is None or isinstance(answer, Declined):
            return answer
        added = current_builder().nodes
        objection = judge(root, _taken(graph, root, answer, added), added)
        return Declined(objection) if objection else answer

    return dataclasses.replace(rule, function=function)


def _taken(graph: Neighbourhood, root: Node, answer: Any, added: Sequence[Node]) -> list[Node]:
    """The nodes that a rewrite replaces, and those that nothing would read afterwards."""
    swaps = answer if isinstance(answer, dict) else {}
    results = swaps.values() if swaps else answer if isinstance(answer, tuple | list) else [answer]
    kept = {value for node in added for value in node.inputs}.union(v for v in results if type(v) is Value)
    taken = dict.fromkeys([root, *filter(None, map(graph.producer, swaps))])
    waiting, lost_readers = list(taken), Counter[Value]()
    while waiting:
        for value in set(waiting.pop().inputs):
            lost_readers[value] += 1
            node = graph.producer(value)
            if node is None or node in taken:
                continue
            if all(v not in kept and lost_readers[v] == graph.uses(v) for v in node.outputs):
                taken[node] = None
                waiting.append(node)
    return list(taken)
