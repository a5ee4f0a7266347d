"""The view model: the boxes and arrows of one picture. SVG and DOT are both made from it."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from nnkit.ir import Node, Value
from nnkit.view.labels import (
    Sizes,
    amount,
    clip,
    contents_text,
    count,
    quantization_text,
    telling_attributes,
    type_text,
)
from nnkit.view.overlay import Overlay
from nnkit.view.parts import Group, Item

# Graphviz spends its time on long edges, so those become a "from" line in their reader, and on tall
# graphs, so those are cut into bands.
_LONGEST_EDGE = 24
_LONGEST_SHARED_EDGE = 2
_SHARED = 6
_BAND = 300

_LINE = 40
_TYPE = 56
_MOST_LINES = 4


@dataclass(eq=False, repr=False)
class Box:
    """`kind` is node, group, input, output, or port for a value that leaves or enters this picture."""

    part: Item | Group
    kind: str
    title: str
    subtitle: str = ""
    lines: list[str] = field(default_factory=list)
    stubs: list[str] = field(default_factory=list)
    sources: list[Box] = field(default_factory=list)
    mark: str = ""
    rank: int = 0

    @property
    def nodes(self) -> list[Node]:
        return [] if self.kind == "port" else self.part.own_nodes


@dataclass(eq=False, repr=False)
class Edge:
    source: Box
    target: Box
    values: list[Value]
    lines: list[tuple[str, Value]] = field(default_factory=list)
    room: int = 0  # characters; enough for the formulas too, so that new sizes do not move the picture


@dataclass(eq=False, repr=False)
class Band:
    boxes: list[Box] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)


@dataclass(frozen=True)
class Choices:
    """What a picture shows. `marks` gives some items a look: problem, lit or added."""

    unfolded: Collection[Group]
    marks: Mapping[Item, str]
    sizes: Sizes
    shape_ops: bool
    overlay: Overlay

    def shows(self, item: Item) -> bool:
        return self.shape_ops or not item.arithmetic or item in self.marks


class Diagram:
    """What is inside `root`, with each folded group as one box."""

    def __init__(self, root: Group, choices: Choices) -> None:
        self.root, self.choices = root, choices
        self.boxes: list[Box] = []
        self._box_of: dict[Item, Box] = {}
        self._add_boxes(root)
        edges = self._connect()
        _rank(self.boxes, edges)
        self.bands = self._cut(edges)

    @property
    def edges(self) -> list[Edge]:
        return [edge for band in self.bands for edge in band.edges]

    def frames(self, box: Box) -> list[Group]:
        """The unfolded groups around a box, outermost first."""
        around = list(box.part.ancestors())
        inside = around[: around.index(self.root)][::-1] if box.kind != "port" else []
        return [group for group in inside if not self._is_wrapper(group)]

    def _is_wrapper(self, group: Group) -> bool:
        """A frame around nearly all of a large graph would say nothing."""
        return len(group.nodes) > max(0.8 * len(self.root.nodes), 40) and group.model is None

    def _add_boxes(self, group: Group) -> None:
        for child in group.children:
            if isinstance(child, Group) and child in self.choices.unfolded:
                self._add_boxes(child)
            elif shown := [item for item in child.items if self.choices.shows(item)]:
                box = _group_box(child) if isinstance(child, Group) else self._item_box(child)
                marks = [self.choices.marks[item] for item in shown if item in self.choices.marks]
                box.mark = "problem" if "problem" in marks else next(iter(marks), "")
                self.boxes.append(box)
                self._box_of.update(dict.fromkeys(shown, box))

    def _item_box(self, item: Item) -> Box:
        if item.node is None:
            assert item.value is not None
            alone = not item.reads and not any(self.choices.shows(reader) for reader, _ in item.readers)
            lines = [clip(type_text(item.value, self.choices.sizes), _TYPE)] if alone else []
            return Box(item, item.kind, clip(item.name, _LINE, keep_end=True), lines=lines)
        overlay = self.choices.overlay
        title = clip(overlay.titles.get(item.name, item.node.op), _LINE)
        lines = _wrapped(telling_attributes(item.node), " ")[:2] + _constant_lines(item.node)
        if item.name in overlay.problems:
            lines += _wrapped(["⚠", *_cause(overlay.problems[item.name], item).split()], " ")[:_MOST_LINES]
        return Box(item, "node", title, _short_name(item), lines)

    def _connect(self) -> list[Edge]:
        edges: dict[tuple[Box, Box], Edge] = {}
        ports: dict[tuple[Item, str], Box] = {}

        def link(source: Box, target: Box, value: Value) -> None:
            edge = edges.setdefault((source, target), Edge(source, target, []))
            if value not in edge.values:
                edge.values.append(value)

        def port(item: Item, value: Value) -> Box:
            if (item, value.name) not in ports:
                ports[item, value.name] = Box(item, "port", clip(value.name, 32, keep_end=True))
            return ports[item, value.name]

        for item, box in self._box_of.items():
            for source, value in item.reads:
                if not self.choices.shows(source):
                    if box.kind != "group":
                        box.lines.append(clip(contents_text(value) or type_text(value), _LINE))
                elif self._box_of.get(source) is not box:
                    link(self._box_of.get(source) or port(source, value), box, value)
            for reader, value in item.readers:
                if reader not in self._box_of and self.choices.shows(reader):
                    link(box, port(item, value), value)
        self.boxes += ports.values()
        for edge in edges.values():
            edge.target.sources.append(edge.source)
            edge.lines = _edge_lines(edge.values, self.choices.sizes, self.choices.overlay)
            formulas = _edge_lines(edge.values, {}, self.choices.overlay) if self.choices.sizes else []
            edge.room = max(len(line) for line, _ in edge.lines + formulas)
        return list(edges.values())

    def _cut(self, edges: list[Edge]) -> list[Band]:
        readers = Counter(edge.source for edge in edges)

        def is_short(edge: Edge) -> bool:
            longest = _LONGEST_SHARED_EDGE if readers[edge.source] > _SHARED else _LONGEST_EDGE
            return 0 < edge.target.rank - edge.source.rank <= longest

        band_of = _bands(self.boxes, [edge for edge in edges if is_short(edge)])
        bands = [Band() for _ in range(max(band_of.values(), default=0) + 1)]
        for box in self.boxes:
            bands[band_of[box]].boxes.append(box)
        for edge in edges:
            if is_short(edge) and band_of[edge.source] == band_of[edge.target]:
                bands[band_of[edge.source]].edges.append(edge)
            else:
                name = edge.source.title if edge.source.kind == "group" else edge.values[0].name
                edge.target.stubs.append(f"from {clip(name, 20, keep_end=True)} {edge.lines[0][0]}")
        for box in self.boxes:
            box.lines, box.stubs = _at_most(box.lines, 2 * _MOST_LINES), _at_most(box.stubs, _MOST_LINES)
        return bands


def _group_box(group: Group) -> Box:
    title = clip(group.label, 52, keep_end=True)
    if not group.nodes:
        return Box(group, "group", title)
    if group.model and group.copies > 1:
        each = (
            f"each like {clip(group.model.label, 24, keep_end=True)}, {count(len(group.model.nodes), 'node')}"
        )
        return Box(group, "group", title, f"× {group.copies}", [each])
    weights = {v.name: v.data.size for node in group.nodes for v in node.inputs if v.is_constant and v.shape}
    size = count(len(group.nodes), "node") + (f", {amount(sum(weights.values()))} weights" if weights else "")
    if group.model:
        return Box(group, "group", title, "", [f"like {clip(group.model.label, 24, keep_end=True)}", size])
    return Box(group, "group", title, "", [*_wrapped(_main_ops(group), ", ")[:1], size])


def _main_ops(group: Group) -> list[str]:
    """The commonest ops, those with weights or subgraphs first: they say most about what a block does."""
    nodes = [item.node for item in group.items if item.node and item.varies]
    heavy = {n.op for n in nodes if n.subgraphs or any(v.is_constant and v.rank > 1 for v in n.inputs)}
    counts = Counter(node.op for node in nodes or group.nodes)
    return sorted(counts, key=lambda op: (op not in heavy and op != "attention", -counts[op]))[:3]


def _cause(message: str, item: Item) -> str:
    """The heart of a problem's message, without the node's name and the fix."""
    first = message.partition("\n")[0].partition(" Fix:")[0]
    return first.rpartition(f"{item.name!r}: ")[2].removesuffix(f" in node {item.name!r}.")


def _short_name(item: Item) -> str:
    """A node's name, less what the frames around it and its op say already."""
    assert item.node is not None
    said = {word for group in item.ancestors() for word in group.label.split("/")}
    words = [word for word in item.name.split("/") if word and word not in said]
    if len(words) > 1 and item.node.scope:
        words.pop()
    name = "/".join(words)
    return "" if name.lower() == item.node.op.rpartition(".")[2].lower() else clip(name, 24, keep_end=True)


