"""A graph as a tree of groups, with its subgraphs opened out: what can be drawn, folded and searched."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby, takewhile

from nnkit.errors import GraphError, suggest
from nnkit.ir import Graph, Names, Node, Value, is_float
from nnkit.view import structure
from nnkit.view.labels import clip

_DEEPEST = 24
_MOST_ENDS = 8
_LARGE = 100  # nodes


@dataclass(eq=False, repr=False)
class Part:
    name: str
    id: int = -1
    parent: Group | None = None

    @property
    def items(self) -> list[Item]:
        raise NotImplementedError

    @cached_property
    def own_nodes(self) -> list[Node]:
        """The nodes that this stands for. Those in subgraphs count through the node that holds them."""
        outermost = min((item.nesting for item in self.items), default=0)
        return [item.node for item in self.items if item.node and item.nesting == outermost]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    def ancestors(self) -> Iterator[Group]:
        group = self.parent
        while group:
            yield group
            group = group.parent


@dataclass(eq=False, repr=False)
class Item(Part):
    """A node, or one end of a graph."""

    kind: str = "node"  # or "input", "output"
    node: Node | None = None
    value: Value | None = None  # of an end
    reads: list[tuple[Item, Value]] = field(default_factory=list)
    readers: list[tuple[Item, Value]] = field(default_factory=list)
    path: tuple[str, ...] = ()
    nesting: int = 0  # how many subgraphs deep
    position: int = 0
    arithmetic: bool = False  # only computes sizes
    varies: bool = True  # depends on the inputs' data

    @property
    def items(self) -> list[Item]:
        return [self]


@dataclass(eq=False, repr=False)
class Group(Part):
    """A scope, a block found in the structure, or `copies` blocks in a row that are all like `model`."""

    label: str = ""
    children: list[Item | Group] = field(default_factory=list)
    model: Group | None = None
    copies: int = 1
    loose: bool = False  # gathered only to get its nodes out of the way

    @cached_property
    def items(self) -> list[Item]:
        return [item for child in self.children for item in child.items]

    @cached_property
    def nodes(self) -> list[Node]:
        return [item.node for item in self.items if item.node]


class Outline:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.items: list[Item] = []
        self.problems = {problem.node: problem.message for problem in graph.problems}
        self._add_graph(graph, (), 0)
        self.root = Group("", label=graph.name, children=_nest(self.items, 0))
        self.parts: list[Item | Group] = []
        self._groups: dict[str, Group] = {}
        self._number(self.root, "", Names(item.name for item in self.items))

    def find(self, name: str) -> Item | Group:
        """A node or a group by name. A value's name finds the node that writes it."""
        if name not in self._named:
            raise GraphError(
                f"{self.graph.name!r} has no node, value or scope {name!r}. {suggest(name, self._named)}"
            )
        return self._named[name]

    def __contains__(self, name: object) -> bool:
        return name in self._named

    @cached_property
    def _named(self) -> dict[str, Item | Group]:
        named: dict[str, Item | Group] = {}
        for item in self.items:
            named.update((v.name, item) for v in item.node.outputs) if item.node else None
        named |= self._groups
        named.update((item.name, item) for item in self.items if item.kind == "input" and not item.nesting)
        named.update((item.name, item) for item in sorted(self.items, key=lambda i: -i.nesting) if item.node)
        return named

    def _add_graph(self, graph: Graph, path: tuple[str, ...], nesting: int) -> list[Item]:
        """Add a graph's items, and return those of its outputs."""
        writers: dict[str, Item] = {}

        def add(item: Item, reads: Sequence[tuple[Item, Value]]) -> Item:
            item.nesting, item.position, item.reads = nesting, len(self.items), list(reads)
            for source, value in reads:
                source.readers.append((item, value))
            self.items.append(item)
            return item

        def sources(values: Sequence[Value]) -> list[tuple[Item, Value]]:
            return [(writers[v.name], v) for v in dict.fromkeys(values) if v.name in writers]

        for value in graph.inputs:
            writers[value.name] = add(Item(value.name, kind="input", value=value, path=path), ())
        for node in graph.nodes:
            reads, where = sources(node.inputs), path + node.scope
            subgraphs = node.subgraphs
            if subgraphs:
                where += (node.name.removeprefix("/".join(node.scope) + "/"),)
            for index, subgraph in enumerate(subgraphs):
                label = f"branch {index}" if len(subgraphs) > 1 else "body"
                ends = self._add_graph(subgraph, (*where, label), nesting + 1)
                reads += [(end, end.value) for end in ends if end.value]
            item = add(Item(node.name, node=node, path=where), reads)
            item.arithmetic = not subgraphs and _computes_sizes(item, node) and node.name not in self.problems
            item.varies = not item.arithmetic and any(source.varies for source, _ in reads)
            writers.update((value.name, item) for value in node.outputs if value.name)
        return [add(Item(v.name, kind="output", value=v, path=path), sources([v])) for v in graph.outputs]

    def _number(self, part: Item | Group, prefix: str, names: Names) -> None:
        part.id = len(self.parts)
        self.parts.append(part)
        if isinstance(part, Group):
            if part.parent:
                part.name = names.fresh(prefix + part.label)
                # A scope that was merged with its only child can still be found by its own name.
                paths = accumulate(part.label.split("/"), lambda outer, inner: f"{outer}/{inner}")
                self._groups |= {prefix + path: part for path in paths if prefix + path not in self._groups}
                self._groups[part.name] = part
                prefix = prefix if part.copies > 1 else f"{prefix}{part.label}/"
            for child in part.children:
                child.parent = part
                self._number(child, prefix, names)


