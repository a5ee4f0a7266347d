"""A composite op does what its parts say, on every backend."""

import numpy as np
import pytest

import nnkit as nk
from nnkit.ir import OPS, emit
from nnkit.ops.composite import composite

ROWS = np.float32([[1, 3, 2], [6, 5, 4]])
CASES = {
    "a wildcard": (lambda x: emit("reshape", x, shape=(-1,)), "f32", ROWS, ROWS.ravel()),
    "two results": (lambda x: emit("top_k", x, k=1, axis=-1)[0], "f32", ROWS, [[3], [6]]),
    "a size": (lambda x: x * x.shape[0], "f32", ROWS, 2 * ROWS),
    "wide indices": (lambda x: emit("argmax", x, axis=1) * 2**32, "f32", ROWS, [2**32, 0]),
    # 100 * 100 wraps around to 16.
    "narrow steps": (lambda x: emit("reduce_mean", x, axes=(1,)) * 100 / 7, "i8", np.int8([[100] * 3]), [2]),
    "half a word": (
        lambda x: emit("bitcast", x, dtype="int16"),
        "f16",
        np.float16(ROWS),
        np.float16(ROWS).view("i2"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_parts_mean_what_they_mean_in_a_graph(case, monkeypatch):
    parts, dtype, x, expected = CASES[case]
    monkeypatch.setitem(OPS, "trial", None)  # so that the op goes afterwards
    composite("trial", "other")(parts)
    graph = nk.parse(f"graph(x: {dtype}[n, 3]) {{\n y = trial(x)\n return y }}")
    for backend in ("numpy", "native"):
        np.testing.assert_array_equal(nk.compile(graph, backend=backend)(x), expected)
