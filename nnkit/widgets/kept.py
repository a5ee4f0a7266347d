"""An ordinary output that is replaced as things change, so that a saved notebook has the latest."""

from __future__ import annotations

import uuid
from typing import Any

import anywidget
import traitlets
from IPython.display import display, update_display

from nnkit.view.markup import Markup, asset, tag


class KeptOutput(anywidget.AnyWidget):
    """A reloaded JupyterLab forgets every display id, so this unseen widget then edits the notebook."""

    _esm = str(asset("kept.js", package=__package__))

    key = traitlets.Unicode().tag(sync=True)
    edition = traitlets.Int().tag(sync=True)

    def __init__(self) -> None:
        super().__init__(key=uuid.uuid4().hex)
        self._output: dict[str, Any] = {}
        self.on_msg(lambda *_: self.send(self._output))

    def show(self, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        """Add the output to the running cell."""
        self._put(display, data, metadata)

    def replace(self, data: dict[str, Any], metadata: dict[str, Any] | None = None) -> None:
        self._put(update_display, data, metadata)

    def _put(self, put: Any, data: dict[str, Any], metadata: dict[str, Any] | None) -> None:
        metadata = {**(metadata or {}), "nnkit": {"key": self.key, "edition": self.edition + 1}}
        self._output = {"data": data, "metadata": metadata}
        put(data, metadata=metadata, raw=True, display_id=self.key)
        self.edition += 1


def after_widget(*content: Any, classes: str = "") -> Markup:
    """In the output after a widget, this rewords what JupyterLab says of that widget without its kernel."""
    return tag(
        "div",
        f"{classes} nk-saved".strip(),
        tag("style", "", asset("saved.css", package=__package__)),
        content,
    )
