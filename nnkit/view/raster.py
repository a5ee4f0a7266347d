"""An output's figures as one PNG, for hosts that take no HTML, such as an export to LaTeX."""

from __future__ import annotations

import base64
import importlib.util
import math
import re
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path

import resvg_py

from nnkit.view.labels import clip
from nnkit.view.markup import Markup, tag

_PIXELS = 1_000_000  # drawing takes time in proportion
_LEAST_ZOOM = 0.3  # below this, nothing can be read
_LINE, _MOST_LINES, _GAP = 15, 14, 12
_PIXELS_PER_METRE = 96 / 0.0254


def png(svgs: Iterable[str], caption: str = "") -> str | None:
    """A caption and some figures below it, in base64. None if no figure is small enough to be read."""
    lines = [
        clip(line, 100).replace(" ", "\N{NO-BREAK SPACE}") for line in caption.splitlines()[:_MOST_LINES]
    ]
    parts = [tag("text", "", line, y=_LINE * (row + 0.8)) for row, line in enumerate(lines)]
    width, height = 7.3 * max(map(len, lines), default=0), float(_LINE * len(lines) + _GAP * bool(lines))
    for svg in svgs:
        across, down = _size(svg)
        if across * down * _LEAST_ZOOM**2 <= _PIXELS:
            parts.append(tag("g", "", _nested(svg), transform=f"translate(0 {height})"))
            width, height = max(width, across), height + down + _GAP
    if len(parts) == len(lines):
        return None
    look = {"font_family": "DejaVu Sans Mono", "font_size": 12}
    sheet = tag("svg", "", parts, xmlns="http://www.w3.org/2000/svg", width=width, height=height, **look)
    zoom = min(2, math.sqrt(_PIXELS / (width * height)))
    drawn = resvg_py.svg_to_bytes(
        sheet, background="white", zoom=zoom, dpi=96, font_dirs=_fonts(), sans_serif_family="DejaVu Sans"
    )
    return base64.b64encode(_with_resolution(drawn, zoom)).decode()


def _size(svg: str) -> list[float]:
    sizes = re.findall(r' (?:width|height)="([\d.]+)(pt)?"', svg[svg.index("<svg") :].partition(">")[0])
    return [float(number) * (4 / 3 if points else 1) for number, points in sizes]


def _nested(svg: str) -> Markup:
    """One glyph that a font lacks would set its whole label in another, so these are the common ones."""
    return Markup(svg[svg.index("<svg") :].replace("▸", "►").replace("▾", "▼").replace("⚠", "!"))


def _fonts() -> list[str]:
    """Those of matplotlib, since a server may have none of its own."""
    spec = importlib.util.find_spec("matplotlib")
    return [str(Path(spec.origin).with_name("mpl-data") / "fonts" / "ttf")] if spec and spec.origin else []


def _with_resolution(image: bytes, zoom: float) -> bytes:
    """With a pHYs chunk after the header, so that LaTeX prints it at the size that it has on a screen."""
    chunk = b"pHYs" + struct.pack(">IIB", *[round(_PIXELS_PER_METRE * zoom)] * 2, 1)
    return image[:33] + struct.pack(">I", 9) + chunk + struct.pack(">I", zlib.crc32(chunk)) + image[33:]