def _constant_lines(node: Node) -> list[str]:
    texts = Counter[str]()
    for value in node.inputs:
        if value.is_constant and value.name:
            few = value.data.size <= 1 or value.dtype.kind in "iu"
            texts[
                (few and contents_text(value)) or f"{type_text(value)} {quantization_text(value)}".strip()
            ] += 1
    return _wrapped([f"{times} × {text}" if times > 1 else text for text, times in texts.items()], ", ")


def _edge_lines(values: list[Value], sizes: Sizes, overlay: Overlay) -> list[tuple[str, Value]]:
    """Each value's type and what else is known of it, once for values that are alike."""
    alike: dict[tuple[str, ...], list[Value]] = {}
    for value in values:
        texts = type_text(value, sizes), quantization_text(value), overlay.captions.get(value.name, "")
        alike.setdefault(texts, []).append(value)
    lines = []
    for (type_, *notes), (value, *others) in list(alike.items())[:_MOST_LINES]:
        times = f" × {len(others) + 1}" if others else ""
        lines += [(clip(text, _TYPE), value) for text in (type_ + times, *notes) if text]
    return lines + [(f"and {len(alike) - _MOST_LINES} more", values[-1])] * (len(alike) > _MOST_LINES)


def _wrapped(words: Iterable[str], separator: str) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1]) + len(separator) + len(word) <= _LINE:
            lines[-1] += separator + word
        else:
            lines.append(clip(word, _LINE))
    return lines


