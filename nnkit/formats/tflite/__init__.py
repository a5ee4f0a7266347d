"""TensorFlow Lite: the reader, and the lowering of its ops. Importing this package registers the dialect."""

from nnkit.formats.tf_common import register_dialect
from nnkit.formats.tflite import (
    draws,
    float_ops,
    integer_ops,
    layers,
    lookups,
    recurrent,
    stablehlo,
    suppression,
    tables,
)
from nnkit.formats.tflite.dispatch import lower_node
from nnkit.formats.tflite.reader import read

register_dialect("tflite", lower_node)
