"""How each kind of result looks."""

from __future__ import annotations

from functools import singledispatch
from typing import Any

from nnkit.errors import InputError
from nnkit.ir import Graph
from nnkit.view import pages
from nnkit.view.drawing import picture_of
from nnkit.view.markup import Markup, tag
from nnkit.view.picture import Picture


def picture(subject: Any, **options: Any) -> Picture:
    if isinstance(subject, Picture):
        return subject
    if isinstance(subject, Graph):
        return picture_of(subject, **options)
    raise InputError(f"Cannot draw a {type(subject).__name__} as a graph.")


def html(subject: Any) -> Markup:
    if isinstance(subject, Graph | Picture):
        return pages.viewer(picture(subject))
    return tag("pre", "", repr(subject))
