"""Which reader a file needs, and what to say about files that are no model at all."""

from __future__ import annotations

import codecs
from pathlib import Path

from nnkit.errors import FormatError, suggest

READERS = {
    ".onnx": "onnx",
    ".onnxtxt": "onnx",
    ".tflite": "tensorflow.lite",
    ".pb": "tensorflow.graphdef",
    ".pbtxt": "tensorflow.graphdef",
    ".nnk": "nnk",
}
_FROM_PYTORCH = "is a PyTorch checkpoint, which holds weights but no graph. Export with torch.onnx.export."
_FROM_KERAS = "is a Keras model. Export it with model.export(path, format='onnx')."
_OTHER_KINDS = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin"), _FROM_PYTORCH),
    **dict.fromkeys((".h5", ".keras"), _FROM_KERAS),
    ".safetensors": "holds weights but no graph. Export the model with torch.onnx.export, or use nk.trace.",
}
_STAND_INS = {
    (b"version https://git-lfs",): "is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.",
    (b"/annex/objects/",): "is a git-annex pointer, not the data. Fetch it with `git annex get`.",
    (b"<!doctype html", b"<html"): "is a web page, not the data. Download it again from its raw link.",
    (b'{"error"', b"entry not found", b"404: not found", b"invalid username or password"): (
        "is a server's error message, not the data. Download it again."
    ),
}
HEAD_BYTES = 256


def format_of(path: Path) -> str:
    """The name of the module in `nnkit.formats` that reads this file."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir() and (path / "saved_model.pb").is_file():
            return READERS[".pb"]
        if path.is_fifo() or path.is_char_device():  # it can be read only once, and may block for ever
            raise FormatError("It is a pipe or a device. Write its content to a file, and load that.")
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
    except FileNotFoundError:
        near = [p.name for p in path.parent.glob("*") if p.suffix.lower() in READERS]
        hint = suggest(path.name, near) if near else "Check the path."
        raise FormatError(f"There is no such file. {hint}") from None
    except OSError as error:
        raise FormatError(f"{error.strerror}. Give the path of a model file that you may read.") from None
    if not head:
        raise FormatError("The file is empty. Download or export it again.")
    if what := stand_in(head):
        raise FormatError(f"The file {what}")
    if b"data.pkl" in head or head.startswith(b"\x80\x02\x8a\x0a"):
        raise FormatError(f"The file {_FROM_PYTORCH}")
    if suffix not in READERS:
        other = f"has no extension that nnkit reads. Name it after its format: {', '.join(READERS)}."
        raise FormatError(f"The file {_OTHER_KINDS.get(suffix, other)}")
    return READERS[suffix]


def stand_in(head: bytes) -> str | None:
    """What a file that starts so is, if a clone or a download left it in place of the real one."""
    text = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    return next((what for starts, what in _STAND_INS.items() if text.startswith(starts)), None)
