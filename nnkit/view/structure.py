"""Finding blocks from the wiring alone, for models whose names say nothing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

from nnkit.ir import find_op
from nnkit.view.parts import Item

Tree: TypeAlias = list["int | Tree"]
Units: TypeAlias = Sequence[Sequence[Item]]  # in order; each is one node, or a scope that stays whole

_MOST_SIDE_BY_SIDE = 32
_LONGEST_PERIOD = 24
_SHARED = 4  # a value with more readers, such as a mask, does not tie them into one block


def signature(items: Sequence[Item]) -> Hashable:
    """Equal for blocks with the same ops, weight shapes and result types."""
    nodes = (item.node for item in items if item.node and item.varies)
    counts = Counter(
        (n.op, *(v.shape for v in n.inputs if v.is_constant), *(v.type for v in n.outputs)) for n in nodes
    )
    return frozenset(counts.items()) if counts else object()


def tangles(loose: Sequence[Item], scopes: Units) -> list[list[Item]]:
    """The loose nodes in connected sets, none of which has a scope both before and after it."""
    scope_of = {item: index for index, scope in enumerate(scopes) for item in scope}
    stage: dict[Item, int] = {}  # the last scope that a node waits for
    leader = {item: item for item in loose}

    def find(item: Item) -> Item:
        while leader[item] is not item:
            leader[item] = item = leader[leader[item]]
        return item

    for item in sorted(loose, key=lambda item: item.position):
        sources = [source for source, _ in item.reads if not source.arithmetic]
        stage[item] = max((stage.get(s, scope_of.get(s, -1)) for s in sources), default=-1)
        for source in sources:
            prepares = len(source.readers) == 1 and not source.varies
            if source in stage and (stage[source] == stage[item] or prepares):
                leader[find(source)] = find(item)
    found: dict[Item, list[Item]] = {}
    for item in loose:
        found.setdefault(find(item), []).append(item)
    return list(found.values())


def blocks(units: Units) -> Tree:
    """The units' indices, nested so that no level is too long to take in."""
    tree: Tree = list(range(len(units)))
    if sum(any(not item.arithmetic for item in unit) for unit in units) <= _MOST_SIDE_BY_SIDE:
        return tree
    order = _weights_beside_readers(units)
    segments = _segments(order, _crossings(units, order), units)
    marks = [signature([item for index in segment for item in units[index]]) for segment in segments]
    return _shortened(_by_period([_shortened(list(segment)) for segment in segments], marks))


def _weights_beside_readers(units: Units) -> list[int]:
    """The order of the units, with those that only prepare weights just before their first reader."""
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


def _segments(order: list[int], crossings: list[int], units: Units) -> list[list[int]]:
    """Cut where a single result carries everything on, before the next layer or residual block."""
    cuts = [
        at
        for at in range(1, len(order))
        if crossings[at - 1] <= 1
        and any(item.varies for item in units[order[at - 1]])
        and (crossings[at] > 1 or not _is_light(units[order[at]]))
    ]
    return [order[start:stop] for start, stop in pairwise([0, *cuts, len(order)])]


def _is_light(unit: Sequence[Item]) -> bool:
    """Whether it belongs with the layer before it, as a bias or an activation does."""
    op = find_op(unit[0].node.op) if len(unit) == 1 and unit[0].node and unit[0].varies else None
    return op is not None and op.family in ("activation", "elementwise", "norm", "quantization")


def _by_period(segments: list[Tree], marks: list[Hashable]) -> Tree:
    """Join segments that repeat as a pattern, such as attention, norm, feed-forward, norm."""
    known: dict[Hashable, int] = {}
    kinds = [known.setdefault(mark, len(known)) for mark in marks]
    tree: Tree = []
    at = 0
    while at < len(segments):
        period, times = _longest_repeat(kinds, at)
        step = period if times == 1 or len(segments[at]) > 1 or period > 1 else times  # one op over and over
        for start in range(at, at + period * times, step):
            tree.append(_single(_shortened([_single(segment) for segment in segments[start : start + step]])))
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
