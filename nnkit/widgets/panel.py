"""What the four panels have in common."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import ipywidgets as w

from nnkit.ir import Graph, Value
from nnkit.view.markup import Markup, block
from nnkit.view.overlay import Overlay
from nnkit.widgets.state import State

if TYPE_CHECKING:
    from nnkit.widgets.workbench import Workbench


@dataclass(frozen=True)
class Scene:
    """What a panel shows for a state: a graph to draw, and a wide result to go below it."""

    graph: Graph
    overlay: Overlay = field(default_factory=Overlay)
    below: Markup = field(default_factory=Markup)
    sizes: Mapping[str, int] | None = None  # if not those of the sliders


class Panel:
    title = ""

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench
        self.box = w.VBox().add_class("nk-panel")
        self._syncing = threading.local()

    def scene(self, state: State) -> Scene:
        """The slow part. If it raises, the workbench stays as it was."""
        raise NotImplementedError

    def sync(self, state: State) -> None:
        """Make the controls agree with a state."""

    def selected(self) -> None:
        """The selection, or the graph that it is in, may have changed."""

    def clicked(self) -> None:
        """The user chose something in the picture, or its background."""
        self.selected()

    def clicked_dim(self, value: Value, axis: int) -> None:
        """A dim on an edge was clicked."""

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """Controls that are set in here do not count as moved by the user."""
        self._syncing.now = True
        try:
            yield
        finally:
            self._syncing.now = False

    def watch(self, control: Any, react: Callable[[Any], object]) -> Any:
        control.observe(lambda change: getattr(self._syncing, "now", False) or react(change.new), "value")
        return control

    def menu(self, setting: str, choices: Any, doing: str) -> Any:
        """A drop-down list for one setting, whose first choice is the default."""
        choices = list(choices)

        def choose(choice: str) -> None:
            self.bench.request(doing, lambda _: {setting: None if choice == choices[0] else choice})

        return self.watch(w.Dropdown(options=choices, description=setting), choose)


def button(text: str, react: Callable[[], object]) -> Any:
    made = w.Button(description=text)
    made.on_click(lambda _: react())
    return made


def line_up(*controls: Any) -> Any:
    return w.HBox(controls).add_class("nk-line-up")


def write(target: Any, *content: Any) -> None:
    target.value = str(block(content))
