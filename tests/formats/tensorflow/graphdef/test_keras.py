"""Frozen Keras applications against TensorFlow. These are skipped unless TensorFlow is installed."""

import pytest

pytest.importorskip("tensorflow")
pytest.importorskip("tensorboard")

import tensorflow as tf

import nnkit as nk
from tests.support import keras_models, models


@pytest.mark.parametrize(("name", "size"), [("MobileNetV2", 96), ("ResNet50", 96), ("InceptionV3", 139)])
def test_application_matches_at_two_batch_sizes(name, size, tmp_path):
    frozen = keras_models.freeze(keras_models.application(name, size), tmp_path / "model.pb")
    graph = nk.load(tmp_path / "model.pb")
    program = nk.compile(graph)
    for batch in (1, 3):
        x = keras_models.images(batch, size)
        expected = frozen(tf.constant(x))[0].numpy()
        assert models.relative_error(program(x), expected) < 1e-3
    assert models.relative_error(expected[0], expected[1]) > 0.05  # the result depends on the input
    nk.save(nk.optimize(graph), tmp_path / "model.onnx")
    (saved,) = models.onnx_runtime(tmp_path / "model.onnx", {"x": x}).values()
    assert models.relative_error(saved, expected) < 1e-3


def test_saved_model_error_shows_a_way_to_freeze_that_works(tmp_path, monkeypatch):
    module = tf.Module()
    module.w = tf.Variable([2.0, 3.0])
    serve = tf.function(lambda x: x * module.w).get_concrete_function(tf.TensorSpec([None, 2]))
    tf.saved_model.save(module, str(tmp_path / "saved"), signatures=serve)
    for path in (tmp_path / "saved" / "saved_model.pb", tmp_path / "saved"):
        with pytest.raises(nk.NNKitError, match="SavedModel") as caught:
            nk.load(path)
    monkeypatch.chdir(tmp_path)
    recipe = [line.strip() for line in str(caught.value).splitlines() if line.startswith("    ")]
    exec("\n".join(recipe), {"tf": tf, "folder": "saved"})
    assert nk.compile(nk.load("frozen.pb"), backend="numpy")([[1.0, 1.0]]).tolist() == [[2, 3]]