def _at_most(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"and {len(lines) - most + 1} more"]


def _rank(boxes: list[Box], edges: list[Edge]) -> None:
    """Put each box as low as its readers allow. Folding can make cycles; their last edges point upward."""
    place = {box: index for index, box in enumerate(boxes)}
    waiting = Counter(edge.source for edge in edges)
    queue = [(waiting[box] > 0, -index) for box, index in place.items()]
    heapq.heapify(queue)
    done: set[Box] = set()
    while queue:
        box = boxes[-heapq.heappop(queue)[1]]
        if box not in done:
            done.add(box)
            for source in box.sources:
                if source not in done:
                    source.rank = min(source.rank, box.rank - 1)
                    waiting[source] -= 1
                    if not waiting[source]:
                        heapq.heappush(queue, (False, -place[source]))


def _bands(boxes: list[Box], edges: list[Edge]) -> dict[Box, int]:
    """Cut about every `_BAND` boxes, where the fewest edges cross."""
    order = sorted(boxes, key=lambda box: box.rank)
    crossing = Counter(rank for edge in edges for rank in range(edge.source.rank, edge.target.rank))
    band_of: dict[Box, int] = {}
    start = band = 0
    while start < len(order):
        stop = len(order)
        if stop - start > 1.3 * _BAND:
            near = range(start + int(0.7 * _BAND), start + int(1.3 * _BAND))
            stop = min(
                near, key=lambda at: (order[at - 1].rank == order[at].rank, crossing[order[at - 1].rank])
            )
        band_of.update(dict.fromkeys(order[start:stop], band))
        start, band = stop, band + 1
    return band_of