def _computes_sizes(item: Item, node: Node) -> bool:
    """Its results are known before any run, and are not just small weights being prepared."""
    known = bool(node.outputs) and all(value.contents is not None for value in node.outputs)
    return known and (
        not is_float(node.output.dtype) or not node.inputs or any(s.arithmetic for s, _ in item.reads)
    )


def _nest(items: list[Item], depth: int) -> list[Item | Group]:
    """The children of the group that holds these items, whose paths agree up to `depth`."""
    _adopt_strays(items, depth)
    scopes: dict[str | Item, list[Item]] = {}
    for item in items:
        scopes.setdefault(item.path[depth] if depth < min(len(item.path), _DEEPEST) else item, []).append(
            item
        )
    children: list[Item | Group] = []
    for label, members in scopes.items():
        if isinstance(label, Item) or not _holds_together(members):
            children += members
            continue
        inner = _nest(members, depth + 1)
        if len(inner) == 1 and isinstance(only := inner[0], Group):
            label, inner = f"{label}/{only.label}", only.children
        children.append(Group("", label=label, children=inner))
    children.sort(key=lambda child: max((item.varies, item.position) for item in child.items)[1])
    return _fold_repeats(_find_blocks(_gather_loose(children)))


def _adopt_strays(items: list[Item], depth: int) -> None:
    """Exporters leave some nodes outside their scope. Those with the scope on both sides go back in."""
    strays = [item for item in items if item.node and len(item.path) <= depth]
    scoped = [[item] for item in items if len(item.path) > depth]
    for tangle in structure.tangles(strays, scoped) if len(scoped) > _LARGE else ():
        inside = set(tangle)
        before = [s.path for item in tangle for s, _ in item.reads if s not in inside and s.varies]
        after = [r.path for item in tangle for r, _ in item.readers if r not in inside and r.varies]
        agreed = takewhile(lambda words: len(set(words)) == 1, zip(*before, *after, strict=False))
        shared = tuple(words[0] for words in agreed) if before and after else ()
        for item in tangle if len(shared) > depth else ():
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
        ops = [item.node.op for item in tangle if item.node and not item.arithmetic]
        if len(ops) > 3:
            gathered |= dict.fromkeys(tangle)
            ops = [op for op in ops if op not in ("identity", "reshape")] or ops
            inner = _find_blocks([*tangle])
            gathered[tangle[-1]] = Group("", label=f"{ops[0]} … {ops[-1]}", children=inner, loose=True)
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
    groups = [child for child in children if isinstance(child, Group) and child.nodes]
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
