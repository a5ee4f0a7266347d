import numpy as np
import pytest

from nnkit.cli import main
from tests.support.models import onnx_runtime
from tests.support.pictures import onnx_file, shapes

TEXT = """<ir_version: 8, opset_import: ["" : 18]>
net (float[N, 4] x) => (float[N, 4] y) { a = Identity(x)  b = Relu(a)  y = Relu(b) }
"""


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.onnxtxt").write_text(TEXT)


def test_optimize_saves_and_prints_before_and_after(capsys):
    assert main(["optimize", "net.onnxtxt", "out.onnx", "--verify", "--opset", "13"]) == 0
    rows = {line.split()[0]: line.split()[1:3] for line in capsys.readouterr().out.splitlines()}
    assert (rows["Identity"], rows["Relu"], rows["nodes"]) == (["1", "0"], ["2", "1"], ["3", "1"])
    assert onnx_runtime("out.onnx", {"x": np.float32([[-1, 0, 1, 2]])})["y"].tolist() == [[0, 0, 1, 2]]


def test_show_summary_and_bench(capsys, tmp_path):
    assert main(["show", "net.onnxtxt"]) == 0
    assert (tmp_path / "net.html").read_text(encoding="utf-8").startswith("<!doctype html>")
    assert main(["summary", "net.onnxtxt", "--shape", "x=batch,4"]) == 0
    assert main(["bench", "net.onnxtxt", "--size", "N=3", "--backend", "numpy", "--runs", "2"]) == 0
    printed = capsys.readouterr()
    assert all(part in printed.out for part in ("y: f32[batch, 4]", "8 * batch", "x [3, 4]", "Median"))
    assert not printed.err


def test_exit_codes(capsys, tmp_path):
    assert main(["summary", "absent.onnx"]) == 1
    assert "absent.onnx" in capsys.readouterr().err
    (tmp_path / "odd.onnxtxt").write_text(TEXT.replace("Identity", "Swirl"))
    assert main(["summary", "odd.onnxtxt"]) == 1
    assert "Swirl" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "net.onnxtxt", "--size", "N"])


def test_show_draws_the_files_own_ops_unless_asked_to_lower(tmp_path):
    for options, ops in (([], ["Identity", "Relu", "Relu"]), (["--lower"], ["identity", "relu", "relu"])):
        assert main(["show", "net.onnxtxt", "-o", "net.svg", *options]) == 0
        drawn = shapes((tmp_path / "net.svg").read_text("utf-8"), "nk-node")
        assert [lines[0].split()[0] for lines in drawn] == ops


def test_show_draws_a_model_with_problems_and_prints_them(capsys, tmp_path):
    (tmp_path / "odd.onnxtxt").write_text(TEXT.replace("Identity", "Swirl"))
    assert main(["show", "odd.onnxtxt"]) == 1
    assert "Unknown op onnx.Swirl" in capsys.readouterr().err
    assert (tmp_path / "odd.html").exists()


def test_show_never_writes_over_a_model(capsys, tmp_path):
    model = onnx_file(tmp_path)
    content = model.read_bytes()
    with pytest.raises(SystemExit, match="2"):
        main(["show", "model.onnx", "-o", "model.onnx"])
    (tmp_path / "model.html").symlink_to(model)
    assert main(["show", "model.onnx"]) == 1
    assert "is the model itself" in capsys.readouterr().err
    assert model.read_bytes() == content
