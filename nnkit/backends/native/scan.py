"""A scan whose body is one stage. Between its steps nothing is copied or allocated: only addresses move."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.backends.context import Context
from nnkit.backends.native.addressing import FIRST_TENSOR
from nnkit.backends.native.stage import NativeStage, fitting, new_result
from nnkit.ir import Array, Graph, Names, Node, Value
from nnkit.shapes import evaluate
from nnkit.shapes.legal import broken


def whole_scan(node: Node, context: Context) -> Scan | None:
    if node.op != "scan":
        return None
    body, carried = node.attrs["body"], node.attrs["carried"]
    keeps_shapes = all(a.type == b.type for a, b in zip(body.inputs[:carried], body.outputs, strict=False))
    is_plain = all(v.shape is not None and not v.sequence for v in (*body.inputs, *body.outputs))
    return (
        Scan(node, context)
        if keeps_shapes and is_plain and all(map(context.backend.fuses, body.nodes))
        else None
    )


class Scan:
    def __init__(self, node: Node, context: Context) -> None:
        self.attrs, self.body = node.attrs, node.attrs["body"]
        # A body may return an input, or one value twice, and each result needs a place of its own.
        values, nodes = Names(self.body.values), Names(each.name for each in self.body.nodes)
        copies = tuple(
            Node(
                nodes.fresh(node.name),
                "identity",
                (value,),
                (Value.of(values.fresh(value.name), value.type),),
            )
            for value in self.body.outputs
        )
        piece = Graph(
            self.body.name, self.body.inputs, self.body.nodes + copies, tuple(c.output for c in copies)
        )
        self.stage = NativeStage(piece, context.for_body(self.body))

    def __call__(self, arrays: Sequence[Any], sizes: Mapping[str, int]) -> list[Array] | None:
        """None if there is nothing to run or something is wrong.

        Steered step by step, the op then says what.
        """
        carried, scanned = self.attrs["carried"], self.attrs["scanned"]
        length, inputs = evaluate(self.attrs["length"], sizes), self.body.inputs
        if (
            not length
            or not sizes.keys() >= set(self.stage.symbols)
            or broken(self.body.raw_constraints, sizes)
        ):
            return None
        workspace = self.stage.workspace(self.stage.plan(sizes))
        results = range(len(inputs), len(workspace.plan.shapes))
        in_rows = [*range(carried, carried + scanned), *results[carried:]]
        shapes = [
            (length, *shape) if at in in_rows else shape for at, shape in enumerate(workspace.plan.shapes)
        ]
        ends = list(map(fitting, inputs, arrays, shapes))
        ends[:carried] = [np.array(array) for array in ends[:carried]]
        ends += [
            new_result(shapes[at], value.dtype) for at, value in zip(results, self.body.outputs, strict=True)
        ]
        workspace.point_at(ends)
        addresses = workspace.addresses[FIRST_TENSOR:][: len(ends)]
        steps, swaps = np.zeros((2, len(ends)), np.int64)
        steps[in_rows] = [ends[at].nbytes // length for at in in_rows]
        if self.attrs["reverse"]:
            addresses += steps * (length - 1)
            steps = -steps
        for old, new in zip(range(carried), results, strict=False):  # what one step writes, the next reads
            swaps[[old, new]] = addresses[old] ^ addresses[new]
        for _ in range(length):
            workspace.run()
            addresses += steps
            addresses ^= swaps
        state = ends[len(inputs) :][:carried] if length % 2 else ends[:carried]
        return [*state, *ends[len(inputs) + carried :]] if self.stage.passed(workspace) else None
