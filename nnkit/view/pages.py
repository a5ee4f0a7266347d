"""Pictures as HTML that needs no kernel and no network.

An output starts as a plain image, which is all that an untrusted notebook keeps. Where scripts may run,
one swaps the image for the viewer.
"""

from __future__ import annotations

import base64
import gzip
import json
from collections.abc import Sequence
from typing import Any

from nnkit.view.markup import Markup, asset, block, image, join, tag
from nnkit.view.picture import BOXES_IN_AN_OUTPUT, Picture

STYLES = "graph.css", "page.css", "viewer.css"


def viewer(picture: Picture, boxes: float = BOXES_IN_AN_OUTPUT) -> Markup:
    return stepper([picture.scene(boxes)], picture)


def stepper(scenes: Sequence[dict[str, Any]], cover: Picture) -> Markup:
    """A viewer for some scenes. If there are several, each has a `step` title and a `caption`."""
    packed = base64.b64encode(gzip.compress(json.dumps(scenes, separators=(",", ":")).encode(), 6, mtime=0))
    return tag(
        "div",
        "nk-still",
        image(cover.svg, cover.title, ""),
        style=f"max-height:{int(cover.height)}px;overflow:auto",
        data_height=int(cover.height),
        data_scenes=Markup(packed.decode()),
    )


def output(content: Markup) -> Markup:
    """Content with the styles, and if need be the script, that it depends on."""
    if "data-scenes=" not in content:
        return block(tag("style", "", asset("page.css")), content)
    script = Markup(f"(() => {{\n{asset('viewer.js', 'still.js')}}})();")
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
