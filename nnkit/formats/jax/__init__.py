"""JAX in and out: `trace` turns a function into a graph, and `to_jax` turns a graph into a function."""

from nnkit.formats.jax import arithmetic, contractions, indexing, structure  # register the lowerings
from nnkit.formats.jax.function import to_jax
from nnkit.formats.jax.trace import trace
