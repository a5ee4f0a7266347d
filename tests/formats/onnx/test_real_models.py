from pathlib import Path

import numpy as np
import onnx
import pytest

import nnkit as nk
from nnkit.ops import needs_host
from tests.support import models
from tests.support.onnx_cases import assert_shapes_hold

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"


@pytest.mark.parametrize("name", models.NAMES)
def test_every_shape_and_the_result_match_onnx_runtime(name, model_path):
    pytest.importorskip("onnxruntime")
    model = onnx.load(model_path(name))
    del model.graph.value_info[:]
    graph = nk.load(model)
    assert [node.op for node in graph.nodes if node.dialect != "core"] == []
    assert all(value.shape is not None for value in graph.values.values())
    assert len(graph.data_symbols) == (7 if name == "piper" else 0)
    assert name == "piper" or not any(map(needs_host, graph.nodes))

    feeds = models.feeds(name, second_size=True, batch=2)
    inner = [name for node in model.graph.node if node.op_type != "SplitToSequence" for name in node.output]
    model.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in inner if graph[name] not in graph.outputs
    )
    expected = models.onnx_runtime(model, feeds)
    assert_shapes_hold(graph, feeds | expected)
    for output, result in nk.compile(graph, backend="numpy", optimize=False).run(feeds).items():
        models.assert_matches(result, expected[output], name)


@pytest.mark.parametrize(
    ("name", "backend"),
    [("bvlc_alexnet", "numpy"), ("inception_v1", "numpy"), ("shufflenet", "numpy"), ("squeezenet", "xla")],
)
def test_light_models_match_onnx_runtime(name, backend):
    """Their weights are one repeated number, so the last softmax would hide any error. Its input does not."""
    pytest.importorskip("onnxruntime")
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=model.graph.node[-1].input[0]))
    graph = nk.load(model)
    (image,) = graph.inputs
    feeds = {image.name: np.random.default_rng(0).standard_normal(image.shape, np.float32)}
    (expected,) = models.onnx_runtime(model, feeds).values()
    models.assert_matches(nk.compile(graph, backend=backend)(feeds[image.name]), expected)


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_light_models_lower_to_fixed_shapes_and_match(path):
    graph = nk.load(path)
    assert not graph.problems
    assert all(value.has_fixed_shape for value in graph.values.values())
    pytest.importorskip("onnxruntime")
    feeds = {v.name: np.random.default_rng(0).standard_normal(v.shape, np.float32) for v in graph.inputs}
    for name, expected in models.onnx_runtime(path, feeds).items():
        models.assert_matches(nk.compile(graph).run(feeds)[name], expected)


def test_scopes_come_from_names_and_from_pytorchs_notes(model_path):
    assert nk.load(model_path("minilm")).node("/encoder/layer.0/output/dense/MatMul").scope == (
        "encoder", "layer.0", "output", "dense",
    )  # fmt: skip
    conv = next(node for node in nk.load(model_path("resnet50")).nodes if node.op == "conv")
    assert conv.scope[-3:] == ("embedder", "embedder", "convolution")
    assert conv.origins[0].op == "Conv"
