"""The `xla` backend: neighbouring nodes become one function that JAX compiles."""

from nnkit.backends.xla.backend import XLA
