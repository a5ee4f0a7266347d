"""The MLPerf Tiny models against LiteRT's reference kernels."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tflite")

import nnkit as nk
from tests.support import models, tflite

NAMES = (
    "ad01_int8", "kws_ref_model", "kws_ref_model_float32", "pretrainedResnet", "pretrainedResnet_quant",
    "vww_96_float", "vww_96_int8",
)  # fmt: skip


def check(name, path, run, count=20):
    rng, (value,) = np.random.default_rng(0), nk.load(path).inputs
    for _ in range(count):
        x = tflite.Tensor([n if type(n) is int else 1 for n in value.shape], value.dtype.name).random(rng)
        (ours,), (theirs,) = run({value.name: x}).values(), tflite.reference(path, [x])
        if theirs.dtype.kind == "f":
            models.assert_matches(ours, theirs, name)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("backend", "optimize"), [("numpy", False), ("numpy", True), ("xla", False), ("xla", True)]
)
@pytest.mark.parametrize("name", NAMES)
def test_matches_litert(name, backend, optimize, model_path):
    path = model_path(f"mlperf-tiny/{name}.tflite")
    check(
        name, path, nk.compile(nk.load(path), backend=backend, optimize=optimize).run, 20 if optimize else 3
    )


@pytest.mark.parametrize("name", NAMES)
def test_saved_as_onnx_matches_litert(name, model_path, tmp_path):
    pytest.importorskip("onnxruntime")
    path = model_path(f"mlperf-tiny/{name}.tflite")
    nk.save(nk.optimize(nk.load(path)), tmp_path / "model.onnx")
    check(name, path, lambda feeds: models.onnx_runtime(tmp_path / "model.onnx", feeds, optimize=True), 3)
