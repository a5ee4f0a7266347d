"""Parsing a GraphDef, and its dtypes, tensors and attributes. The schema is TensorBoard's copy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nnkit.errors import FormatError, LimitError
from nnkit.formats.tensorflow.reading import require_package
from nnkit.ir import DTYPES, UNKNOWN, Array, DType
from nnkit.limits import MAX_RANK, MAX_UNPACKED_BYTES

HOW_TO_FREEZE = """Freeze it in TensorFlow, and load frozen.pb:

    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
    model = tf.saved_model.load(folder)
    function = model.signatures["serving_default"]
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    tf.io.write_graph(frozen.graph.as_graph_def(), ".", "frozen.pb", as_text=False)"""
_SAVED_MODEL = f"This is a SavedModel, and only frozen graphs can be read. {HOW_TO_FREEZE}"

# By TensorFlow's name: the dtype, and the field that lists a tensor's elements.
_ELEMENTS = {
    "DT_BOOL": ("bool", "bool_val"),
    "DT_HALF": ("f16", "half_val"),
    "DT_BFLOAT16": ("bf16", "half_val"),
    "DT_FLOAT": ("f32", "float_val"),
    "DT_DOUBLE": ("f64", "double_val"),
    **{f"DT_INT{bits}": (f"i{bits}", "int_val") for bits in (8, 16, 32)},
    **{f"DT_UINT{bits}": (f"u{bits}", "int_val") for bits in (8, 16)},
    "DT_COMPLEX64": ("c64", "scomplex_val"),
    "DT_COMPLEX128": ("c128", "dcomplex_val"),
    "DT_INT64": ("i64", "int64_val"),
    "DT_UINT32": ("u32", "uint32_val"),
    "DT_UINT64": ("u64", "uint64_val"),
}


def _schema(name: str) -> Any:
    return require_package(f"tensorboard.compat.proto.{name}_pb2", "TensorFlow graphs")


def parse(path: Path) -> Any:
    from google.protobuf import message, text_format

    if path.is_dir():
        raise FormatError(_SAVED_MODEL)
    graph, content = _schema("graph").GraphDef(), path.read_bytes()
    try:
        if path.suffix.lower() == ".pbtxt":
            text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
            is_saved_model = text.lstrip().startswith(("saved_model_schema_version", "meta_graphs"))
            text_format.Parse("" if is_saved_model else text, graph)
        elif not (is_saved_model := content.startswith(b"\x08\x01\x12")):  # version 1, then a meta graph
            graph.ParseFromString(content)
    except (message.Error, text_format.Error, ValueError, RecursionError) as error:
        raise FormatError(
            f"The file is cut off, corrupt or no GraphDef ({str(error)[:200]}). Copy or export it again."
        ) from error
    if is_saved_model:
        raise FormatError(_SAVED_MODEL)
    if not graph.node:
        raise FormatError("The file holds no GraphDef nodes. Export it again with tf.io.write_graph.")
    return graph


@functools.cache
def _elements(data_type: int) -> tuple[DType, str]:
    names = {number: name for name, number in _schema("types").DataType.items()}
    name, field = _ELEMENTS.get(names.get(data_type, ""), ("", ""))
    return DTYPES.get(name, UNKNOWN), field


def dtype_of(data_type: int) -> DType:
    """Strings, resources and variants have no dtype here."""
    return _elements(data_type)[0]


def _listed(items: Any, dtype: DType) -> Array:
    """Half floats are listed as their bits, complex numbers as pairs, and narrow integers as int32."""
    if dtype.kind == "c":
        return np.array(items[: len(items) // 2 * 2], np.finfo(dtype).dtype).view(dtype)
    return (
        np.array(items, dtype)
        if dtype.itemsize > 2
        else np.array(items, int).astype(f"u{dtype.itemsize}").view(dtype)
    )


def sizes_of(shape: Any) -> tuple[int, ...] | None:
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def placeholder(name: str, data_type: int) -> Any:
    node = _schema("node_def").NodeDef(name=name, op="Placeholder")
    node.attr["dtype"].type = data_type
    return node


class Attributes:
    """Turns the attributes of one file into plain values."""

    def __init__(self) -> None:
        self.unpacked = 0

    def value(self, attribute: Any, function: Callable[[str], Any]) -> Any:
        """`function` gives a function's graph by name."""
        kind = attribute.WhichOneof("value")
        if kind == "list":
            lists = attribute.list.ListFields()
            return tuple(self._plain(field.name, item, function) for field, items in lists for item in items)
        return kind and self._plain(kind, getattr(attribute, kind), function)

    def _plain(self, kind: str, item: Any, function: Callable[[str], Any]) -> Any:
        convert: dict[str, Callable[[Any], Any]] = {
            "s": lambda string: string.decode(errors="replace"),
            "type": dtype_of,
            "shape": sizes_of,
            "tensor": self.array,
            "func": lambda reference: function(reference.name),
        }
        return convert[kind](item) if kind in convert else item

    def array(self, tensor: Any) -> Array:
        """A list that is too short is filled with its last element. Strings stay bytes, to be drawn."""
        (dtype, field), shape = _elements(tensor.dtype), sizes_of(tensor.tensor_shape) or ()
        if dtype == UNKNOWN:
            return np.frombuffer(b"".join(tensor.string_val), np.uint8)
        count, content = math.prod(shape), tensor.tensor_content
        listed = _listed(getattr(tensor, field), dtype)
        too_many = len(content) != count * dtype.itemsize if content else len(listed) > count
        if too_many or min(shape, default=0) < 0 or len(shape) > MAX_RANK or max(shape, default=0) >= 2**31:
            raise FormatError(
                f"A constant's data does not fit its shape {list(shape)}. Export the graph again."
            )
        if content:
            return np.frombuffer(content, dtype).reshape(shape)
        self.unpacked += (math.prod(filter(None, shape)) - len(listed)) * dtype.itemsize
        if self.unpacked > MAX_UNPACKED_BYTES:
            raise LimitError(
                f"With one of shape {list(shape)}, the constants that repeat a value unpack to more than "
                f"{MAX_UNPACKED_BYTES:,} bytes. Build them with tf.fill."
            )
        if len(listed) <= 1:
            return np.broadcast_to(listed[0] if len(listed) else np.zeros((), dtype), shape)
        return np.pad(listed, (0, count - len(listed)), "edge").reshape(shape)
