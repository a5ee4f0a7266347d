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

    def fetch(self, place: Hashable, data: Array, upload: Callable[[], Any]) -> Upload:
        """`place` tells the backend and the layout."""
        if data.dtype.kind in "OTU":
            return Upload(data, upload())
        key = place, data.dtype, data.shape, data.flat[:: data.size // 256 + 1].tobytes()
        found = self._found.get(key)
        if found is None or not (found.data is data or np.array_equal(_bits(found.data), _bits(data))):
            self._found[key] = found = Upload(data, upload())
        return found


def _bits(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
