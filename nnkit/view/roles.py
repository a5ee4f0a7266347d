"""What an op calls its inputs, such as `X`, `W` and `B` for ONNX's Conv."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from nnkit.formats.dialects import LOWERINGS
from nnkit.ir import Node, Version, find_op


def input_roles(node: Node) -> list[str]:
    """A name for each input, or "" where the op has none."""
    op, version = find_op(node.op), node.annotation(Version)
    if op and op.infer:
        names = _parameters(op.infer)
    elif op and node.dialect in ("tf", "tflite"):
        names = _parameters(LOWERINGS[node.op].function) if node.op in LOWERINGS else ()
    else:
        names = _onnx_inputs(node.op, version.number) if version else ()
    rest = len(node.inputs) - len(names) + 1
    if names and names[-1].startswith("*"):
        return [*names[:-1], *(f"{names[-1][1:]}[{i}]" for i in range(rest))][: len(node.inputs)]
    return [*names, *[""] * rest][: len(node.inputs)]


@lru_cache(maxsize=512)
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    found = inspect.signature(function).parameters.values()
    return tuple("*" * (p.kind is p.VAR_POSITIONAL) + p.name for p in found if p.kind < p.KEYWORD_ONLY)


@lru_cache(maxsize=512)
def _onnx_inputs(op: str, opset: int) -> tuple[str, ...]:
    from onnx import defs

    domain, _, kind = op.rpartition(".")
    try:
        schema = defs.get_schema(kind, min(opset, 2**31 - 1), "" if domain == "onnx" else domain)
    except defs.SchemaError:
        return ()
    several = defs.OpSchema.FormalParameterOption.Variadic
    return tuple("*" * (formal.option == several) + formal.name for formal in schema.inputs)
