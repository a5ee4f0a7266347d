"""Reductions and sorts. Their subgraph must be one op that the core can combine or order by."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nnkit.errors import UnsupportedError
from nnkit.formats.dialects import lowers
from nnkit.formats.tensorflow.dialect import numbers
from nnkit.formats.tensorflow.lite.stablehlo.plain import in_pairs, padded, stablehlo
from nnkit.ir import Graph, Value, emit
from nnkit.ops import build
from nnkit.ops.define import require_choice
from nnkit.shapes import maximum, require_at_least

# By the op that combines two elements, as a scatter spells it.
_COMBINERS = {
    "ADD": "add", "MUL": "mul", "MULTIPLY": "mul", "MAXIMUM": "max", "MINIMUM": "min",
    "AND": "and", "LOGICAL_AND": "and", "ALL": "and", "OR": "or", "LOGICAL_OR": "or", "ANY": "or",
}  # fmt: skip
_REDUCTIONS = {"add": "reduce_sum", "mul": "reduce_prod", "max": "reduce_max", "min": "reduce_min"}


def _only_node(body: Graph, choices: Any) -> Any:
    """The node of a subgraph that just applies one op to its first two inputs."""
    node = body.nodes[0] if len(body.nodes) == 1 else None
    if (
        node is None
        or node.op.removeprefix("tflite.").removeprefix("STABLEHLO_") not in choices
        or node.attrs.get("fused_activation_function", "NONE") != "NONE"
        or (set(node.inputs), node.outputs) != (set(body.inputs[:2]), body.outputs)
    ):
        raise UnsupportedError(f"its subgraph must apply one of {', '.join(choices)} to two elements")
    return node


def _combiner(name: str, x: Value) -> str:
    """On booleans, a sum is a maximum and a product is a minimum."""
    combine = _COMBINERS[name.removeprefix("tflite.").removeprefix("STABLEHLO_")]
    if x.dtype == bool:
        return "max" if combine in ("or", "add", "max") else "min"
    require_choice(combine, "the way to combine numbers", tuple(_REDUCTIONS))
    return combine


def combiner_in(body: Graph, x: Value) -> str:
    return _combiner(_only_node(body, _COMBINERS).op, x)


def _starting_from(start: Value, combine: str, x: Value) -> Any:
    return emit({"max": "maximum", "min": "minimum"}.get(combine, combine), x, build.reshape(start, ()))


@stablehlo("reduction", "REDUCE")
def reduce(x: Value, start: Value, *others: Value, dimensions: Sequence[int], body: Graph) -> Any:
    combine = combiner_in(body, x)
    return _starting_from(start, combine, emit(_REDUCTIONS[combine], x, axes=dimensions))


def _over_windows(x: Value, start: Value, combine: str, window: Any, strides: Any, dilations: Any) -> Any:
    """One axis at a time, which every way to combine allows."""
    for axis, (width, stride, gap) in enumerate(zip(window, strides, dilations, strict=True)):
        require_at_least(min(width, stride, gap), 1, "windows, strides and dilations must be at least 1")
        if (width, stride) != (1, 1):
            count = maximum((x.shape[axis] - (width - 1) * gap - 1) // stride + 1, 0)
            cells = build.unsqueeze(emit("iota", size=width, step=gap), 1) + emit(
                "iota", size=count, step=stride
            )
            x = emit(_REDUCTIONS[combine], emit("gather", x, cells, axis=axis), axes=(axis,))
    return _starting_from(start, combine, x)


@lowers("pool", "tflite.REDUCE_WINDOW")
def builtin_reduce_window(x: Value, start: Value, *windows: Value, reduce_function: str) -> Any:
    require_choice(reduce_function, "the function", tuple(_COMBINERS))
    return _over_windows(x, start, _combiner(reduce_function, x), *map(numbers, windows))


@stablehlo("pool", "REDUCE_WINDOW")
def reduce_window(
    x: Value, start: Value, *others: Value, window_dimensions: Any, window_strides: Any, base_dilations: Any,
    window_dilations: Any, padding: Any, body: Graph,
) -> Any:  # fmt: skip
    combine, ones = combiner_in(body, x), (1,) * x.rank
    x = padded(x, start, in_pairs(padding, x.rank), [step - 1 for step in base_dilations])
    return _over_windows(
        x, start, combine, window_dimensions, window_strides or ones, window_dilations or ones
    )


@stablehlo("reduction", "SORT", ignores="is_stable")
def sort(*operands: Value, dimension: int, comparator: Graph) -> list[Value]:
    """All operands follow the order of the first."""
    node = _only_node(comparator, ("COMPARE", "GREATER", "LESS"))
    direction = node.attrs.get("comparison_direction", node.op)
    if not direction.endswith(("GT", "GREATER", "LT", "LESS")) or "TOTAL" in node.attrs.get(
        "compare_type", ""
    ):
        raise UnsupportedError("its comparator must be a plain < or >")
    descends = direction.endswith(("GT", "GREATER")) == (node.inputs[0] == comparator.inputs[0])
    _, order = emit("top_k", operands[0], k=operands[0].shape[dimension], axis=dimension, largest=descends)
    return [emit("gather_elements", x, order, axis=dimension) for x in operands]
