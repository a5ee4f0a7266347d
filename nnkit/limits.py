"""Bounds on what a model may ask for. Each is far above what real models need."""

MAX_NODES = 1_000_000
"""Nodes in one graph, after functions are inlined."""

MAX_NESTING = 64
"""Depth of subgraphs and function calls."""

MAX_SUBGRAPH_PASSES = 2_000
"""Times that the subgraphs inside one subgraph are lowered while their shapes settle."""

MAX_RANK = 32
"""Axes of one tensor."""

MAX_FORMULA_CHARS = 4_000
"""Length of one dim's formula."""

MAX_FOLDED_BYTES = 256 * 1024
"""How much one constant fold may grow a model."""

MAX_UNPACKED_BYTES = 2**31
"""What the sparse weights and the constants given by one repeated value may unpack to, in one file."""

MAX_TRACKED_ELEMENTS = 128
"""Size of the largest tensor whose contents shape inference follows."""
