"""The lowerings of the ops that TensorFlow and TensorFlow Lite share."""

from nnkit.formats.tensorflow.shared_ops import (
    arithmetic,
    control,
    indexing,
    movement,
    segments,
    spatial,
    spectra,
)
