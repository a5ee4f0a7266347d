"""Access to the flatbuffer, through the generated classes of the `tflite` package."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from nnkit.formats.tensorflow.reading import require_package
from nnkit.ir import DTYPES, UNKNOWN, Array, DType

_DTYPES = {dtype.name.upper(): dtype for dtype in DTYPES.values()} | {"INT4": DTYPES["i8"]}
_MOST_FIELDS = 32


@functools.cache
def schema() -> Any:
    return require_package("tflite", "TensorFlow Lite models")


@functools.cache
def _enum(name: str) -> dict[int, str]:
    return {number: label for label, number in vars(getattr(schema(), name)).items() if label[0] != "_"}


def enum_name(enum: str, number: int) -> str:
    """A member's name. One that is newer than the schema is called by its number."""
    return _enum(enum).get(number, f"{enum}_{number}")


def dtype_of(tensor_type: int) -> DType:
    """Strings and resources have no dtype here, and 4-bit integers widen to 8."""
    return _DTYPES.get(enum_name("TensorType", tensor_type), UNKNOWN)


def tables(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def vector(table: Any, field: str) -> Array:
    return (
        getattr(table, f"{field}AsNumpy")() if getattr(table, f"{field}Length")() else np.empty(0, np.uint8)
    )


def integers(table: Any, field: str) -> list[int]:
    return list(vector(table, field).tolist())


def text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace")


def union(kind: str, table: Any) -> Any:
    member = getattr(schema(), kind)()
    member.Init(table.Bytes, table.Pos)
    return member


def newer_fields(table: Any) -> tuple[int, ...]:
    """The numbers of the fields that a table sets and the installed schema lacks."""
    known = _field_count(type(table).__name__)
    return tuple(number for number in range(known, _MOST_FIELDS) if table._tab.Offset(4 + 2 * number))


@functools.cache
def _field_count(kind: str) -> int:
    """With the deprecated fields, which have no accessor. The schema tells it only to a builder."""
    counts: list[int] = []
    getattr(schema(), f"{kind}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


def outside_bytes(content: bytes, offset: int, size: int) -> Array:
    """What a model too large for one flatbuffer stores behind it. Offsets 0 and 1 stand for nothing."""
    return np.frombuffer(content, np.uint8, *((size, offset) if offset > 1 else (0, 0)))
