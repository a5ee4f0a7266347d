"""A widget is lost without its kernel, so a still of it goes beside it, hidden while the widget lives."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from nnkit.view import Picture, mimebundle, pages
from nnkit.view.markup import Markup, join, tag
from nnkit.view.results import as_html
from nnkit.widgets.kept import KeptOutput, after_widget


@dataclass(frozen=True)
class Still:
    picture: Picture
    code: str
    result: Markup

    def html(self, boxes: int) -> Markup:
        viewer = pages.slideshow([pages.Slide(self.picture, boxes=boxes)])
        return join(viewer, tag("pre", "", self.code), self.result)


@dataclass(frozen=True)
class _Output:
    still: Still
    boxes: int
    token: str

    def __repr__(self) -> str:
        return repr(self.still.picture)


@as_html.register
def _output_html(output: _Output) -> Markup:
    note = tag("p", "nk-dim", "This is what a workbench last showed.")
    return after_widget(output.still.html(output.boxes), note, classes=output.token)


class SavedCopy:
    """Keeps the notebook's still up to date. A new one is made on a thread, so that no click waits for it."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._kept: KeptOutput | None = None
        self._latest: Still | None = None
        self._coming: Future[dict[str, str]] | None = None
        self._maker = ThreadPoolExecutor(1, "nnkit still")

    def show(self, still: Still) -> None:
        self._kept, self._latest, self._coming = self._kept or KeptOutput(), still, None
        self._kept.show(mimebundle(_Output(still, pages.BOXES_IN_AN_OUTPUT, self._token)))

    def follow(self, still: Still) -> bool:
        """True until the notebook has this still."""
        if self._kept and still != self._latest:
            if self._coming:
                self._coming.cancel()
            self._latest, self._coming = still, self._maker.submit(mimebundle, _Output(still, 0, self._token))
        elif self._coming and self._coming.done():
            self.finish()
        return self._coming is not None

    def finish(self) -> None:
        coming, self._coming = self._coming, None
        if coming and self._kept:
            self._kept.replace(coming.result())

    def close(self) -> None:
        self.finish()
        if self._kept:
            self._kept.layout.close()
            self._kept.close()
