"""TensorFlow Lite: the reader, and the lowering of its ops. Importing this package registers the dialect."""

from nnkit.formats.tensorflow.lite import (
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
from nnkit.formats.tensorflow.lite.dispatch import lower_node
from nnkit.formats.tensorflow.lite.reader import read
from nnkit.formats.tensorflow.ops import register_dialect

register_dialect("tflite", lower_node)
