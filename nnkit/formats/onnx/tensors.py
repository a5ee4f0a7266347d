"""Dtypes and tensors of an ONNX file, with weights that lie in other files beside it."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nnkit.errors import FormatError, LimitError
from nnkit.ir import DTYPES, UNKNOWN, Array, DType
from nnkit.limits import MAX_UNPACKED_BYTES


def dtype_of(code: int) -> DType:
    """The NumPy dtype for one of ONNX's numbered element types. Strings are `object`."""
    if code == onnx.TensorProto.UNDEFINED:
        return UNKNOWN
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise FormatError(f"Element type {code} is not known. Run `pip install -U onnx`.") from None


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, path: Path | None) -> Array:
    """The array that a tensor holds. `path` is the model's file, if it has one."""
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a dim is negative")
        if isinstance(tensor, onnx.SparseTensorProto):
            return _densified(tensor, path)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw, dtype = _external_bytes(tensor, path), dtype_of(tensor.data_type)
            if dtype in DTYPES.values():  # no copy, unless the elements must be unpacked
                return np.frombuffer(raw, dtype).reshape(tuple(tensor.dims))
            tensor = onnx.TensorProto(
                name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=raw
            )
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
        raise FormatError(
            f"Tensor {name!r} of shape {list(tensor.dims)} is damaged: {error}. Export the model again."
        ) from None


def _densified(sparse: onnx.SparseTensorProto, path: Path | None) -> Array:
    values, indices = read_tensor(sparse.values, path), read_tensor(sparse.indices, path)
    if math.prod(sparse.dims) * values.itemsize > MAX_UNPACKED_BYTES:
        raise LimitError(
            f"Sparse tensor {sparse.values.name!r} of shape {list(sparse.dims)} is too large to unpack."
        )
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    return dense


def _external_bytes(tensor: onnx.TensorProto, path: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    where = f"The weights {tensor.name!r} are stored in {location!r}"
    if path is None:
        raise FormatError(f"{where}, and a ModelProto has no folder to look in. Load the model by its path.")
    try:
        file = (path.parent / location.replace("\\", "/")).resolve()
        # A model cache links both files into one store, so the folder of the link's target counts too.
        if not any(map(file.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
            raise FormatError(f"{where}, which is outside the model's folder. Move them beside the model.")
        if not file.is_file():
            raise FormatError(f"{where}, which is missing. Put that file in the model's folder.")
        size, offset = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or size - offset
        if not 0 <= offset <= offset + length <= size:
            raise FormatError(
                f"{where} at bytes {offset:,} to {offset + length:,}, but that file has {size:,}. "
                "It is cut off or a Git LFS pointer: download it again."
            )
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(min(length, math.prod(tensor.dims) * dtype_of(tensor.data_type).itemsize))
    except (OSError, RuntimeError) as error:
        raise FormatError(f"{where}, which cannot be read: {error}") from None
