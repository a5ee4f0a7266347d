"""Nodes that are not of the core: ONNX's own are written back, and any other is lowered first."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import defs, helper

from nnkit.errors import UnsupportedError
from nnkit.formats.onnx.schemas import opset_of
from nnkit.formats.onnx_export.calls import Block, Tensor
from nnkit.formats.onnx_export.dtypes import onnx_dtype
from nnkit.formats.onnx_export.writer import SOURCE_DIALECTS, Writer, exports
from nnkit.ir import UNKNOWN, Graph, Node, Value, current_builder, find_op, lower_nodes

# The opsets at which an op changed its meaning under the same inputs and attributes.
_BREAKS = {
    "DFT": 20, "Dropout": 7, "GridSample": 20, "GroupNormalization": 21, "Hardmax": 13, "LogSoftmax": 13,
    "Mod": 28, "Resize": 11, "RoiAlign": 16, "Scan": 9, "Softmax": 13,
}  # fmt: skip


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
    if op and op.family == "user" and op.kernel:
        from nnkit.formats.onnx_export.user import spelled_out  # it imports JAX

        return spelled_out(w, node, op)
    if node.dialect == "onnx" and defs.has(node.op.removeprefix("onnx.")):
        raise UnsupportedError(f"it has no such form here; save with opset={max(opset_of(node), 13)}")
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
    """The node under its own op, with inputs and attributes moved to where this opset has them."""
    kind, version = node.op.removeprefix("onnx."), opset_of(node)
    if node.dialect != "onnx" or not (defs.has(kind, version) and defs.has(kind, w.opset)):
        return None
    old, new = defs.get_schema(kind, version), defs.get_schema(kind, w.opset)
    inputs: list[Any] | None = [value if value.name else None for value in node.inputs]
    attrs = dict(node.attrs)
    if old.since_version != new.since_version:
        if min(version, w.opset) < _BREAKS.get(kind, 0) <= max(version, w.opset):
            return None
        inputs = _converted(node, old, new, attrs) if len(node.outputs) <= new.max_output else None
    if inputs is None or new.deprecated or "type" in attrs:
        return None
    outer = [w.tensor(value) for value in inputs[len(inputs) - attrs.pop("captured", 0) :]]
    attrs = {key: _block(w, a, outer) if isinstance(a, Graph) else a for key, a in attrs.items()}
    if not attrs.keys() <= new.attributes.keys():
        return None
    return w.add_many(len(node.outputs), kind, *inputs[: len(inputs) - len(outer)], **attrs)


def _converted(node: Node, old: defs.OpSchema, new: defs.OpSchema, attrs: dict[str, Any]) -> list[Any] | None:
    """The inputs for `new`, with `attrs` changed to match; None if something has no place there."""
    inputs: list[Any] = [value if value.name else None for value in node.inputs]
    slots = [parameter.name.lower() for parameter in new.inputs]
    for position in range(new.max_input, len(inputs)):
        value, name = inputs[position], old.inputs[min(position, len(old.inputs) - 1)].name
        if value is not None:
            if name not in new.attributes or not value.is_constant:
                return None
            attrs[name] = tuple(value.data.tolist()) if value.rank else value.data.item()
    inputs = inputs[: new.max_input]
    for name in [name for name in attrs if name not in new.attributes and name != "captured"]:
        attribute, declared = attrs.pop(name), old.attributes.get(name)
        slot = {"value": "constant_value"}.get(name, name)
        if slot in slots:
            inputs += [None] * (slots.index(slot) + 1 - len(inputs))
            dtype = node.inputs[0].dtype if isinstance(attribute, float) else np.int64
            inputs[slots.index(slot)] = np.array([attribute] if name == "k" else attribute, dtype)
        elif not declared or not declared.default_value.type or attribute != _default(declared):
            return None
    if new.name == "Split" and new.since_version >= 18 and len(inputs) < 2:
        attrs["num_outputs"] = len(node.outputs)
    needs_wrap = attrs.get("mode") == "wrap" and new.since_version < 19
    return inputs if _takes(new, inputs) and not needs_wrap else None


def _default(attribute: Any) -> Any:
    default = helper.get_attribute_value(attribute.default_value)
    return default.decode() if isinstance(default, bytes) else default


def _takes(schema: defs.OpSchema, inputs: list[Any]) -> bool:
    for position, value in enumerate(inputs):
        if isinstance(value, Value) and value.dtype != UNKNOWN:
            name = helper.tensor_dtype_to_string(onnx_dtype(value.dtype)).partition(".")[2].lower()
            wanted = f"seq(tensor({name}))" if value.sequence else f"tensor({name})"
            if wanted not in schema.inputs[min(position, len(schema.inputs) - 1)].types:
                return False
    return len(inputs) >= schema.min_input


def _block(w: Writer, body: Graph, outer: list[Tensor]) -> Block:
    inner = Writer(body, w.opset, w)
    own = [inner.input(value.name, value.type) for value in body.inputs[: len(body.inputs) - len(outer)]]
    return inner.finish(inner.run([*own, *outer]), [value.type for value in body.outputs])
