"""The lowering of each ONNX op, by family."""

from nnkit.formats.onnx.ops import (
    activations,
    attention,
    contrib,
    contrib_attention,
    control,
    elementwise,
    indexing,
    linear,
    movement,
    norms,
    quantization,
    rare,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    signal,
    sources,
    windows,
)
