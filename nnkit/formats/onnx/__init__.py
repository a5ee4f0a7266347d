"""ONNX files: `read` gives a graph of `onnx.*` nodes. Importing this package registers their lowerings."""

from nnkit.formats.onnx import ops
from nnkit.formats.onnx.model import read
