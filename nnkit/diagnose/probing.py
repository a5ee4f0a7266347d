"""Running nodes so that every value can be looked at."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from nnkit.errors import InputError, NNKitError
from nnkit.ir import OPS, Array, DType, Graph, Node, is_float
from nnkit.ops import Arrays, run_node
from nnkit.ops.evaluate import Step
from nnkit.runtime.feeds import accept, input_sizes

SEED = 0
"""Every run draws from this seed, so that random ops give both sides the same numbers."""

CANNOT_RUN = (NNKitError, ArithmeticError, LookupError, TypeError, ValueError)
"""What kernels raise when they meet values that a wrong rewrite, or another graph, has made."""

_MOST_TRIPS = 1_000


def on_numpy(sizes: dict[str, int]) -> Step:
    """The plain step. It adds the sizes that it finds to `sizes`."""
    return functools.partial(run_node, Arrays(SEED), sizes=sizes)


def attempt(step: Step, node: Node, operands: list[Array]) -> Sequence[Array]:
    """The step's results, or None for each if it cannot run. None as an operand is such a result."""
    if not any(operand is None for operand in operands):
        with contextlib.suppress(*CANNOT_RUN):
            return step(node, operands)
    return [None] * len(node.outputs)


def impatient_arrays() -> Arrays:
    """For values that a model was not made for: a loop that does not seem to end raises an InputError."""
    loop: Any = OPS["loop"]

    def kernel(xp: Arrays, *arrays: Array, body: Any, carried: int) -> Any:
        def trip(xp: Arrays, index: Array, *state: Array) -> Any:
            if index >= _MOST_TRIPS:
                raise InputError(f"the loop did not end in {_MOST_TRIPS} trips")
            return body(xp, index, *state)

        return loop.kernel(xp, *arrays, body=functools.update_wrapper(trip, body), carried=carried)

    return Arrays(SEED, {"loop": dataclasses.replace(loop, kernel=kernel)})


def start(graph: Graph, feeds: Any) -> tuple[dict[str, Array], dict[str, int]]:
    """The inputs by name and the sizes that they give, once the feeds are found to fit."""
    arrays = accept(graph, feeds)
    return dict(zip(map(str, graph.inputs), arrays, strict=True)), input_sizes(graph, arrays)


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def has_nan(array: Array) -> bool:
    return any(map(has_nan, array)) if isinstance(array, list) else bool((array != array).any())
