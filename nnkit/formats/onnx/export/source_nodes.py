"""Nodes that are not of the core: ONNX's own are written back, and any other is lowered first."""

from __future__ import annotations

from typing import Any

from onnx import defs

from nnkit.errors import UnsupportedError
from nnkit.formats.onnx.export.calls import Block, Tensor
from nnkit.formats.onnx.export.versions import moved, successor
from nnkit.formats.onnx.export.writer import SOURCE_DIALECTS, Writer, exports
from nnkit.ir import Graph, Node, Trait, Value, current_builder, find_op, lower_nodes


@exports(SOURCE_DIALECTS)
def _source_node(w: Writer, node: Node) -> Any:
    """Control flow is lowered if it can be, because only then are its subgraphs' types known."""
    results: Any
    if not node.subgraphs and (results := _written_back(w, node)):
        return results
    op = find_op(node.op)
    if op and op.lower and (results := _lowered(node)):
        return results
    if results := _written_back(w, node):
        return results
    if op and op.decompose:
        return None
    if op and Trait.USERS in op.traits and op.kernel:
        from nnkit.formats.onnx.export.user import spelled_out  # it imports JAX

        return spelled_out(w, node, op)
    if node.dialect == "onnx" and defs.has(node.op.removeprefix("onnx.")):
        fitting = [opset for opset in range(13, defs.onnx_opset_version() + 1) if moved(node, opset)]
        fix = f"save with opset={fitting[0]}" if fitting else "export it with opset 13 or later"
        raise UnsupportedError(f"it has no such form here; {fix}")
    raise UnsupportedError("the standard domain has no such op")


def _lowered(node: Node) -> list[Value] | None:
    builder, values = current_builder(), dict[str, Value]()
    start = len(builder.nodes)
    fresh = tuple(value.renamed(builder.value_names.fresh(value.name)) for value in node.outputs)
    lower_nodes([node.rewired(node.inputs, fresh)], values)
    if any(new.op == node.op and new.name == node.name for new in builder.nodes[start:]):
        del builder.nodes[start:]
        return None
    return [values[value.name] for value in fresh]


def _written_back(w: Writer, node: Node) -> list[Tensor] | None:
    """The node as itself, in the form that this opset has for it."""
    if node.dialect != "onnx":
        return None
    if result := successor(w, node):
        return [result]
    if not (form := moved(node, w.opset)):
        return None
    inputs, attrs = form
    outer = [w.tensor(value) for value in inputs[len(inputs) - attrs.pop("captured", 0) :]]
    attrs = {key: _block(w, a, outer) if isinstance(a, Graph) else a for key, a in attrs.items()}
    kind = node.op.removeprefix("onnx.")
    return w.add_many(len(node.outputs), kind, *inputs[: len(inputs) - len(outer)], **attrs)


def _block(w: Writer, body: Graph, outer: list[Tensor]) -> Block:
    inner = Writer(body, w.opset, w)
    own = [inner.input(value.name, value.type) for value in body.inputs[: len(body.inputs) - len(outer)]]
    return inner.finish(inner.run([*own, *outer]), [value.type for value in body.outputs])
