"""What the `tf` and `tflite` dialects have in common. `nnkit.formats.dialects` says how ops are defined.

As `out`, a function may ask for the result as the file declares it. An op whose name is in lower case is
none of the format's: a reader adds such nodes.
"""

from __future__ import annotations

from typing import Any

from nnkit.formats.dialects import Lowering, keywords
from nnkit.ir import UNKNOWN, Node, Type, Value
from nnkit.ops import static


def require_lowerable(lowering: Lowering, node: Node, *of_any_op: str) -> None:
    lowering.require_known(node.attrs, keywords(lowering.function).union(of_any_op) - {"out"})
    lowering.require_ranks(node)


def late_types(node: Node) -> list[Type]:
    return [Type(node.inputs[0].dtype if v.dtype == UNKNOWN else v.dtype, None) for v in node.outputs]


def numbers(value: Value) -> list[Any]:
    """The elements of an operand that must be known before the op can be lowered."""
    return list(static(value).ravel().tolist())


def number(value: Value) -> Any:
    return static(value).item()
