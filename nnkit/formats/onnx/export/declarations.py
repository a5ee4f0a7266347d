"""Declaring the types of tensors, with dims spelled as the file that was loaded spelled them."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper

from nnkit.formats.onnx.export.dtypes import onnx_dtype
from nnkit.formats.onnx.reader import ANONYMOUS_DIM
from nnkit.ir import UNKNOWN, Graph, Type
from nnkit.shapes import Dim, Size


class Declarations:
    def __init__(self, graph: Graph) -> None:
        loaded = graph.metadata.get("onnx", {})
        self._output_dims = loaded.get("output_dims", {})
        # A spelling like "?" or "-1" must not come back as a name, which would tie its dims together.
        self._spellings = {
            name: text if isinstance(text, str) and not ANONYMOUS_DIM.fullmatch(text) else None
            for name, text in loaded.get("dim_names", {}).items()
        }
        self._loaded_symbols = self._spellings.keys() | graph.data_symbols.keys()

    def value(self, name: str, type_: Type) -> onnx.ValueInfoProto:
        return _info(name, type_, type_.shape and [self._dim(size) for size in type_.shape])

    def output(self, name: str, type_: Type) -> onnx.ValueInfoProto:
        given = self._output_dims.get(name)
        if type_.shape is None:
            return _info(name, type_, given and [old if isinstance(old, str) else None for old in given])
        if given is None or len(given) != len(type_.shape):
            return self.value(name, type_)
        return _info(name, type_, list(map(self._output_dim, type_.shape, given)))

    def inner(self, name: str, type_: Type) -> onnx.ValueInfoProto:
        """In a subgraph, symbolic dims go unnamed, because they may change from one trip to the next."""
        return _info(name, type_, type_.shape and [None if isinstance(s, Dim) else s for s in type_.shape])

    def _dim(self, size: Size) -> Any:
        return self._spellings.get(str(size), str(size)) if isinstance(size, Dim) else size

    def _output_dim(self, size: Size, old: Any) -> Any:
        """The file's name for it, unless the dim was bound since, or that name belongs to an input's dim."""
        as_loaded = isinstance(size, Dim) and size.symbols <= self._loaded_symbols
        is_own_name = isinstance(old, str) and not ANONYMOUS_DIM.fullmatch(old)
        return old if as_loaded and is_own_name and old not in self._spellings.values() else self._dim(size)


def _info(name: str, type_: Type, dims: Any) -> onnx.ValueInfoProto:
    if type_.dtype == UNKNOWN:
        return onnx.ValueInfoProto(name=name)
    tensor = helper.make_tensor_type_proto(onnx_dtype(type_.dtype), dims)
    return helper.make_value_info(name, helper.make_sequence_type_proto(tensor) if type_.sequence else tensor)
