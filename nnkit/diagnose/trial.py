"""Telling a wrong result from one that only rounds differently."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from nnkit.diagnose.probing import CANNOT_RUN, SEED, Values, difference, read, run_nodes, tolerance_for
from nnkit.ir import Array, Node, Value, is_float

_NOISE_IN_ULPS = 4
_NOISY_RUNS = 2
_MARGIN = 4  # how many times the noise a difference must be to count


class Trial:
    """The results of some nodes on given values, to hold the results of other nodes against."""

    def __init__(
        self, nodes: Sequence[Node], ends: Sequence[Value], given: Values, sizes: dict[str, int]
    ) -> None:
        self.nodes, self.ends, self.given, self.sizes = nodes, ends, given, dict(sizes)
        self.values = ChainMap({}, given)
        self.last: Values = {}  # what the nodes last held against these computed
        run_nodes(nodes, self.values, self.sizes)

    def agrees(self, nodes: Sequence[Node], ends: Sequence[Value]) -> bool:
        """Whether the results are so close that no more needs to be asked."""
        return not self._beyond_tolerance(nodes, ends)

    def changes(self, nodes: Sequence[Node], ends: Sequence[Value]) -> dict[Value, float]:
        """The ends that differ by more than rounding explains, and by how much."""
        suspects = self._beyond_tolerance(nodes, ends).items()
        return {
            end: error for end, error in suspects if math.isinf(error) or error > _MARGIN * self._noise[end]
        }

    def _beyond_tolerance(self, nodes: Sequence[Node], ends: Sequence[Value]) -> dict[Value, float]:
        return {
            end: error for end, error in self._errors(nodes, ends).items() if error > tolerance_for(end.dtype)
        }

    def _errors(self, nodes: Sequence[Node], ends: Sequence[Value], alter: Any = None) -> dict[Value, float]:
        self.last = {}
        values = ChainMap(self.last, self.given)
        try:
            run_nodes(nodes, values, dict(self.sizes), alter)
        except CANNOT_RUN:
            return dict.fromkeys(self.ends, math.inf)
        pairs = zip(self.ends, ends, strict=True)
        return {old: difference(read(old, self.values), read(new, values)) for old, new in pairs}

    @cached_property
    def _noise(self) -> dict[Value, float]:
        """How far each end moves when every float on the way is rounded a little differently."""
        random, kept = np.random.default_rng(SEED), self.last

        def jitter(value: Value, array: Array) -> Array:
            if value.sequence or not is_float(array.dtype):
                return array
            step = _NOISE_IN_ULPS * float(ml_dtypes.finfo(array.dtype).eps)
            moved = (array * (1 + step * random.uniform(-1, 1, array.shape))).astype(array.dtype)
            return np.where(
                array == np.round(array), array, moved
            )  # whole numbers are exact, and may be sizes

        runs = [self._errors(self.nodes, self.ends, jitter) for _ in range(_NOISY_RUNS)]
        self.last = kept
        return {end: max((run[end] for run in runs if run[end] < math.inf), default=0) for end in self.ends}
