"""Memory planners: from each value's size and lifetime to its offset in one arena."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

_MOST_ALIVE = 200


class Claim(NamedTuple):
    """`size` bytes from step `first` to step `last`, both included. Claims come in order of `first`."""

    size: int  # a multiple of the alignment, so that every offset is one too
    first: int
    last: int


def bump(claims: Sequence[Claim]) -> list[int]:
    """Each after the one before. Nothing is used twice."""
    return list(itertools.accumulate((claim.size for claim in claims), initial=0))[:-1]


def first_fit(claims: Sequence[Claim]) -> list[int]:
    """In order of time, each in the lowest gap between those that are alive."""
    offsets: list[int] = []
    for claim, alive in zip(claims, _alive_at_start(claims), strict=True):
        offsets.append(_lowest_gap(claim.size, ((offsets[i], claims[i].size) for i in alive)))
    return offsets


def wic(claims: Sequence[Claim]) -> list[int]:
    """Weighted interval colouring: largest first, each in the lowest gap between those that it meets."""
    meets: list[list[int]] = []
    for index, alive in enumerate(_alive_at_start(claims)):
        meets.append(alive)
        for other in alive:
            meets[other].append(index)
    offsets: dict[int, int] = {}
    for index in sorted(range(len(claims)), key=lambda i: -claims[i].size):
        taken = ((offsets[other], claims[other].size) for other in meets[index] if other in offsets)
        offsets[index] = _lowest_gap(claims[index].size, taken)
    return [offsets[index] for index in range(len(claims))]


PLANNERS: dict[str, Callable[[Sequence[Claim]], list[int]]] = {
    "bump": bump,
    "first_fit": first_fit,
    "wic": wic,
}


def plan(planner: str, given: Iterable[tuple[int, int, int]]) -> list[int]:
    """The planner's offsets. Comparing all that are alive takes quadratic time, so a crowd is set apart."""
    claims = list(map(Claim._make, given))
    if planner == "bump":
        return bump(claims)
    crowd: set[int] = set()
    ends: list[int] = []
    for index, claim in enumerate(claims):
        while ends and ends[0] < claim.first:
            heapq.heappop(ends)
        if len(ends) < _MOST_ALIVE:
            heapq.heappush(ends, claim.last)
        else:
            crowd.add(index)
    few = [claim for index, claim in enumerate(claims) if index not in crowd]
    offsets = PLANNERS[planner](few)
    top = max((offset + claim.size for offset, claim in zip(offsets, few, strict=True)), default=0)
    planned, apart = iter(offsets), _reuse_equal_sizes([claims[index] for index in sorted(crowd)], top)
    return [next(apart if index in crowd else planned) for index in range(len(claims))]


def _reuse_equal_sizes(claims: Sequence[Claim], top: int) -> Iterator[int]:
    used: dict[int, list[tuple[int, int]]] = {}
    for claim in claims:
        blocks = used.setdefault(claim.size, [])
        if blocks and blocks[0][0] < claim.first:
            offset = heapq.heappop(blocks)[1]
        else:
            offset, top = top, top + claim.size
        heapq.heappush(blocks, (claim.last, offset))
        yield offset


def lower_bound(claims: Sequence[Claim]) -> int:
    """The most bytes that are alive at once. No plan can do with less."""
    changes = sorted([(c.first, c.size) for c in claims] + [(c.last + 1, -c.size) for c in claims])
    return max(itertools.accumulate(change for _, change in changes), default=0)


def _alive_at_start(claims: Sequence[Claim]) -> Iterator[list[int]]:
    """For each claim, the earlier ones that are alive when it starts."""
    alive: list[tuple[int, int]] = []
    for index, claim in enumerate(claims):
        while alive and alive[0][0] < claim.first:
            heapq.heappop(alive)
        yield [other for _, other in alive]
        heapq.heappush(alive, (claim.last, index))


def _lowest_gap(size: int, taken: Iterable[tuple[int, int]]) -> int:
    offset = 0
    for start, length in sorted(taken):
        if offset + size <= start:
            break
        offset = max(offset, start + length)
    return offset
