"""From the options of `draw` to a picture."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

from nnkit.errors import InputError, suggest
from nnkit.ir import Graph
from nnkit.view import colors, folding
from nnkit.view.diagram import Choices
from nnkit.view.labels import Sizes
from nnkit.view.outline import Outline
from nnkit.view.overlay import Overlay
from nnkit.view.parts import Group, Item
from nnkit.view.picture import Picture


def picture_of(
    graph: Graph | Outline,
    overlay: Overlay | None = None,
    /,
    *,
    color: str | Mapping[str, Any] | None = None,
    unfold: int | str | Iterable[str] | None = None,
    inside: str | None = None,
    highlight: str | Iterable[str] = (),
    sizes: Sizes | None = None,
    shape_ops: bool | None = None,
    columns: int = 1,
    height: int = 560,
) -> Picture:
    outline = graph if isinstance(graph, Outline) else Outline(graph)
    sizes = checked_sizes(outline.graph, sizes or {})
    root = outline.root if inside is None else _group(outline, inside)
    if shape_ops is None:
        shape_ops = len(outline.items) <= folding.SMALL
    overlay = overlay or Overlay()
    overlay = dataclasses.replace(overlay, problems={**outline.problems, **overlay.problems})
    looks = {name: look for name, look in overlay.marks.items() if name in outline}
    looks |= dict.fromkeys(_names(highlight), "lit")
    looks |= {name: "problem" for name in overlay.problems if name in outline}
    marked = {item: look for name, look in looks.items() for item in outline.find(name).items}
    unfolded = _unfolded(outline, root, unfold, shape_ops, marked)
    offered = {**overlay.colorings, **colors.of_graph(outline, sizes)}
    if isinstance(color, Mapping):
        offered, color = {"given": colors.from_mapping(color), **offered}, "given"
    if color is not None and color not in list(offered):
        raise InputError(
            f"Cannot colour this by {color!r}. {suggest(color, offered)} "
            "A program has 'backend', a profile 'time' and a comparison 'error'."
        )
    choices = Choices(unfolded, marked, sizes, shape_ops, overlay, checked_count("columns", columns))
    return Picture(
        outline, root, choices, offered, color or next(iter(offered)), checked_count("height", height)
    )


def check_options(options: Mapping[str, Any]) -> None:
    known = [p.name for p in inspect.signature(picture_of).parameters.values() if p.kind is p.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise InputError(f"A picture has no option {name!r}. {suggest(name, known)}")


def _unfolded(
    outline: Outline, root: Group, unfold: Any, shape_ops: bool, marked: Iterable[Item]
) -> set[Group]:
    if unfold is True or unfold == "all":
        return folding.to_depth(root, math.inf)
    if isinstance(unfold, int):
        return folding.to_depth(root, unfold)
    unfolded = folding.first_view(root, shape_ops) | folding.revealing(marked)
    for part in map(outline.find, _names(unfold or ())):
        unfolded.update(part.ancestors(), [part] if isinstance(part, Group) else [])
    return unfolded


def _group(outline: Outline, name: str) -> Group:
    """The group of that name, or the one around the node of that name."""
    part = outline.find(name)
    return part if isinstance(part, Group) else part.parent or outline.root


def _names(given: Any) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [str(getattr(one, "name", one)) for one in (given if several else [given])]


def checked_count(option: str, number: int) -> int:
    if not isinstance(number, int) or number < 1:
        unit = "pixels" if option == "height" else option
        raise InputError(f"Cannot draw with {option}={number!r}. Give a whole number of {unit}.")
    return number


def checked_sizes(graph: Graph, sizes: Sizes) -> Sizes:
    known = (*graph.symbols, *graph.data_symbols)
    if not isinstance(sizes, Mapping):
        raise InputError(f"sizes= must map names to numbers, as in {{'batch': 8}}, not {sizes!r:.60}.")
    for name, size in sizes.items():
        if name not in known:
            raise InputError(f"{graph.name!r} has no size {name!r}. {suggest(name, known)}")
        if not hasattr(size, "__index__") or size < 0:
            raise InputError(f"Cannot draw {name} = {size!r}. Give a whole number from 0 up.")
    return {name: int(size) for name, size in sizes.items()}
