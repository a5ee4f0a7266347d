"""TensorFlow's GraphDef: the reader, and the lowering of its ops. Importing this registers the dialect."""

from nnkit.formats.dialects import register_dialect
from nnkit.formats.tensorflow.dialect import late_types
from nnkit.formats.tensorflow.graphdef import lists, own_ops
from nnkit.formats.tensorflow.graphdef.reader import read

register_dialect("tf", own_ops.lower_node, late_types=late_types)
