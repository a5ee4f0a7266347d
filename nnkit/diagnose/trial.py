"""Holding the results of some nodes against those of the nodes that they replace."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Sequence

from nnkit.diagnose.probing import CANNOT_RUN, on_numpy
from nnkit.diagnose.yardstick import Yardstick, tolerance_for
from nnkit.ir import Array, Node, Value
from nnkit.ops.evaluate import Values, read, run_nodes


class Trial:
    """The results of some nodes on given values, to hold the results of other nodes against."""

    def __init__(
        self, nodes: Sequence[Node], ends: Sequence[Value], given: Values, sizes: dict[str, int]
    ) -> None:
        self.nodes, self.ends, self.given, self.sizes = nodes, ends, given, dict(sizes)
        self.values = ChainMap({}, given)
        self.last: Values = {}  # what the nodes last held against these computed
        run_nodes(nodes, self.values, on_numpy(self.sizes))
        self._yardstick = Yardstick(nodes, ends, self.values, self.sizes)

    def agrees(self, nodes: Sequence[Node], ends: Sequence[Value]) -> bool:
        """Whether the results are so close that no more needs to be asked."""
        return not self._beyond_tolerance(nodes, ends)

    def changes(self, nodes: Sequence[Node], ends: Sequence[Value]) -> dict[Value, float]:
        """The ends that differ by more than rounding explains, and by how much."""
        changed = {}
        for end, found in self._beyond_tolerance(nodes, ends).items():
            error = math.inf if found is None else self._yardstick.error(end, found)
            if math.isinf(error) or error > self._yardstick.allowance(end, found, tolerance_for(end.dtype)):
                changed[end] = error
        return changed

    def _beyond_tolerance(self, nodes: Sequence[Node], ends: Sequence[Value]) -> dict[Value, Array]:
        """With what was found for each, or None if the nodes cannot run."""
        self.last = {}
        values = ChainMap(self.last, self.given)
        try:
            run_nodes(nodes, values, on_numpy(dict(self.sizes)))
        except CANNOT_RUN:
            return dict.fromkeys(self.ends)
        suspects = {old: read(new, values) for old, new in zip(self.ends, ends, strict=True)}
        while True:
            suspects = {
                end: found
                for end, found in suspects.items()
                if self._yardstick.error(end, found) > tolerance_for(end.dtype)
            }
            if not suspects or not self._yardstick.sharpen():
                return suspects
