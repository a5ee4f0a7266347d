"""Saving does to a path what `open` would, and loading finds the right weights or says why not."""

import os
import stat
import threading

import numpy as np
import onnx
import pytest

import nnkit as nk
from nnkit.formats.onnx import export

pytestmark = pytest.mark.skipif(os.name != "posix", reason="modes, links and pipes are POSIX's")

GRAPH = nk.parse("graph g(x: f32[2]) { y = relu(x) \n return y }")
SAVERS = {
    **{name: lambda path: nk.save(GRAPH, path) for name in ("m.onnx", "m.nnk", "m.dot")},
    "costs.json": lambda path: nk.Costs([("xla", "add f32", 1, 1.0)]).save(path),
}
every_saver = pytest.mark.parametrize(("name", "save"), SAVERS.items(), ids=SAVERS)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def adding(value, size=512):
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 17]> g (float[{size}] x) => (float[?] y) {{ y = Add(x, w) }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(size, value, "f"), "w"))
    return model


def save_with_data(model, path, **options):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0, **options)


@every_saver
@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o666])
def test_a_save_keeps_the_mode_and_the_owner(tmp_path, name, save, wanted):
    path = tmp_path / name
    path.write_text("old")
    path.chmod(wanted)
    os.utime(path, (0, 0))
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    old = path.stat()
    save(path)
    new = path.stat()
    assert (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)
    assert path.read_bytes() != b"old" and new.st_mtime > 0 and list(tmp_path.iterdir()) == [path]


def test_a_new_file_gets_the_mode_that_open_gives(tmp_path):
    (tmp_path / "opened").write_text("")
    nk.save(GRAPH, tmp_path / "m.onnx")
    assert mode(tmp_path / "m.onnx") == mode(tmp_path / "opened")


@every_saver
def test_a_read_only_file_is_refused(tmp_path, name, save):
    path = tmp_path / name
    path.write_text("the only copy")
    path.chmod(0o444)
    with pytest.raises(nk.NNKitError, match="read-only"):
        save(path)
    assert path.read_text() == "the only copy" and list(tmp_path.iterdir()) == [path]


@every_saver
def test_a_pipe_is_written_into(tmp_path, name, save):
    save(tmp_path / name)
    pipe, received = tmp_path / f"pipe_{name}", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    save(pipe)
    reader.join(10)
    assert pipe.is_fifo() and received == [(tmp_path / name).read_bytes()]
    with pytest.raises(nk.NNKitError, match="pipe or a device"):
        nk.load(pipe)


@every_saver
def test_odd_paths_work_or_are_refused_in_words(tmp_path, monkeypatch, name, save):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    os.mkdir("home")
    os.mkdir(f"folder_{name}")
    os.symlink(f"loop_{name}", f"loop_{name}")
    save(f"~/{name}")
    save(f"~backup_{name}")
    assert os.listdir("home") == [name] and os.path.isfile(f"~backup_{name}")
    for path in (f"loop_{name}", f"folder_{name}", "a" * 300 + name, f"nul\0{name}", f"home/{name}/{name}"):
        for action in (save, nk.load, nk.Costs.load):
            with pytest.raises(nk.NNKitError):
                action(path)


def test_tilde_is_the_home_for_reading_and_for_profiles(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    SAVERS["costs.json"]("~/costs.json")
    assert len(nk.Costs.load("~/costs.json").rows) == 1
    nk.compile(GRAPH, backend="numpy").profile().save("~/trace.json")
    assert (tmp_path / "trace.json").exists()


def test_a_name_that_is_not_utf8_loads_and_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_INLINE_BYTES", 0)
    path = tmp_path / os.fsdecode(b"caf\xe9.onnx")
    path.write_bytes(adding(1).SerializeToString())
    nk.save(nk.load(path), path)
    assert nk.load(path).name == "caf\ufffd" and nk.load(path).constants["w"].sum() == 512


def test_large_weights_go_beside_the_target_of_a_link_and_stay_private(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MOST_INLINE_BYTES", 0)
    link = tmp_path / "latest.onnx"
    for version in (1, 2):
        target = tmp_path / f"v{version}" / "model.onnx"
        target.parent.mkdir()
        target.touch(0o600)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        nk.save(nk.load(adding(version)), link)
    assert link.is_symlink() and nk.load(link).constants["w"][0] == 2
    for version in (1, 2):
        model = onnx.load(tmp_path / f"v{version}" / "model.onnx")
        assert onnx.numpy_helper.to_array(model.graph.initializer[0])[0] == version
        assert mode(tmp_path / f"v{version}" / "model.onnx.data") == 0o600


def test_a_link_finds_its_weights_on_either_side_but_never_picks_between_two(tmp_path):
    link, beside_link, beside_target = tmp_path / "latest.onnx", tmp_path / "m.data", tmp_path / "v2/m.data"
    save_with_data(adding(2), tmp_path / "v2/m.onnx")
    link.symlink_to("v2/m.onnx")
    assert nk.load(link).constants["w"][0] == 2
    beside_link.write_bytes(beside_target.read_bytes())
    assert nk.load(link).constants["w"][0] == 2
    np.ones(512, "f").tofile(beside_link)
    with pytest.raises(nk.NNKitError, match="two such files that differ"):
        nk.load(link)
    beside_target.unlink()
    assert nk.load(link).constants["w"][0] == 1


@pytest.mark.parametrize("size", [1, 16, 512])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"version https://git-lfs.github.com/spec/v1\r\noid sha256:{'0' * 64}\r\n", "git lfs pull"),
        ("/annex/objects/SHA256E-s64--" + "0" * 64, "git annex get"),
        ("\ufeff\n<!DOCTYPE html>" + " " * 4096, "web page"),
        ("Entry not found", "error message"),
    ],
    ids=["lfs", "annex", "page", "error"],
)
def test_a_stand_in_is_never_read_as_weights(tmp_path, size, content, cause):
    save_with_data(adding(1, size), tmp_path / "m.onnx", all_tensors_to_one_file=False)
    (tmp_path / "w").write_text(content, encoding="utf-8")
    with pytest.raises(nk.NNKitError, match=f"'w'.*{cause}"):
        nk.load(tmp_path / "m.onnx")


def test_weights_with_more_bytes_than_their_type_needs_are_refused(tmp_path):
    model = adding(1)
    save_with_data(model, tmp_path / "m.onnx")
    model.graph.initializer[0].data_type = onnx.TensorProto.FLOAT16
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(nk.NNKitError, match="2,048 bytes"):
        nk.load(tmp_path / "m.onnx")
