"""One copy of each weight on a device, for a program and the variants that `outputs=` makes of it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from nnkit.ir import Array


@dataclass(eq=False)
class Upload:
    data: Array
    tensor: Any


class Uploads:
    """Finds a constant by its bits, since each variant folds and names its constants anew.

    An upload lasts as long as some context holds it.
    """

    def __init__(self) -> None:
        self._found: WeakValueDictionary[Hashable, Upload] = WeakValueDictionary()

    def find(self, place: Hashable, data: Array) -> Upload | None:
        """`place` tells the backend and the layout."""
        found = self._found.get(_key(place, data))
        return (
            found
            if found and (_is_same(found.data, data) or np.array_equal(_bits(found.data), _bits(data)))
            else None
        )

    def add(self, place: Hashable, data: Array, tensor: Any) -> Upload:
        self._found[_key(place, data)] = upload = Upload(data, tensor)
        return upload

    def fetch(self, place: Hashable, data: Array, make: Callable[[Array], Any]) -> Upload:
        return self.find(place, data) or self.add(place, data, make(data))


def _key(place: Hashable, data: Array) -> Hashable:
    if data.dtype.kind in "OTU":
        return object()  # its bits are pointers, so it is never found again
    return place, data.dtype, data.shape, data.flat[:: data.size // 256 + 1].tobytes()


def _is_same(a: Array, b: Array) -> bool:
    return bool(a.__array_interface__ == b.__array_interface__)


def _bits(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
