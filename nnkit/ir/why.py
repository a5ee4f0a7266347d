"""How a dim came from the inputs."""

from __future__ import annotations

from nnkit.ir.builder import Builder
from nnkit.ir.node import Node


def describe_failure(builder: Builder, node: Node, kind: str, cause: str) -> str:
    lines = [f"{node.op} {node.name!r}: {cause}"]
    return "\n".join(lines + [f"    {value!r}" for value in node.inputs if value.name])
