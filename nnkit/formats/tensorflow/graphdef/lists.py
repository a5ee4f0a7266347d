"""The lists of tensors that recurrent layers fill. A list is one tensor, with a row for each item."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnkit.errors import UnsupportedError
from nnkit.formats.checks import from_the_front
from nnkit.formats.dialects import lowers
from nnkit.ir import DType, Value, emit
from nnkit.ops import build, static_sizes
from nnkit.shapes import equal, require

lowers(
    "movement", "tf.TensorListFromTensor tf.TensorListStack", ignores="element_dtype shape_type num_elements"
)(lambda rows, item_shape: rows)
lowers("indexing", "tf.TensorListGetItem", ignores="element_dtype")(
    lambda rows, index, item_shape: emit("gather", rows, from_the_front(index), axis=0)
)


@lowers("shape", "tf.TensorListReserve", ignores="shape_type")
def reserve(item_shape: Value, count: Value, *, element_dtype: DType) -> Value:
    """A dim that is not known yet is empty, until the first item is set."""
    if item_shape.rank != 1:
        raise UnsupportedError(
            "the items of a list must have a known rank. Give the TensorArray an element_shape"
        )
    sizes = [0 if size == -1 else size for size in static_sizes(item_shape)]
    return build.full((*static_sizes(count), *sizes), 0, element_dtype)


@lowers("indexing", "tf.TensorListSetItem", ignores="element_dtype resize_if_index_out_of_bounds")
def set_item(rows: Value, index: Value, item: Value) -> Any:
    """An index past the end is an error, even for a list that TensorFlow would make longer."""
    pads = [(0, 0)]
    for old, new in zip(rows.shape[1:], item.shape, strict=True):
        require(
            "the items of a list must have one shape",
            equal(old, new),
            equal(old, 0),
            got=f"{old} is not {new}",
        )
        pads.append((0, new - old))
    rows = emit("pad", rows, pads=pads) if any(more != 0 for _, more in pads) else rows
    place = build.reshape(build.cast(from_the_front(index), np.int64), (1, 1))
    return emit("scatter_nd", rows, place, build.unsqueeze(item, 0))
