"""A key that is equal for two pieces of graph only if they compute the same function of their arguments."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.ir import Graph, Op, Value, find_op, map_leaves


def structure(graph: Graph, weights: Sequence[Value], ops: Mapping[str, Op]) -> Hashable:
    """Names play no part. `weights` count by their types, and other constants by their contents."""
    arguments = (*graph.inputs, *weights)
    numbers = {value.name: number for number, value in enumerate(arguments)}

    def reference(value: Value) -> Hashable:
        return numbers[value.name] if value.name in numbers else leaf(value.data)

    def leaf(item: Any) -> Any:
        if isinstance(item, Graph):
            return structure(item, (), ops)
        if isinstance(item, np.ndarray):
            return item.dtype, item.shape, hashlib.blake2b(item.tobytes()).digest()
        if isinstance(item, float | complex):
            return type(item), repr(item)  # 0.0 equals -0.0, and NaN not even itself
        try:
            hash(item)
        except TypeError:
            return object()  # equal to nothing else
        return type(item), item

    steps = []
    for node in graph.nodes:
        attrs = tuple((key, map_leaves(attribute, leaf)) for key, attribute in node.attrs.items())
        reads, writes = tuple(map(reference, node.inputs)), tuple(value.type for value in node.outputs)
        steps.append((ops.get(node.op) or find_op(node.op), reads, attrs, writes))
        for value in node.outputs:
            numbers[value.name] = len(numbers)
    return tuple(value.type for value in arguments), tuple(steps), tuple(map(reference, graph.outputs))
