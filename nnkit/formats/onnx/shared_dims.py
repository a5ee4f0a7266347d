"""Whether a file's results can depend on the axes of one name really being equal."""

from __future__ import annotations

from nnkit.ir import Graph, find_op
from nnkit.shapes import Dim

# Nothing that is made of these alone measures one tensor against another, or moves elements by a size.
_SIZE_BLIND = frozenset({"activation", "elementwise", "matmul", "norm", "quantization", "reduction"})


def sizes_meet(source: Graph) -> bool:
    """Whether sizes become data, or an op that minds them reads two inputs, or one with a name twice."""
    roots: dict[str, int] = {}  # a bit for each input that a value comes from
    for index, value in enumerate(source.inputs):
        dims = [size for size in value.shape or () if isinstance(size, Dim)]
        roots[value.name] = (1 if len(set(dims)) == len(dims) else 3) << 2 * index
    for node in source.nodes:
        bits = 0
        for value in node.inputs:
            bits |= roots.get(value.name, 0)
        family = op.family if bits and (op := find_op(node.op)) else ""
        if family in ("shape", "control") or (bits.bit_count() > 1 and family not in _SIZE_BLIND):
            return True
        roots.update((value.name, bits) for value in node.outputs)
    return False
