"""Sorting items into groups: by their scopes, else by their wiring, with repeats put behind one box."""

from __future__ import annotations

from itertools import groupby, takewhile

from nnkit.ir.expansions import expansions
from nnkit.view import structure
from nnkit.view.labels import clip, op_text
from nnkit.view.parts import Group, Item

_DEEPEST = 24
_MOST_ENDS = 8
_LARGE = 100  # nodes
_FEW_PIECES = 6


def nest(items: list[Item], depth: int = 0) -> list[Item | Group]:
    """The children of the group that holds these items, whose paths agree up to `depth`."""
    _adopt_strays(items, depth)
    scopes: dict[str | Item, list[Item]] = {}
    for item in items:
        is_scoped = depth < min(len(item.path), _DEEPEST)
        scopes.setdefault(item.path[depth] if is_scoped else item, []).append(item)
    children: list[Item | Group] = []
    for label, members in scopes.items():
        if isinstance(label, Item) or not _holds_together(members):
            children += members
            continue
        inner, loose = nest(members, depth + 1), False
        if len(inner) == 1 and isinstance(only := inner[0], Group):
            label, inner, loose = label if only.loose else f"{label}/{only.label}", only.children, only.loose
        children.append(Group("", label=label, children=inner, loose=loose))
    children.sort(key=lambda child: max((item.varies, item.position) for item in child.items)[1])
    return _fold_repeats(_find_blocks(_gather_expansions(_gather_loose(children))))


def _adopt_strays(items: list[Item], depth: int) -> None:
    """Exporters leave some nodes outside their scope. Those with the scope on both sides go back in."""
    strays = [item for item in items if item.node and len(item.path) <= depth]
    scoped = [[item] for item in items if len(item.path) > depth]
    if len(scoped) < _LARGE:
        return
    for tangle in structure.tangles(strays, scoped):
        inside = set(tangle)
        before = [s.path for item in tangle for s, _ in item.reads if s not in inside and s.varies]
        after = [r.path for item in tangle for r, _ in item.readers if r not in inside and r.varies]
        agreed = takewhile(lambda words: len(set(words)) == 1, zip(*before, *after, strict=False))
        shared = tuple(words[0] for words in agreed) if before and after else ()
        if len(shared) > depth:
            for item in tangle:
                item.path = shared


def _holds_together(members: list[Item]) -> bool:
    """Whether a scope is worth a box: a single op is not, however often it is used."""
    inside = {item for item in members if not item.arithmetic}
    return any(source in inside for item in inside for source, _ in item.reads)


def _gather_loose(children: list[Item | Group]) -> list[Item | Group]:
    """Between large scopes, put each tangle of loose nodes, such as those that build a mask, in a box."""
    loose = [child for child in children if isinstance(child, Item) and child.node]
    scopes = [child.items for child in children if isinstance(child, Group)]
    if sum(map(len, scopes)) < max(_LARGE, len(loose)):
        return children
    gathered: dict[Item | Group, Group | None] = {}
    for tangle in structure.tangles(loose, scopes):
        ops = [op_text(item.node.op) for item in tangle if item.node and not item.arithmetic]
        if len(ops) > 3:
            gathered |= dict.fromkeys(tangle)
            ops = [op for op in ops if op not in ("identity", "reshape")] or ops
            inner = _find_blocks(_gather_expansions([*tangle]))
            gathered[tangle[-1]] = Group("", label=f"{ops[0]} … {ops[-1]}", children=inner, loose=True)
    return _replaced(children, gathered)


def _gather_expansions(children: list[Item | Group]) -> list[Item | Group]:
    """A conv that a pass wrote out as dozens of slices and sums is still one box."""
    items = {child.node: child for child in children if isinstance(child, Item) and child.node}
    gathered: dict[Item | Group, Group | None] = {}
    for name, nodes in expansions(list(items)).items():
        pieces = [items[node] for node in nodes]
        if sum(not piece.arithmetic for piece in pieces) > _FEW_PIECES:
            label = name.lstrip("/").removeprefix("/".join(nodes[0].scope) + "/")
            gathered |= dict.fromkeys(pieces)
            gathered[pieces[-1]] = Group("", label=label, children=[*pieces], loose=True)
    return _replaced(children, gathered)


def _replaced(children: list[Item | Group], new: dict[Item | Group, Group | None]) -> list[Item | Group]:
    return [kept for child in children if (kept := new.get(child, child))]


def _find_blocks(children: list[Item | Group]) -> list[Item | Group]:
    """Where scopes leave too many nodes side by side, group them by how they are wired."""
    ends = [child for child in children if isinstance(child, Item) and not child.node]
    units = [child for child in children if isinstance(child, Group) or child.node]
    blocks = structure.blocks([unit.items for unit in units])

    def build(tree: structure.Tree) -> list[Item | Group]:
        parts: list[Item | Group] = []
        for branch in tree:
            if isinstance(branch, int):
                parts.append(units[branch])
            else:
                number = sum(isinstance(part, Group) for part in parts) + 1
                parts.append(Group("", label=f"block {number}", children=_fold_repeats(build(branch))))
        return parts

    return [*_fold_ends(ends), *build(blocks)]


def _fold_ends(ends: list[Item]) -> list[Item | Group]:
    """A decoder has dozens of inputs and outputs for its cache; they would make the picture very wide."""
    parts: list[Item | Group] = []
    for kind, run in groupby(sorted(ends, key=lambda end: end.kind), key=lambda end: end.kind):
        alike = list(run)
        if len(alike) > _MOST_ENDS:
            alike, rest = alike[:3], alike[3:]
            parts.append(Group("", label=f"{len(rest)} more {kind}s", children=[*rest], loose=True))
        parts += alike
    return parts


def _fold_repeats(children: list[Item | Group]) -> list[Item | Group]:
    """Of like groups in a row, keep the first and put the rest behind one box."""
    groups = [child for child in children if isinstance(child, Group) and child.nodes and not child.loose]
    folded: dict[Item | Group, Group | None] = {}
    for _, run in groupby(groups, key=lambda group: structure.signature(group.items)):
        first, *rest = run
        for other in rest:
            other.model = first
        if len(rest) > 1:
            label = f"{clip(rest[0].label, 24)} … {clip(rest[-1].label, 24)}"
            folded |= dict.fromkeys(rest)
            folded[rest[-1]] = Group("", label=label, children=list(rest), model=first, copies=len(rest))
    return _replaced(children, folded)
