"""How many results a node has, and their names and dtypes. The file holds no definitions of its ops."""

from __future__ import annotations

from typing import Any

from nnkit.errors import LimitError
from nnkit.formats.tensorflow.graphdef.protos import dtype_of
from nnkit.ir import DTYPES, UNKNOWN, DType

NAMED_RESULTS = {
    "Merge": ("output", "value_index"),
    "Switch": ("output_false", "output_true"),
    "TopKV2": ("values", "indices"),
    "Unique": ("y", "idx"),
    **{f"FusedBatchNorm{version}": ("y", "batch_mean", "batch_variance") for version in ("", "V2", "V3")},
}
_MOST_RESULTS = 2**16
_RESULT_COUNTS = {"Split": "num_split", "SplitV": "num_split", "Unpack": "num"}
_INDEX_DTYPES = {"Merge": "", "TopKV2": "index_type", "Unique": "out_idx"}  # of the second result
# The dtypes of results that differ from the operands', where no attribute says otherwise.
_USUAL_DTYPES = {
    **dict.fromkeys(("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual"), "bool"),
    **dict.fromkeys(("All", "Any", "IsFinite", "IsInf", "IsNan"), "bool"),
    **dict.fromkeys(("ComplexAbs", "Imag", "Real", "ResizeArea", "ResizeBicubic", "ResizeBilinear"), "f32"),
    **dict.fromkeys(("RFFT", "RFFT2D"), "c64"),
    **dict.fromkeys(("LogicalAnd", "LogicalNot", "LogicalOr"), "bool"),
    **dict.fromkeys(("Bucketize", "Shape", "Size", "Rank"), "i32"),
    **dict.fromkeys(("ArgMax", "ArgMin", "Where"), "i64"),
}


def _listed_dtypes(source: Any) -> list[int]:
    lists = (source.attr[key].list.type for key in ("Tout", "T") if key in source.attr)
    return list(next(lists, ()))


def result_count(source: Any) -> int:
    if (key := _RESULT_COUNTS.get(source.op)) and key in source.attr:
        return limited(source.name, source.attr[key].i)
    return 2 if source.op in ("TopKV2", "Unique") else len(_listed_dtypes(source)) or 1


def limited(name: str, count: int) -> int:
    if not 0 < count <= _MOST_RESULTS:
        raise LimitError(f"Node {name!r} has {count} results, but must have from 1 to {_MOST_RESULTS:,}.")
    return count


def result_dtype(source: Any, index: int) -> DType:
    """What the attributes tell. Lowering finds the dtype itself, unless it must wait for a run."""
    if listed := _listed_dtypes(source):
        return dtype_of(listed[index]) if index < len(listed) else UNKNOWN
    keys = ["out_type", "output_type", "DstT", "Tout", "Tcomplex", "element_dtype"]
    keys += ["type"] * (source.op == "Bitcast")
    usual = _USUAL_DTYPES.get(source.op)
    if source.op in _INDEX_DTYPES and index:
        keys, usual = [_INDEX_DTYPES[source.op]], "i32"
    keys += [] if usual else ["dtype", "Tparams", "T"]
    told = (dtype_of(source.attr[key].type) for key in keys if key in source.attr)
    return next(told, DTYPES.get(usual or "", UNKNOWN))
