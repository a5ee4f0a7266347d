"""From a graph to a ModelProto: its ends, names, weights and metadata."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnkit.errors import FormatError, UnsupportedError
from nnkit.formats.onnx.model import ANONYMOUS_DIM
from nnkit.formats.onnx_export.calls import Block, Call, Tensor
from nnkit.formats.onnx_export.dtypes import onnx_dtype
from nnkit.formats.onnx_export.writer import Writer
from nnkit.ir import UNKNOWN, Graph, Names, Node, Type
from nnkit.shapes import Dim

_SIZED_BY_DATA = ("Reshape", "Expand", "Slice", "Pad", "Tile", "Resize", "Range", "Split")
_COPIED_FIELDS = ("doc_string", "producer_name", "producer_version", "domain", "model_version")
_MOST_LISTED = 20


def write_calls(graph: Graph, opset: int) -> Block:
    """The graph in ONNX's ops. Everything that has no such form is listed in one error."""
    writer = Writer(graph, opset)
    inputs = [writer.input(value.name, value.type, pinned=True) for value in graph.inputs]
    for tensor, value in zip(writer.run(inputs), graph.outputs, strict=True):
        writer.block.add_output(tensor, value.type, value.name)
    if writer.refusals:
        raise FormatError(_refusal_text(graph, opset, writer.refusals))
    return writer.block


def _refusal_text(graph: Graph, opset: int, refusals: Sequence[tuple[Node, str]]) -> str:
    names: dict[str, list[str]] = {}
    for node, reason in refusals:
        names.setdefault(f"{node.op}: {reason}", []).append(repr(node.name))
    lines = [f"Cannot save {graph.name!r} as ONNX at opset {opset}. It cannot express these nodes:"]
    for reason, nodes in names.items():
        more = f" and {len(nodes) - _MOST_LISTED} more" if len(nodes) > _MOST_LISTED else ""
        lines.append(f"  {', '.join(nodes[:_MOST_LISTED])}{more} ({reason})")
    return "\n".join([*lines, "Rewrite them with a rule, cut them off with outputs=, or save as .nnk."])


