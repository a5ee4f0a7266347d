"""Which groups a picture opens with."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from nnkit.view.outline import Group, Item

SMALL = 40
"""Boxes that a first view may have."""

_MOST_REVEALED = 4


def first_view(root: Group, shape_ops: bool) -> set[Group]:
    """Unfold from the outside in while the picture stays small. Repeats stay folded."""

    def size(group: Group) -> int:
        return sum(any(shape_ops or not item.arithmetic for item in child.items) for child in group.children)

    unfolded, boxes = set(), size(root)
    tiny = len(root.nodes) <= SMALL // 2
    queue = deque(_groups(root))
    while queue:
        group = queue.popleft()
        is_all = 2 * len(group.items) > len(root.items) and boxes < SMALL // 4
        if (tiny or not group.model) and (is_all or boxes + size(group) - 1 <= SMALL):
            unfolded.add(group)
            boxes += size(group) - 1
            queue += _groups(group)
    return unfolded


def to_depth(root: Group, depth: float) -> set[Group]:
    inner = (to_depth(group, depth - 1) | {group} for group in _groups(root) if depth >= 1)
    return set().union(*inner)


def revealing(parts: Iterable[Item | Group]) -> set[Group]:
    """The groups around the first few of these parts; folded boxes carry the marks of the rest."""
    homes = list(dict.fromkeys(part.parent for part in parts if part.parent))[:_MOST_REVEALED]
    return {group for home in homes for group in (home, *home.ancestors())}


def _groups(group: Group) -> list[Group]:
    return [child for child in group.children if isinstance(child, Group)]
