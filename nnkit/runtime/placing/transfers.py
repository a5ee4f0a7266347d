"""Copies between backends, as nodes of the graph."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnkit.backends import Backend, Call, Context
from nnkit.backends.function import detached
from nnkit.ir import Graph, Names, Node, Step, Value, annotation
from nnkit.runtime.placing.placement import Placement


@annotation
@dataclass(frozen=True)
class Transfer:
    """Marks an `identity` node that copies a value from one backend's memory to another's."""

    source: str
    target: str


def insert_transfers(
    graph: Graph, placed: Mapping[str, Placement], contexts: Mapping[str, Context]
) -> tuple[Graph, dict[str, Placement]]:
    """One copy per value and memory that reads it. Backends that share a memory need none.

    Constants need none either, since each backend has its own. A call uploads inputs and downloads outputs.
    """
    placed = dict(placed)
    memories = {name: context.backend.memory for name, context in contexts.items()}
    if len({memories[placement.backend] for placement in placed.values()}) < 2:
        return graph, placed
    started, names = time.perf_counter(), Names([*graph.values, *placed])
    copies: dict[tuple[str, str], Value] = {}
    nodes = []

    def arrived(value: Value, reader: Node) -> Value:
        writer, target = graph.producer(value), placed[reader.name].backend
        if writer is None or memories[source := placed[writer.name].backend] == memories[target]:
            return value
        key = value.name, memories[target]
        if key not in copies:
            name = names.fresh(f"{value.name}/to_{target}")
            copies[key], note = value.renamed(name), Transfer(source, target)
            nodes.append(
                Node(name, "identity", (value,), (copies[key],), {}, reader.scope, annotations=(note,))
            )
            placed[name] = Placement(name, target, f"a copy from {source}")
        return copies[key]

    for node in graph.nodes:
        inputs = tuple(arrived(value, node) for value in node.inputs)
        nodes.append(node if inputs == node.inputs else node.rewired(inputs, node.outputs))
    copied = dataclasses.replace(graph, nodes=tuple(nodes))
    step = Step("insert_transfers", time.perf_counter() - started, lambda: graph, lambda: copied)
    return dataclasses.replace(copied, history=graph.history.extended([step])), placed


class CopyRunner:
    """Every copy goes by way of the host."""

    def __init__(self, value: Value, source: Backend, target: Backend) -> None:
        self.name, self.source, self.target = value.name, source, target

    def __call__(self, tensors: Sequence[Any], call: Call) -> Sequence[Any]:
        array, slot = self.source.download(tensors[0]), call.slots.get(self.name)
        return [self.target.upload(detached(array) if slot is None else array, slot)]
