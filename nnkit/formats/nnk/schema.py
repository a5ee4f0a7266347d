"""What the writer and the reader of `.nnk` agree on. The field order of each record is part of the format."""

from __future__ import annotations

from functools import cache

import ml_dtypes
import numpy as np

from nnkit.formats.nnk.signature import SavedSignature
from nnkit.ir import UNKNOWN, DType, Origin, Problem
from nnkit.ops.contents import Ratio
from nnkit.shapes import Constraint, Relation

ALIGNMENT = 64
RECORDS = {cls.__name__: cls for cls in (Origin, Problem, Constraint, Relation, Ratio, SavedSignature)}
GRAPH_FIELDS = ("raw_constraints", "problems", "defaults", "metadata")
KEYS = {"raw_constraints": "requirements"}  # where a field has another name in the file
NODE_FIELDS = ("attrs", "scope", "origins", "defines", "annotations")


def dtype_text(dtype: DType) -> str:
    return "?" if dtype == UNKNOWN else {"O": "object", "T": "text", "U": "str"}.get(dtype.kind, dtype.name)


@cache
def _dtypes() -> dict[str, DType]:
    extra = (
        kind for kind in vars(ml_dtypes).values() if isinstance(kind, type) and issubclass(kind, np.generic)
    )
    dtypes = [UNKNOWN, *map(np.dtype, (*"?bBhHiIqQlLefdFDOTU", *extra))]
    return {dtype_text(dtype): dtype for dtype in dtypes}


def parse_dtype(text: str) -> DType:
    return _dtypes()[text]
