"""JAX in and out: `trace` turns a function into a graph, and `to_jax` turns a graph into a function."""

from nnkit.formats.dialects import register_dialect
from nnkit.formats.jax import arithmetic, contractions, indexing, structure
from nnkit.formats.jax.dialect import lower_node
from nnkit.formats.jax.function import to_jax
from nnkit.formats.jax.trace import trace

register_dialect("jax", lower_node)
