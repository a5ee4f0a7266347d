"""From a .tflite flatbuffer to a graph of `tflite.*` nodes."""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnkit.errors import FormatError, InputError, suggest
from nnkit.formats.dialects import LOWERINGS, keywords
from nnkit.formats.tensorflow.lite import options, tensors
from nnkit.formats.tensorflow.lite.dispatch import STATE_OPERANDS
from nnkit.formats.tensorflow.lite.schema import enum_name, integers, outside_bytes, schema, tables, text
from nnkit.formats.tensorflow.lite.signatures import Ends
from nnkit.formats.tensorflow.reading import Subgraphs, declared_shape, symbol_names
from nnkit.ir import ABSENT, Graph, Names, Node, Origin, Value, assemble, untyped

# What the schema's accessors raise when an offset or a length points outside the file.
_DAMAGE = (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_SUBGRAPH_OPTIONS = {
    "cond_subgraph_index": "cond",
    "body_subgraph_index": "body",
    "then_subgraph_index": "then_branch",
    "else_subgraph_index": "else_branch",
    "decomposition_subgraph_index": "decomposition",
    "update_computation_subgraph_index": "body",
    "comparator_subgraph_index": "comparator",
}


def read(path: str | Path, signature: str | None = None) -> Graph:
    """The first subgraph, or that of a signature, whose ends then have the signature's names."""
    content = _Bounded(Path(path).read_bytes())
    if content.find(b"TFL3", 4, 8) < 0:
        raise FormatError("This is not a TensorFlow Lite model: it lacks the mark TFL3. Convert it again.")
    try:
        return _Reader(content, signature).main(Path(path).stem)
    except _DAMAGE as error:
        raise FormatError(f"The model is cut off or corrupt ({error}). Copy or convert it again.") from error


class _Bounded(bytes):
    """Bytes that refuse a slice past their end, so that a cut-off string is noticed."""

    def __getitem__(self, span: Any) -> Any:
        if isinstance(span, slice) and span.stop > len(self):
            raise IndexError("a string reaches past the end of the file")
        return super().__getitem__(span)


class _Reader:
    def __init__(self, content: bytes, signature: str | None) -> None:
        self.content = content
        self.model = schema().Model.GetRootAs(content)
        if self.model.Version() != 3:
            raise FormatError(f"The schema's version is {self.model.Version()}, and only 3 can be read.")
        self.storage = tensors.Storage(self.model, content)
        self.ops = [_op_name(code) for code in tables(self.model, "OperatorCodes")]
        self.sources = dict(enumerate(tables(self.model, "Subgraphs")))
        self.signatures = {text(entry.SignatureKey()): entry for entry in tables(self.model, "SignatureDefs")}
        self.value_names, self.symbols = Names([""]), Names()
        self.subgraphs = Subgraphs()
        if signature is not None and signature not in self.signatures:
            raise InputError(f"There is no signature {signature!r}. {suggest(signature, self.signatures)}")
        self.entry = self.signatures[signature].SubgraphIndex() if signature is not None else 0
        self.ends = Ends(self.signatures[signature] if signature is not None else None, self.value_names)

    def main(self, name: str) -> Graph:
        aliases = {"input_aliases": self.ends.input_aliases} if self.ends.input_aliases else {}
        about = {"signatures": tuple(self.signatures), "description": text(self.model.Description())}
        return dataclasses.replace(self.subgraph(self.entry), name=name, metadata={**about, **aliases})

    def subgraph(self, index: int) -> Graph:
        return self.subgraphs.fetch(index, functools.partial(self._read_subgraph, index))

    def _read_subgraph(self, index: int) -> Graph:
        source = self.sources[index]
        declared = dict(enumerate(tables(source, "Tensors")))
        ends = self.ends if index == self.entry else Ends(None, self.value_names)
        names = ends.tensor_names(i for i, tensor in declared.items() if tensor.IsVariable())
        for i, tensor in declared.items():
            if i not in names:
                names[i] = self.value_names.fresh(text(tensor.Name()) or f"tensor_{i}")
        values = {i: tensors.untyped_value(tensor, names[i]) for i, tensor in declared.items()} | {-1: ABSENT}
        latest = dict(values)  # differs for the tensors that hold state

        def shaped(i: int) -> Value:
            sizes = integers(declared[i], "ShapeSignature") or integers(declared[i], "Shape")
            return dataclasses.replace(values[i], shape=declared_shape(names[i], sizes, self.symbols))

        fed, read_by_builtins = dict.fromkeys(integers(source, "Inputs")), set[int]()
        inputs, nodes = [shaped(i) for i in fed], []
        for operator in tables(source, "Operators"):
            op = self.ops[operator.OpcodeIndex()]
            taken, made = integers(operator, "Inputs"), integers(operator, "Outputs")
            fed.update(dict.fromkeys(made))
            read_by_builtins.update(taken if op in LOWERINGS else ())
            # Of an op that cannot be lowered, the file's word on shapes is all that there is.
            told = [
                i
                for i in made
                if op not in LOWERINGS and (declared[i].ShapeLength() or declared[i].HasRank())
            ]
            results, reads = [shaped(i) if i in told else values[i] for i in made], [latest[i] for i in taken]
            for i in taken[STATE_OPERANDS.get(op, slice(0))]:
                latest[i] = values[i].renamed(self.value_names.fresh(f"{names[i]}:next"))
                results.append(latest[i])
            results = results or [untyped(self.value_names.fresh(op))]  # an op that only has an effect
            label = results[0].name
            scope = tuple(label.partition(";")[0].split("/")[:-1])
            labels = scope, (Origin(label, op),), symbol_names(results)
            attrs = self.attributes(op, operator, [declared[i] for i in made])
            nodes.append(Node(label, op, tuple(reads), tuple(results), attrs, *labels))
        returned = integers(source, "Outputs")
        scratch = {value for node in nodes for value in node.inputs} - {values[i] for i in read_by_builtins}
        stored = (
            self.storage.constant(declared[i], values[i], values[i] in scratch and i not in returned)
            for i in declared
            if i not in fed
        )
        outputs, copies = ends.outputs(returned, latest)
        name = text(source.Name()) or f"subgraph_{index}"
        return assemble(name, inputs, list(filter(None, stored)), nodes + copies, outputs)

    def attributes(self, op: str, operator: Any, results: Sequence[Any]) -> dict[str, Any]:
        attrs = options.builtin(op, operator)
        for option in attrs.keys() & _SUBGRAPH_OPTIONS.keys():
            attrs[_SUBGRAPH_OPTIONS[option]] = self.subgraph(attrs.pop(option))
        if op in LOWERINGS and "stored_shape" in keywords(LOWERINGS[op].function):
            attrs["stored_shape"] = tuple(
                integers(results[0], "ShapeSignature") or integers(results[0], "Shape")
            )
        if hasattr(
            schema().BuiltinOperator, op.removeprefix("tflite.")
        ):  # LiteRT reads no custom options then
            return dict(sorted(attrs.items()))
        large = outside_bytes(
            self.content, operator.LargeCustomOptionsOffset(), operator.LargeCustomOptionsSize()
        )
        custom = operator.CustomOptionsAsNumpy() if operator.CustomOptionsLength() else large
        return dict(sorted(attrs.items())) | (options.custom(op, custom) if np.size(custom) else {})


def _op_name(code: Any) -> str:
    builtin = enum_name("BuiltinOperator", max(code.BuiltinCode(), code.DeprecatedBuiltinCode()))
    if builtin != "CUSTOM":
        return f"tflite.{builtin}"
    name = text(code.CustomCode())
    return f"tflite.custom.{name}" if hasattr(schema().BuiltinOperator, name) else f"tflite.{name}"
