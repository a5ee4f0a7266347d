"""Whether a file's results can depend on the axes of one name really being equal."""

from __future__ import annotations

from nnkit.formats.dialects import LOWERINGS
from nnkit.ir import Graph, Trait, has_trait
from nnkit.shapes import Dim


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
        lowering = LOWERINGS.get(node.op) if bits and not has_trait(node, Trait.USERS) else None
        is_blind = lowering is not None and lowering.size_blind
        if (lowering and lowering.reads_sizes) or (bits.bit_count() > 1 and not is_blind):
            return True
        roots.update((value.name, bits) for value in node.outputs)
    return False
