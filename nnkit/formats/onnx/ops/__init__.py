"""The lowering of each ONNX op, by family. Importing this package registers them all."""

from nnkit.formats.onnx.ops import (
    control,
    elementwise,
    indexing,
    linear,
    movement,
    norms,
    quantization,
    reductions,
    resize,
    sequences,
    sources,
    windows,
)
