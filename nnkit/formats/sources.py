"""Which reader a file needs, and what to say about files that are no model at all."""

from __future__ import annotations

from pathlib import Path

from nnkit.errors import FormatError, suggest

READERS = {
    ".onnx": "onnx",
    ".onnxtxt": "onnx",
    ".tflite": "tflite",
    ".pb": "tensorflow",
    ".pbtxt": "tensorflow",
    ".nnk": "nnk",
}
_FROM_PYTORCH = "is a PyTorch checkpoint, which holds weights but no graph. Export with torch.onnx.export."
_FROM_KERAS = "is a Keras model. Export it with model.export(path, format='onnx')."
_OTHER_KINDS = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin"), _FROM_PYTORCH),
    **dict.fromkeys((".h5", ".keras"), _FROM_KERAS),
    ".safetensors": "holds weights but no graph. Export the model with torch.onnx.export, or use nk.trace.",
}


def format_of(path: Path) -> str:
    """The name of the module in `nnkit.formats` that reads this file."""
    if (path / "saved_model.pb").is_file():
        return "tensorflow"
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file:
            head = file.read(256)
    except FileNotFoundError:
        near = [p.name for p in path.parent.glob("*") if p.suffix.lower() in READERS]
        hint = suggest(path.name, near) if near else "Check the path."
        raise FormatError(f"There is no such file. {hint}") from None
    except OSError as error:
        raise FormatError(f"{error.strerror}. Give the path of a model file that you may read.") from None
    if not head:
        raise FormatError("The file is empty. Download or export it again.")
    if head.startswith(b"version https://git-lfs"):
        raise FormatError("The file is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
    if head.lstrip()[:14].lower().startswith((b"<!doctype html", b"<html")):
        raise FormatError("The file is a web page, not the model. Download it again from its raw link.")
    if b"data.pkl" in head or head.startswith(b"\x80\x02\x8a\x0a"):
        raise FormatError(f"The file {_FROM_PYTORCH}")
    if suffix not in READERS:
        other = f"has no extension that nnkit reads. Name it after its format: {', '.join(READERS)}."
        raise FormatError(f"The file {_OTHER_KINDS.get(suffix, other)}")
    return READERS[suffix]
