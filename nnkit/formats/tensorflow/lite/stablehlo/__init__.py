"""The StableHLO ops that a TensorFlow Lite file can hold, and the two builtins that share their parts."""

from nnkit.formats.tensorflow.lite.stablehlo import bodies, plain, windows
