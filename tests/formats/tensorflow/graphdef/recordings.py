"""What TensorFlow gave for each of the cases, kept in one small file so that the tests run without it."""

import dataclasses
import json
import lzma
from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("recordings.json.xz")


@dataclasses.dataclass
class Recording:
    """If TensorFlow refused the feeds, there are no results, and `error` is what our message must say."""

    op: str
    graph: bytes
    feeds: dict
    outputs: list
    results: list
    error: str | None


def _packed(item):
    if isinstance(item, bytes):
        return {"hex": item.hex()}
    if isinstance(item, Recording):
        return vars(item)
    return {"hex": item.tobytes().hex(), "dtype": item.dtype.str, "shape": item.shape}


def _unpacked(fields):
    if "hex" not in fields:
        return fields
    content = bytes.fromhex(fields["hex"])
    return np.frombuffer(content, fields["dtype"]).reshape(fields["shape"]) if "dtype" in fields else content


def write(recordings, version):
    text = json.dumps({"tensorflow": version, "recordings": recordings}, default=_packed)
    PATH.write_bytes(lzma.compress(text.encode(), preset=9 | lzma.PRESET_EXTREME))


def read():
    stored = json.loads(lzma.decompress(PATH.read_bytes()), object_hook=_unpacked)
    return [Recording(**fields) for fields in stored["recordings"]]
