"""Running nodes so that every value can be looked at, and measuring how far two results are apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import ml_dtypes
import numpy as np

from nnkit.errors import NNKitError
from nnkit.ir import Array, DType, Graph, Node, Value, is_float
from nnkit.ops import Arrays, run_node
from nnkit.runtime.feeds import accept, input_sizes

SEED = 0
"""Every run draws from this seed, so that random ops give both sides the same numbers."""

CANNOT_RUN = (NNKitError, ArithmeticError, LookupError, TypeError, ValueError)
"""What kernels raise when they meet values that a wrong rewrite, or another graph, has made."""

Values = MutableMapping[str, Array]


def read(value: Value, values: Values) -> Array:
    return value.data if value.is_constant else values[value.name]


def run_nodes(
    nodes: Iterable[Node],
    values: Values,
    sizes: dict[str, int],
    alter: Callable[[Value, Array], Array] | None = None,
) -> None:
    """Run nodes on NumPy and add their results to `values`, after `alter` has had its say."""
    xp = Arrays(SEED)
    with np.errstate(all="ignore"):
        for node in nodes:
            results = run_node(xp, node, [read(value, values) for value in node.inputs], sizes)
            for value, array in zip(node.outputs, results, strict=True):
                values[value.name] = alter(value, array) if alter else array


def start(graph: Graph, feeds: Any) -> tuple[dict[str, Array], dict[str, int]]:
    """The inputs by name and the sizes that they give, once the feeds are found to fit."""
    arrays = accept(graph, feeds)
    return dict(zip(map(str, graph.inputs), arrays, strict=True)), input_sizes(graph, arrays)


def tolerance_for(dtype: DType) -> float:
    """The difference that rounding explains in most models."""
    if not is_float(dtype) and dtype.kind != "c":
        return 0.0
    return max(1e-4, 8 * float(ml_dtypes.finfo(dtype).eps))


def difference(expected: Array, found: Array) -> float:
    """The largest difference, as a share of the largest finite magnitude that was expected.

    It is infinite if the shapes differ, or if NaNs or infinities are not in the same places.
    """
    if isinstance(expected, list) or isinstance(found, list):
        alike = type(expected) is type(found) and len(expected) == len(found)
        return max(map(difference, expected, found), default=0.0) if alike else math.inf
    if expected.shape != found.shape:
        return math.inf
    if expected is found or np.array_equal(expected, found):
        return 0.0
    wide = np.result_type(*(np.float32 if x.dtype.itemsize < 4 else x.dtype for x in (expected, found)), "f")
    expected, found = expected.astype(wide, copy=False), found.astype(wide, copy=False)
    finite = np.isfinite(expected) & np.isfinite(found)
    if not finite.all():
        if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
            return math.inf
        expected, found = expected[finite], found[finite]
        if np.array_equal(expected, found):
            return 0.0
    with np.errstate(over="ignore"):
        gap = float(np.abs(expected - found).max()) or 1.0  # integers that are too close for a float to tell
    return gap / (float(np.abs(expected).max()) or 1.0)


def has_nan(array: Array) -> bool:
    return any(map(has_nan, array)) if isinstance(array, list) else bool((array != array).any())
