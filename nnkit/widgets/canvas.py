"""The live picture. Selection and colour travel alone, and never send the picture again."""

from __future__ import annotations

import dataclasses
import threading
import uuid
from collections.abc import Callable
from typing import Any

import anywidget
import traitlets

from nnkit.ir import Value
from nnkit.view import Picture, pages
from nnkit.view.markup import asset
from nnkit.view.parts import Group, Item

Selection = Item | Group | None


class Canvas(anywidget.AnyWidget):
    _esm = str(asset("viewer.js") + asset("canvas.js", package=__package__))
    _css = str(asset(*pages.STYLES) + asset("workbench.css", package=__package__))

    page = traitlets.Dict().tag(sync=True)
    coats = traitlets.Dict().tag(sync=True)
    index = traitlets.List[Any]().tag(sync=True)
    details = traitlets.Dict().tag(sync=True)
    height = traitlets.Int().tag(sync=True)
    token = traitlets.Unicode().tag(sync=True)  # names the saved picture, which hides while this one lives

    def __init__(
        self,
        height: int,
        on_select: Callable[[], None],
        on_dim: Callable[[Value, int], None],
        defer: Callable[[Callable[[], None]], None],
    ) -> None:
        super().__init__(height=height, token=f"nk-saved-{uuid.uuid4().hex}")
        self.picture: Picture | None = None
        self.selection: Selection = None
        self._on_select, self._on_dim, self._defer = on_select, on_dim, defer
        self._given: Picture | None = None
        self._folds: dict[str, bool] = {}  # the user's choices, which outlive a change of graph
        self._shape_ops: bool | None = None
        self._edition = 0  # ids mean something only within one
        self._lock = threading.RLock()
        self.on_msg(lambda _, message, __: self._receive(**message))

    def show(self, given: Picture, focus: bool = False) -> None:
        """Draw a picture with the user's folding and colour. `focus` brings the selection into view."""
        last, outline = self.picture, given.outline
        is_new = last is None or last.outline is not outline
        name = self.selection and self.selection.name
        heir = outline.find(name) if is_new and name and name in outline else None
        if heir:  # the selection stays in sight, though the groups around it may have other names now
            self._folds.update((group.name, True) for group in heir.ancestors())
        groups = (part for part in outline.parts if isinstance(part, Group))
        picture = given.choosing(
            unfolded={g for g in groups if self._folds.get(g.name, g in given.choices.unfolded)},
            shape_ops=given.choices.shape_ops if self._shape_ops is None else self._shape_ops,
        )
        if last and self._given and self._given.color == given.color and last.color in given.colorings:
            picture = dataclasses.replace(picture, color=last.color)
        page = picture.page() | {"shapeOps": picture.choices.shape_ops}
        with self._lock, self.hold_sync():
            if is_new:
                self._edition += 1
                self.index, self.selection = picture.index(), heir
            self._given, self.picture = given, picture
            self.page = page | {"edition": self._edition}
            self._paint()
            self._describe(focus)

    def select(self, name: str | None) -> None:
        """Select a node or a scope, and unfold what hides it."""
        assert self._given
        self.selection = part = None if name is None else self._given.outline.find(name)
        if part:
            self._folds.update((group.name, True) for group in part.ancestors())
            self._shape_ops = True if isinstance(part, Item) and part.arithmetic else self._shape_ops
        self.show(self._given, focus=True)
        self._on_select()

    def _receive(self, action: str, edition: int, target: Any = None) -> None:
        with self._lock:
            if edition != self._edition or self.picture is None:
                return
            picture = self.picture
            if action == "select":
                self.selection = None if target is None else picture.outline.parts[target]
                self._describe()
            elif action == "color":
                self.picture = dataclasses.replace(picture, color=target)
                self._paint()
        match action:
            case "select":
                self._on_select()
            case "color":
                self._defer(lambda: None)  # so that the saved picture follows
            case "dim":
                edge, line, axis = target
                self._on_dim(list(picture.layout.routes)[edge].lines[line][1], axis)
            case "reveal":
                self._defer(lambda: self.select(picture.outline.parts[target].name))
            case "open":
                group = picture.outline.parts[target]
                self._folds[group.name] = group not in picture.choices.unfolded
                self._defer(self._redraw)
            case "shapeOps":
                self._shape_ops = target
                self._defer(self._redraw)

    def _redraw(self) -> None:
        assert self._given
        self.show(self._given)

    def _paint(self) -> None:
        assert self.picture
        color = self.picture.color
        self.coats = self.picture.coats(color) | {"color": color, "choices": list(self.picture.colorings)}

    def _describe(self, focus: bool = False) -> None:
        assert self.picture
        part = self.selection
        turn = self.details.get("turn", 0) + focus  # a repeated search must move the picture again
        self.details = {"id": part and part.id, "html": part and self.picture.details(part), "turn": turn}
