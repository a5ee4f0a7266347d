import numpy as np
import pytest

from nnkit.cli import main
from tests.support.models import onnx_runtime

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
