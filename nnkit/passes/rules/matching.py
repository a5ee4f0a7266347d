"""Questions that many rules ask of constants and of a value's surroundings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from nnkit.ir import OPS, Array, Node, Trait, Value, is_float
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
    six_digits = 5e-6 if like.dtype.itemsize <= 4 else 0
    return math.isclose(number, wanted, rel_tol=max(2 * float(ml_dtypes.finfo(like.dtype).eps), six_digits))


def is_core(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].core


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result comes from the same place in the inputs, once they broadcast."""
    return is_core(node) and Trait.ELEMENTWISE in OPS[node.op].traits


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


def read_by(graph: Neighbourhood, value: Value, op: str) -> list[Node]:
    """The value's readers of one op, without any whose shapes are not known."""
    return [node for node in graph.consumers(value) if node.op == op and node.output.shape is not None]


def is_per_channel(value: Value, x: Value, axis: int) -> bool:
    """Whether a value that broadcasts against `x` varies along `axis` alone."""
    shape = (1,) * (x.rank - value.rank) + value.shape
    return len(shape) == x.rank and all(
        n == 1 or (i == axis and n == x.shape[i]) for i, n in enumerate(shape)
    )


def per_channel(constant: Value, x: Value, axis: int) -> Array | Declined:
    """A constant that broadcasts against `x`, as a float64 vector with a number for each index of `axis`."""
    if not is_per_channel(constant, x, axis) or not isinstance(x.shape[axis], int):
        return Declined(f"{constant!r} is not one number per channel of {x!r}")
    return np.broadcast_to(constant.data.reshape(-1), x.shape[axis]).astype(np.float64)


def freed_bytes(graph: Neighbourhood, *values: Value) -> int:
    """The size of those constants that go when one reader of each does."""
    return sum(value.data.nbytes for value in set(values) if value.is_constant and graph.uses(value) == 1)


def is_nan_guard(graph: Neighbourhood, node: Node) -> bool:
    """Whether a node is `where(x == x, x, 0)`."""
    if node.op != "where" or uniform(node.inputs[2]) != 0 or node.inputs[1].shape != node.output.shape:
        return False
    test, x = graph.producer(node.inputs[0]), node.inputs[1]
    return test is not None and test.op == "equal" and test.inputs == (x, x)
