"""Questions that many rules ask of constants and of a value's surroundings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from nnkit.ir import Array, Node, Value, is_float
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Declined


def uniform(value: Value) -> Any:
    """The one number that fills a constant, or None."""
    data = value.data
    if data is None or not data.size or data.dtype.kind in "cOSU":
        return None
    first = data.flat[0]
    if data.size > 1 and (first != data.flat[-1] or (data != first).any()):
        return None
    if first == 0 and data.size > 1 and is_float(data.dtype) and np.ptp(np.signbit(data).view(np.uint8)):
        return None
    return float(first) if is_float(data.dtype) else first.item()


def is_close(number: float | None, wanted: float, like: Value) -> bool:
    """Whether a number is `wanted`, as nearly as exporters write it in the dtype of `like`."""
    if number is None or not is_float(like.dtype):
        return number == wanted
    return math.isclose(number, wanted, rel_tol=4 * float(ml_dtypes.finfo(like.dtype).eps))


def both_ways(node: Node) -> Iterator[tuple[Value, Value]]:
    """The two operands of a node that commutes, in each order."""
    a, b = node.inputs
    yield a, b
    yield b, a


def with_constant(node: Node) -> tuple[Value, Value] | None:
    """A binary node's operands as (computed, constant). Only if it commutes may the constant come first."""
    a, b = node.inputs
    if b.is_constant and not a.is_constant:
        return a, b
    commutes = node.op in ("add", "mul", "maximum", "minimum", "and", "or", "xor", "equal")
    return (b, a) if commutes and a.is_constant and not b.is_constant else None


def made_by(graph: Neighbourhood, value: Value, *ops: str) -> Node | Declined:
    """The value's producer, if it is one of `ops`."""
    node = graph.producer(value)
    if node is None or node.op not in ops:
        return Declined(f"{value.name!r} does not come from {' or '.join(ops)}")
    if any(operand.shape is None for operand in node.inputs):
        return Declined(f"the shapes that {node.name!r} reads are known only at run time")
    return node


def made_only_for(graph: Neighbourhood, value: Value, *ops: str) -> Node | Declined:
    """Like `made_by`, if the producer would also go once the value's one reader does."""
    node = made_by(graph, value, *ops)
    if node and graph.is_output(value):
        return Declined(f"{value.name!r} is also an output of the graph")
    if node and graph.uses(value) > 1:
        return Declined(f"{value.name!r} is read by {graph.uses(value)} nodes, so it must stay")
    return node


def per_channel(constant: Value, x: Value, axis: int) -> Array | Declined:
    """A constant that broadcasts against `x`, as a vector with one number for each index of `axis`."""
    shape = (1,) * (x.rank - constant.rank) + constant.shape
    if len(shape) > x.rank or any(n != 1 and (i != axis or n != x.shape[i]) for i, n in enumerate(shape)):
        return Declined(f"{constant!r} is not one number per channel of {x!r}")
    return np.broadcast_to(constant.data.reshape(-1), x.shape[axis])


def freed_bytes(graph: Neighbourhood, *values: Value) -> int:
    """The size of those constants that go when one reader of each does."""
    return sum(value.data.nbytes for value in set(values) if value.is_constant and graph.uses(value) == 1)
