"""Nodes saved at another opset than that of their file, against ONNX Runtime on the file itself."""

import numpy as np
import pytest

import nnkit as nk
from tests.support import core_ops
from tests.support.models import onnx_runtime
from tests.support.onnx_cases import Fed, assert_close, one_node
from tests.support.saving import assert_runs_alike, ops_of, saved, session

pytest.importorskip("onnxruntime")

IMAGE, NOTHING = (2, 3, 7, 8), np.float32([])
COVER = {"axes": [2, 3], "mode": "linear"}

CHANGED = [
    *((op, [(2, 3, 4)], 11, {}) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    ("Scatter", [(3, 3), [[1, 0, 2]], (1, 3)], 9, {}),
    ("Upsample", [IMAGE], 7, {"scales": [1.0, 1.0, 2.0, 1.5]}),
    ("Upsample", [IMAGE, Fed([1, 1, 2, 1.5], "f")], 9, {"mode": "linear"}),
    ("Resize", [IMAGE, Fed([1, 1, 0.6, 1.7], "f")], 10, {}),
    ("Resize", [IMAGE, NOTHING, NOTHING, Fed([2, 3, 5, 11])], 11, {}),
    ("Resize", [IMAGE, None, None, [5, 9]], 18, {**COVER, "keep_aspect_ratio_policy": "not_smaller"}),
    ("Resize", [IMAGE, None, None, [5, 9]], 18, {**COVER, "keep_aspect_ratio_policy": "not_larger"}),
    ("RoiAlign", [IMAGE, [[0.5, 1.0, 6.0, 5.5]], [1]], 10, {"output_height": 2}),
    ("GridSample", [IMAGE, (2, 3, 4, 2)], 16, {"mode": "bicubic"}),
    ("GridSample", [IMAGE, (2, 3, 4, 2)], 16, {}),
]


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(("op", "inputs", "opset", "attrs"), CHANGED, ids=[case[0] for case in CHANGED])
def test_an_op_that_has_changed_keeps_its_old_meaning(op, inputs, opset, attrs, lower):
    source, feeds = one_node(op, inputs, opset, **attrs)
    results = session(saved(nk.load(source, lower=lower))).run(None, feeds)
    assert_close(results, list(onnx_runtime(source, feeds).values()))


def test_an_exact_nearest_resize_becomes_a_gather_where_float32_would_move_a_sample():
    call = 'resize(a, axes=(0,), sizes=({},), coordinates="asymmetric", rounding="floor")'
    assert ops_of(assert_runs_alike(core_ops.one_node("f32[14]", call.format(28)))) == ["Resize"]
    assert ops_of(assert_runs_alike(core_ops.one_node("f32[14]", call.format(4)))) == ["Gather"]


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize(
    ("op", "inputs"), [("STFT", [(2, 40, 1), 4, (16,)]), ("DFT", [(2, 6, 5, 1), 8])], ids=["STFT", "DFT"]
)
def test_a_fourier_transform_saves_at_the_opset_of_its_file_and_later(op, inputs, opset):
    source, feeds = one_node(op, inputs, 17)
    graph = nk.optimize(nk.load(source))
    results = session(saved(graph, opset)).run(None, feeds)
    assert_close(results, list(onnx_runtime(source, feeds).values()), atol=1e-4)
    with pytest.raises(nk.NNKitError, match="save with opset=20"):
        saved(graph, 13)
