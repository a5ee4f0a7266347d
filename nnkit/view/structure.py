"""Finding blocks from the wiring alone, for models whose names say nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from nnkit.view.outline import Item

Tree: TypeAlias = list["int | Tree"]
Units: TypeAlias = Sequence[Sequence["Item"]]  # in order; each is one node, or a scope that stays whole

_MOST_SIDE_BY_SIDE = 32
_LONGEST_PERIOD = 24
_SHARED = 4  # a value with more readers, such as a mask, does not tie them into one block


def signature(items: Sequence[Item]) -> Hashable:
    """Equal for blocks with the same ops, weight shapes and result types."""
    nodes = (item.node for item in items if item.node and item.varies)
    return frozenset(
        Counter(
            (n.op, *(v.shape for v in n.inputs if v.is_constant), *((v.dtype, v.shape) for v in n.outputs))
            for n in nodes
        ).items()
    ) or id(items)


def blocks(units: Units) -> Tree:
    """The units' indices, nested so that no level is too long to take in."""
    tree: Tree = list(range(len(units)))
    if sum(any(not item.arithmetic for item in unit) for unit in units) <= _MOST_SIDE_BY_SIDE:
        return tree
    order = _weights_beside_readers(units)
    segments = _segments(order, _crossings(units, order), [any(i.varies for i in unit) for unit in units])
    marks = [signature([item for index in segment for item in units[index]]) for segment in segments]
    return _shortened(_by_period([_shortened(list(segment)) for segment in segments], marks))


def _weights_beside_readers(units: Units) -> list[int]:
    """The order of the units, with those that only prepare weights or sizes just before their first reader."""
    owner = {item: index for index, unit in enumerate(units) for item in unit}
    place = list(range(len(units)))
    for index in reversed(place):
        if not any(item.varies for item in units[index]):
            readers = (owner[r] for item in units[index] for r, _ in item.readers if r in owner)
            place[index] = min((place[r] for r in readers if r > index), default=index)
    return sorted(range(len(units)), key=place.__getitem__)


def _crossings(units: Units, order: list[int]) -> list[int]:
    """For the gap after each unit, how many nodes' results cross it."""
    place = {item: at for at, index in enumerate(order) for item in units[index]}
    changes = [0] * (len(order) + 1)
    for item, at in place.items():
        readers = {place[reader] for reader, _ in item.readers if reader in place and reader.varies} - {at}
        if item.varies and 0 < len(readers) <= _SHARED and max(readers) > at:
            changes[at] += 1
            changes[max(readers)] -= 1
    return list(accumulate(changes))


def _segments(order: list[int], crossings: list[int], varies: list[bool]) -> list[list[int]]:
    """Cut wherever a single result carries everything on: around residual blocks, and along chains."""
    cuts = [at + 1 for at, index in enumerate(order[:-1]) if crossings[at] <= 1 and varies[index]]
    return [order[start:stop] for start, stop in pairwise([0, *cuts, len(order)])]


def _by_period(segments: list[Tree], marks: list[Hashable]) -> Tree:
    """Join segments that repeat as a pattern, such as attention, norm, feed-forward, norm."""
    known: dict[Hashable, int] = {}
    kinds = [known.setdefault(mark, len(known)) for mark in marks]
    tree: Tree = []
    at = 0
    while at < len(segments):
        period, times = _longest_repeat(kinds, at)
        if times > 1 and period == len(segments[at]) == 1:  # one op over and over is no block
            tree += [segment[0] for segment in segments[at : at + times]]
        elif (
            period == 1
            and len(segments[at]) == 1
            and tree
            and isinstance(tree[-1], list)
            and at + 1 < len(segments)
            and len(segments[at + 1]) > 1
        ):
            tree[-1].append(segments[at][0])  # the activation after a residual block
        else:
            for start in range(at, at + period * times, period):
                parts = [_single(segment) for segment in segments[start : start + period]]
                tree.append(_single(parts))
        at += period * times
    return tree


def _longest_repeat(kinds: list[int], at: int) -> tuple[int, int]:
    best = 1, 1
    for period in range(1, _LONGEST_PERIOD + 1):
        pattern, times = kinds[at : at + period], 1
        while kinds[at + times * period : at + (times + 1) * period] == pattern:
            times += 1
        if times > 1 and period * times > math.prod(best):
            best = period, times
    return best


def _single(tree: Tree) -> int | Tree:
    return tree[0] if len(tree) == 1 else tree


def _shortened(tree: Tree) -> Tree:
    """The last resort: equal pieces."""
    while len(tree) > 2 * _MOST_SIDE_BY_SIDE:
        size = min(math.isqrt(len(tree)) + 1, _MOST_SIDE_BY_SIDE)
        tree = [_single(tree[start : start + size]) for start in range(0, len(tree), size)]
    return tree
