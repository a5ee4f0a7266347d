"""TensorFlow's GraphDef: the reader, and the lowering of its ops. Importing this registers the dialect."""

from nnkit.formats.tensorflow import lists, ops
from nnkit.formats.tensorflow.reader import read
from nnkit.formats.tf_common import register_dialect

register_dialect("tf")