class ModelMaker:
    def __init__(self, graph: Graph, opset: int) -> None:
        self._graph, self._opset = graph, opset
        self._facts: Mapping[str, Any] = graph.metadata.get("onnx", {})
        # A spelling like "?" or "-1" must not come back as a name, which would tie its dims together.
        self._spellings = {
            name: text if isinstance(text, str) and not ANONYMOUS_DIM.fullmatch(text) else None
            for name, text in self._facts.get("dim_names", {}).items()
        }
        self._loaded_symbols = self._spellings.keys() | graph.data_symbols.keys()
        self._block = write_calls(graph, opset)
        live: dict[Tensor, None] = {}
        self._block.prune(live)
        self._constants = [tensor for tensor in reversed(live) if tensor.data is not None]
        pinned = [tensor for tensor in (*dict(self._block.inputs), *live) if tensor.pinned]
        self._names = {tensor: tensor.name for tensor in pinned}
        self._tensor_names, self._call_names = Names(["", *self._names.values()]), Names()

    @property
    def weight_bytes(self) -> int:
        return sum(a.nbytes for a in (*(t.data for t in self._constants), *self._graph.defaults.values()))

    def make(self, store: Callable[[onnx.TensorProto, Any], bool] | None = None) -> onnx.ModelProto:
        """`store(proto, array)` may take a weight's data elsewhere, and says whether it did."""
        opsets = [helper.make_opsetid("", self._opset)]
        model = onnx.ModelProto(opset_import=opsets, producer_name="nnkit")
        model.ir_version = helper.find_min_ir_version_for(opsets)
        for field in _COPIED_FIELDS:
            if self._facts.get(field):
                setattr(model, field, self._facts[field])
        helper.set_model_props(model, dict(self._facts.get("metadata_props", {})))
        try:
            self._declare_ends(model.graph)
            self._fill(model.graph, self._block)
            self._declare_reshaped(model.graph)
            defaults = [
                (v.name, self._graph.defaults[v.name])
                for v in self._graph.inputs
                if v.name in self._graph.defaults
            ]
            for name, array in (*defaults, *((self._name(t), t.data) for t in self._constants)):
                weight = model.graph.initializer.add(
                    name=name, data_type=onnx_dtype(array.dtype), dims=array.shape
                )
                if not (store and store(weight, array)):
                    weight.MergeFrom(_data_only(array))
        except UnsupportedError as error:
            raise FormatError(
                f"Cannot save {self._graph.name!r} as ONNX: {error}. Save it as .nnk."
            ) from None
        if any(value.dtype == UNKNOWN for value in self._graph.outputs):  # behind ops that nnkit cannot run
            inferred = onnx.shape_inference.infer_shapes(model).graph.output
            for info, typed in zip(model.graph.output, inferred, strict=True):
                info.CopyFrom(typed)
        return model

    def _name(self, tensor: Tensor | None) -> str:
        if tensor is None:
            return ""
        if tensor not in self._names:
            self._names[tensor] = self._tensor_names.fresh(tensor.name)
        return self._names[tensor]

    def _fill(self, proto: onnx.GraphProto, block: Block) -> None:
        proto.name = block.name or "graph"
        for call in block.calls:
            self._fill_node(proto.node.add(), call)

    def _fill_subgraph(self, proto: onnx.GraphProto, block: Block) -> None:
        """Its symbolic dims go unnamed, because they may change from one trip to the next."""
        for infos, ends in ((proto.input, block.inputs), (proto.output, block.outputs)):
            for tensor, type_ in ends:
                dims = type_.shape and [size if isinstance(size, int) else None for size in type_.shape]
                infos.append(self._info(tensor, type_, dims))
        self._fill(proto, block)

    def _fill_node(self, proto: onnx.NodeProto, call: Call) -> None:
        proto.op_type = call.op
        if call.name:
            proto.name = self._call_names.fresh(call.name)
        proto.input.extend(map(self._name, call.inputs))
        proto.output.extend(self._name(tensor) if tensor.name else "" for tensor in call.outputs)
        for key, attribute in call.attrs.items():
            if isinstance(attribute, Block):
                self._fill_subgraph(
                    proto.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g, attribute
                )
            elif isinstance(attribute, np.ndarray):
                proto.attribute.append(helper.make_attribute(key, numpy_helper.from_array(attribute)))
            else:
                kind: Any = onnx.defs.get_schema(call.op, self._opset).attributes[key].type.value
                proto.attribute.append(helper.make_attribute(key, attribute, attr_type=kind))

    def _info(self, tensor: Tensor, type_: Type, dims: Any) -> onnx.ValueInfoProto:
        if type_.dtype == UNKNOWN:
            return onnx.ValueInfoProto(name=self._name(tensor))
        proto = helper.make_tensor_type_proto(onnx_dtype(type_.dtype), dims)
        return helper.make_value_info(
            self._name(tensor), helper.make_sequence_type_proto(proto) if type_.sequence else proto
        )

    def _declare_ends(self, proto: onnx.GraphProto) -> None:
        """With the dims spelled as the file that was loaded spelled them, where those are still symbolic."""
        proto.input.extend(
            self._info(t, type_, self._spelled(type_.shape)) for t, type_ in self._block.inputs
        )
        for tensor, type_ in self._block.outputs:
            dims, given = self._spelled(type_.shape), self._facts.get("output_dims", {}).get(tensor.name)
            if dims is None:
                dims = given and [size if isinstance(size, str) else None for size in given]
            elif given is not None and len(given) == len(dims):
                for axis, (size, old) in enumerate(zip(type_.shape, given, strict=True)):
                    as_loaded = isinstance(size, Dim) and size.symbols <= self._loaded_symbols
                    if (
                        as_loaded
                        and isinstance(old, str)
                        and (old not in self._spellings.values() or not dims[axis])
                    ):
                        dims[axis] = old
            proto.output.append(self._info(tensor, type_, dims))

    def _spelled(self, shape: Any) -> Any:
        names = [
            self._spellings.get(str(size), str(size)) if isinstance(size, Dim) else None
            for size in shape or ()
        ]
        return shape and [
            name if isinstance(name, str) else size if isinstance(size, int) else None
            for name, size in zip(names, shape, strict=True)
        ]

    def _declare_reshaped(self, proto: onnx.GraphProto) -> None:
        """A runtime's inference loses track of symbolic dims at these ops, and its fusions need them."""
        returned = {tensor for tensor, _ in self._block.outputs}
        for call in self._block.calls:
            if call.op in _SIZED_BY_DATA and any(t and t.data is None for t in call.inputs[1:]):
                for tensor in call.outputs:
                    if tensor.type and tensor.type.shape and tensor not in returned:
                        proto.value_info.append(
                            self._info(tensor, tensor.type, self._spelled(tensor.type.shape))
                        )


def _data_only(array: Any) -> onnx.TensorProto:
    proto = numpy_helper.from_array(array)
    del proto.dims[:]
    return proto
