"""ONNX files: `read` gives a graph of `onnx.*` nodes. Importing this package registers their lowerings."""

from nnkit.formats.dialects import register_dialect
from nnkit.formats.onnx import ops
from nnkit.formats.onnx.dialect import lower_node, misuse
from nnkit.formats.onnx.reader import read
from nnkit.formats.onnx.schemas import output_types

register_dialect("onnx com", lower_node, misuse=misuse, late_types=output_types)
