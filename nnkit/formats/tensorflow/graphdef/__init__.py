"""TensorFlow's GraphDef: the reader, and the lowering of its ops. Importing this registers the dialect."""

from nnkit.formats.tensorflow.graphdef import lists, ops
from nnkit.formats.tensorflow.graphdef.reader import read
from nnkit.formats.tensorflow.ops import register_dialect

register_dialect("tf")
