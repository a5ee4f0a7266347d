"""Pictures as HTML that needs no kernel and no network.

An output starts as a plain image, which is all that an untrusted notebook keeps. Where scripts may run,
one swaps the image for the viewer.
"""

from __future__ import annotations

import base64
import gzip
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from nnkit.view.markup import Markup, asset, block, image, join, tag
from nnkit.view.picture import Picture, lay_out_together

STYLES = "graph.css", "page.css", "viewer.css"
# How much of what is folded away is carried along, to be opened without a kernel.
BOXES_IN_A_FILE, BOXES_IN_AN_OUTPUT, BOXES_IN_A_STEP = 6000, 1000, 120
_ELEMENTS_IN_A_FILE, _ELEMENTS_IN_AN_OUTPUT = 256, 32  # of each weight


@dataclass(frozen=True)
class Slide:
    """One picture in a viewer."""

    picture: Picture
    title: str = ""
    caption: Markup = field(default_factory=Markup)
    boxes: int = BOXES_IN_AN_OUTPUT  # with none, nothing more is laid out than the picture itself
    number: int | None = None  # of the step in its history


def viewer(picture: Picture) -> Markup:
    return slideshow([Slide(picture)])


def slideshow(slides: Sequence[Slide], start: int = 0, side_by_side: bool = False) -> Markup:
    """Slides that follow each other, or else that show one model in several ways."""
    books = [list(slide.picture.with_insides(slide.boxes)) for slide in slides]
    wides = [slide.picture.widened() if slide.boxes else None for slide in slides]
    pictures = [picture for book in books for picture in book] + [wide for wide in wides if wide]
    with ThreadPoolExecutor(1) as beside:  # Graphviz is another process, so the texts are written meanwhile
        texts = beside.map(_details, slides, books)
        lay_out_together(pictures)
    scenes = json.dumps(list(map(_scene, slides, books, wides, texts)), separators=(",", ":"))
    cover = slides[start].picture
    return tag(
        "div",
        "nk-still",
        image(cover.svg, cover.title, ""),
        style=f"max-height:{cover.height}px;overflow:auto",
        data_height=cover.height,
        data_start=start,
        data_tabs="" if side_by_side else None,
        data_scenes=Markup(base64.b64encode(gzip.compress(scenes.encode(), 6, mtime=0)).decode()),
    )


def _details(slide: Slide, book: list[Picture]) -> dict[int, Markup]:
    """Those of all parts where there is room, and else of the parts that are drawn."""
    parts = slide.picture.outline.parts
    if len(parts) > slide.boxes:
        boxes = [box for picture in book for box in picture.diagram.boxes]
        parts = list(dict.fromkeys(part for box in boxes for part in (box.part, *box.frames)))
    most = _ELEMENTS_IN_A_FILE if slide.boxes >= BOXES_IN_A_FILE else _ELEMENTS_IN_AN_OUTPUT
    return {part.id: slide.picture.details(part, most) for part in parts}


def _scene(slide: Slide, book: list[Picture], wide: Picture | None, details: dict[int, Markup]) -> Any:
    return {
        "step": slide.title,
        "number": slide.number,
        "caption": slide.caption,
        "color": slide.picture.color,
        "index": slide.picture.index(),
        "pages": [_page(picture, picture is slide.picture) for picture in book],
        "wide": wide and _page(wide, False),
        "details": details,
    }


def _page(picture: Picture, is_first: bool) -> dict[str, Any]:
    return picture.page(is_first) | {"coats": {color: picture.coats(color) for color in picture.colorings}}


def figure(svg: str, description: str) -> Markup:
    """A drawn graph among text. It scrolls rather than shrinks, and zooms where scripts may run."""
    return tag("div", "nk-zoom", image(svg, description, "nk-figure nk-sheet"))


def output(content: Markup) -> Markup:
    """Content with the styles, and if need be the script, that it depends on."""
    if "data-scenes=" not in content and '"nk-zoom"' not in content:
        return block(tag("style", "", asset("page.css")), content)
    script = Markup(f"(() => {{\n{asset('still.js')}}})();")
    return block(tag("style", "", asset(*STYLES)), content, tag("script", "", script))


def document(content: Markup, title: str) -> Markup:
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
    head = tag(
        "head",
        "",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "", title),
        tag("link", rel="icon", href="data:,"),
    )
    body = tag("body", "nk-report", tag("h1", "", title), output(content))
    return join(Markup("<!doctype html>\n"), tag("html", "", head, body, lang="en"))
