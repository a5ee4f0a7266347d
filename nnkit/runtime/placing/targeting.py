"""Each backend's own rewrites, made only to the nodes that were placed on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from nnkit.backends.numpy import with_subgraphs
from nnkit.ir import Graph, Node
from nnkit.passes import Bounds, Rule, Veto, run_rules
from nnkit.runtime.placing.placement import Candidates, Placement


def retarget(
    graph: Graph,
    placed: Mapping[str, Placement],
    rules: Mapping[str, Sequence[Rule]],
    veto: Veto | None = None,
) -> tuple[Graph, dict[str, Placement]]:
    """The rewritten graph, and for each of its nodes the placement of the node that it comes from."""
    owners = {inner.name: placed[node.name] for node in graph.nodes for inner in with_subgraphs(node)}
    owners.update(placed)  # a body may use a name of the outer graph again
    used = dict.fromkeys(placement.backend for placement in placed.values())
    for backend in used:
        if rules[backend]:
            graph = run_rules(graph, rules[backend], bounds=_within(backend, owners, veto))
    return graph, owners


def settle(graph: Graph, owners: Mapping[str, Placement], candidates: Candidates) -> dict[str, Placement]:
    """New nodes run where the node that they replace would have, unless they have a pin of their own."""

    def settled(node: Node) -> Placement:
        owner = owners.get(node.name)
        inherits_pin = owner and owner.pinned and node.name not in candidates.pins.nodes
        if not inherits_pin and (pin := candidates.pinned(node)):
            return pin
        if owner is None or candidates.refusal(owner.backend, node):
            return candidates.first_able(node)
        return owner if owner.node == node.name else dataclasses.replace(owner, node=node.name, costs={})

    def with_remark(node: Node, placement: Placement) -> Placement:
        context = candidates.contexts[placement.backend]
        remark = context.backend.remark(node, context)
        return dataclasses.replace(placement, reason=f"{placement.reason}; {remark}") if remark else placement

    return {node.name: with_remark(node, settled(node)) for node in graph.nodes}


def _within(backend: str, owners: dict[str, Placement], veto: Veto | None) -> Bounds:
    def is_ours(node: Node) -> bool:
        return node.name not in owners or owners[node.name].backend == backend

    def judge(root: Node, leaving: Sequence[Node], coming: Sequence[Node]) -> str | None:
        for node in leaving:
            # Two backends' changes of layout may cancel at their border.
            if not is_ours(node) and (node.op != "transpose" or owners[node.name].pinned):
                return f"{node.name!r} runs on {owners[node.name].backend}"
        objection = veto(root, leaving, coming) if veto else None
        if not objection and root.name in owners:
            owners.update(dict.fromkeys((node.name for node in coming), owners[root.name]))
        return objection

    return Bounds(judge, is_ours)
