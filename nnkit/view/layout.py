"""Where boxes and arrows go. Graphviz is told only numbers and sizes, never a name."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import graphviz

from nnkit.errors import LimitError, UnsupportedError
from nnkit.view.diagram import Band, Box, Diagram, Edge
from nnkit.view.labels import clip
from nnkit.view.parts import Group

LINE_HEIGHT = 14
TITLE_HEIGHT = 26
PADDING = 10
MONOSPACE_WIDTH = 6.65  # of a character at 11 px

_SECONDS_ALLOWED = 120
_REMEMBERED = 256
_BAND_GAP = 30

# A child process can be interrupted and timed out, and a crash in Graphviz does not take the kernel along.
_CHILD = """
import json, sys, pygraphviz
graphs = [pygraphviz.AGraph(string=dot) for dot in json.load(sys.stdin)]
print(json.dumps([json.loads(graph.draw(format="json0", prog="dot")) for graph in graphs]))
"""
_solved: dict[str, Any] = {}
_lock = threading.Lock()

Point = tuple[int, int]


class Rectangle(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Route(NamedTuple):
    curve: list[Point]  # a start, then three points for each cubic piece
    tip: Point
    label: Point  # the middle of the text


@dataclass
class Layout:
    width: int = 0
    height: int = 0
    boxes: dict[Box, Rectangle] = field(default_factory=dict)
    frames: list[tuple[Group, Rectangle]] = field(default_factory=list)
    routes: dict[Edge, Route] = field(default_factory=dict)


def text_width(text: str, size: float) -> float:
    """An estimate for a sans-serif font, on the generous side."""
    widths = (1.0 if c in "mwMW…" or c > "\u2e7f" else 0.34 if c in "iljtfr./ :" else 0.62 for c in text)
    return size * sum(widths)


def frame_title(group: Group) -> str:
    return "▾ " + clip(group.label, 40, keep_end=True)


def lay_out(diagrams: Sequence[Diagram]) -> list[Layout]:
    plans = [[_Plan(diagram, band) for band in diagram.bands] for diagram in diagrams]
    solved = _solve([plan.dot for bands in plans for plan in bands])
    layouts = []
    for bands in plans:
        extents = [_numbers(solved[plan.dot]["bb"])[2:] for plan in bands]
        layout = Layout(width=round(max(width for width, _ in extents)), height=-_BAND_GAP)
        for plan, (width, height) in zip(bands, extents, strict=True):
            layout.height += _BAND_GAP + round(height)
            plan.read(solved[plan.dot], layout, left=(layout.width - width) / 2, bottom=layout.height)
        layouts.append(layout)
    return layouts


class _Plan:
    """One band as a question for Graphviz, and the way to read its answer."""

    def __init__(self, diagram: Diagram, band: Band) -> None:
        self.band = band
        self.groups: list[Group] = []
        self.numbers = {box: str(number) for number, box in enumerate(band.boxes)}
        dot = graphviz.Digraph(
            graph_attr={"ranksep": "0.17", "nodesep": "0.25", "nslimit": "20"},
            node_attr={"shape": "box", "fixedsize": "true", "label": ""},
            edge_attr={"arrowsize": "0.6"},
        )
        self._add(dot, [(box, diagram.frames(box)) for box in band.boxes], 0)
        for number, edge in enumerate(band.edges):
            room = _blank(edge.room * MONOSPACE_WIDTH + PADDING, len(edge.lines) * LINE_HEIGHT - 2)
            weight = (
                "200" if edge.target.rank - edge.source.rank == 1 else "60"
            )  # keeps the main path straight
            dot.edge(
                self.numbers[edge.source], self.numbers[edge.target], room, id=str(number), weight=weight
            )
        self.dot: str = dot.source

    def _add(self, dot: graphviz.Digraph, members: list[tuple[Box, list[Group]]], depth: int) -> None:
        inner: dict[Group, list[tuple[Box, list[Group]]]] = {}
        for box, frames in members:
            if depth < len(frames):
                inner.setdefault(frames[depth], []).append((box, frames))
            else:
                width, height = _box_size(box)
                dot.node(self.numbers[box], width=f"{width / 72:.3f}", height=f"{height / 72:.3f}")
        for group, inside in inner.items():
            cluster = graphviz.Digraph(f"cluster_{len(self.groups)}")
            cluster.attr(label=_blank(text_width(frame_title(group), 12), 8), margin="14")
            self.groups.append(group)
            self._add(cluster, inside, depth + 1)
            dot.subgraph(cluster)

    def read(self, answer: Any, layout: Layout, left: float, bottom: float) -> None:
        def point(text: str) -> Point:
            x, y = _numbers(text)
            return round(left + x), round(bottom - y)

        for found in answer.get("objects", ()):
            if found["name"].startswith("cluster_"):
                x0, y0, x1, y1 = _numbers(found["bb"])
                area = Rectangle(*point(f"{x0},{y1}"), round(x1 - x0), round(y1 - y0))
                layout.frames.append((self.groups[int(found["name"].removeprefix("cluster_"))], area))
            else:
                box = self.band.boxes[int(found["name"])]
                (x, y), (width, height) = point(found["pos"]), _box_size(box)
                layout.boxes[box] = Rectangle(x - width // 2, y - height // 2, width, height)
        for found in answer.get("edges", ()):
            edge = self.band.edges[int(found["id"])]
            if found.get("pos", "").startswith("e,") and "lp" in found:
                tip, *curve = map(point, found["pos"].removeprefix("e,").split())
                layout.routes[edge] = Route(curve, tip, point(found["lp"]))
            else:  # Graphviz gives up on an edge now and then
                a, b = layout.boxes[edge.source], layout.boxes[edge.target]
                start, tip = (a.x + a.width // 2, a.y + a.height), (b.x + b.width // 2, b.y)
                layout.routes[edge] = Route([start, start, tip, tip], tip, (tip[0], tip[1] - LINE_HEIGHT))


def _box_size(box: Box) -> tuple[int, int]:
    title = text_width(box.title, 13.5) + (text_width(box.subtitle, 11.5) + 8 if box.subtitle else 0)
    lines = box.lines + box.stubs
    extra = 16 if box.kind == "group" else 0
    width = max(title + extra, 56, *(len(line) * MONOSPACE_WIDTH for line in lines)) + 2 * PADDING
    return 2 * round(width / 2), TITLE_HEIGHT + len(lines) * LINE_HEIGHT + (4 if lines else 0) + extra // 4


def _blank(width: float, height: float) -> str:
    """A label that only takes up room."""
    size = f'FIXEDSIZE="TRUE" WIDTH="{width:.0f}" HEIGHT="{height:.0f}"'
    return f'<<TABLE BORDER="0" CELLPADDING="0" CELLSPACING="0" {size}><TR><TD></TD></TR></TABLE>>'


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _solve(sources: list[str]) -> dict[str, Any]:
    """Graphviz's answer for each DOT source. Like blocks, and pictures drawn again, ask the same question."""
    with _lock:
        answers = {source: _solved.pop(source, None) for source in dict.fromkeys(sources)}
    if missing := [source for source, answer in answers.items() if answer is None]:
        answers.update(zip(missing, _run_graphviz(missing), strict=True))
    with _lock:
        _solved.update(answers)
        for source in list(_solved)[:-_REMEMBERED]:
            del _solved[source]
    return answers


def _run_graphviz(sources: list[str]) -> Any:
    command = [sys.executable, "-P", "-c", _CHILD]
    try:
        done = subprocess.run(
            command, input=json.dumps(sources), capture_output=True, text=True, timeout=_SECONDS_ALLOWED
        )
    except subprocess.TimeoutExpired:
        raise LimitError(
            f"Graphviz did not lay the picture out in {_SECONDS_ALLOWED} s. "
            "Draw less at once, with unfold=1 or inside=<scope>."
        ) from None
    if "ModuleNotFoundError" in done.stderr:
        raise UnsupportedError("Drawing needs Graphviz. Install it with: pip install 'pygraphviz>=2'")
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
        raise UnsupportedError(f"Graphviz could not lay the picture out ({cause}). Try another unfold=.")
    return json.loads(done.stdout)
