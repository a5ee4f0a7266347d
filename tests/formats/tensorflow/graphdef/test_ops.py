"""Every op against what TensorFlow gave for it. After changing `cases.py`, run `record.py`."""

import numpy as np
import pytest

pytest.importorskip("tensorboard")

from tensorboard.compat.proto.graph_pb2 import GraphDef

import nnkit as nk
from nnkit.formats.dialects import LOWERINGS
from tests.formats.tensorflow.graphdef import recordings
from tests.support import models
from tests.support.results import assert_close, evaluated

RECORDINGS = recordings.read()
CONTROL = [each for each in RECORDINGS if each.op in ("Assert", "CheckNumerics", "Merge", "Switch")]


def each_of(chosen):
    return pytest.mark.parametrize(
        "recording", chosen, ids=lambda each: each.op + "-refused" * bool(each.error)
    )


def loaded(recording, folder):
    (folder / "model.pb").write_bytes(recording.graph)
    return nk.load(folder / "model.pb", inputs=list(recording.feeds), outputs=recording.outputs)


def check(recording, run):
    if recording.error:
        with pytest.raises(nk.NNKitError, match=recording.error):
            run()
    else:
        doubles = all(array.dtype == np.float64 for array in recording.results)
        assert_close(run(), recording.results, tolerance=1e-12 if doubles else 2e-5)


@each_of(RECORDINGS)
def test_op_does_what_tensorflow_does(recording, tmp_path):
    proto = GraphDef.FromString(recording.graph)
    nodes = [*proto.node, *(node for function in proto.library.function for node in function.node_def)]
    assert recording.op in {node.op for node in nodes}
    graph, arrays = loaded(recording, tmp_path), list(recording.feeds.values())
    check(recording, lambda: evaluated(graph, arrays))
    check(recording, lambda: evaluated(nk.optimize(graph), arrays))


@each_of(CONTROL)
def test_checks_and_branches_survive_saving_and_xla(recording, tmp_path):
    nk.save(loaded(recording, tmp_path), tmp_path / "model.nnk")
    program = nk.compile(nk.load(tmp_path / "model.nnk"), backend="xla")
    check(recording, lambda: list(map(program.run(recording.feeds).get, recording.outputs)))


@each_of([*CONTROL, *(each for each in RECORDINGS if each.error and each.op.startswith("Gather"))])
def test_checks_and_branches_survive_as_onnx(recording, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    nk.save(nk.optimize(loaded(recording, tmp_path)), tmp_path / "model.onnx")
    if recording.error:
        errors = onnxruntime.capi.onnxruntime_pybind11_state
        with pytest.raises((errors.InvalidArgument, errors.Fail), match=r"out of data bounds|invalid index"):
            models.onnx_runtime(tmp_path / "model.onnx", recording.feeds, optimize=True)
    else:
        results = models.onnx_runtime(tmp_path / "model.onnx", recording.feeds, optimize=True)
        assert_close(results.values(), recording.results)


@each_of([each for each in CONTROL if not each.error])
def test_ends_are_found_among_the_nodes_that_only_steer(recording, tmp_path):
    (tmp_path / "model.pb").write_bytes(recording.graph)
    graph = nk.load(tmp_path / "model.pb")
    assert {value.name for value in graph.outputs} <= {name.removesuffix(":0") for name in recording.outputs}


def test_every_op_has_a_case():
    nk.ir.find_op("tf.Add")
    supported = {name[3:] for name in LOWERINGS if name.startswith("tf.") and name[3].isupper()}
    assert supported == {recording.op for recording in RECORDINGS}


def test_recordings_are_those_of_the_cases_and_the_installed_tensorflow():
    pytest.importorskip("tensorflow")
    from tests.formats.tensorflow.graphdef import cases, record

    for case, stored in zip(cases.CASES, RECORDINGS, strict=True):
        fresh = record.recorded(case)
        assert (fresh.op, fresh.error) == (stored.op, stored.error)
        assert_close([*fresh.feeds.values(), *fresh.results], [*stored.feeds.values(), *stored.results])
