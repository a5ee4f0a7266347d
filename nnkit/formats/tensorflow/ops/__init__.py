"""The ops that TensorFlow and TensorFlow Lite share, and the way both dialects define theirs."""

from nnkit.formats.tensorflow.ops import arithmetic, control, indexing, movement, segments, spatial, spectra
from nnkit.formats.tensorflow.ops.dialect import lowers, register_dialect, require_package
