"""The three ways to show a result. Each kind of result registers those that it has."""

from __future__ import annotations

from functools import singledispatch
from importlib import import_module
from typing import Any

from nnkit.errors import InputError
from nnkit.ir import Drawable
from nnkit.view import pages
from nnkit.view.markup import Markup, tag
from nnkit.view.picture import Picture

# These import what they draw, and so JAX; they wait until such a result exists.
_LATE = {"nnkit.runtime": "nnkit.view.programs", "nnkit.diagnose": "nnkit.view.comparisons"}


@singledispatch
def as_picture(subject: Any, **options: Any) -> Picture:
    """The graph behind a result, coloured and marked to show it."""
    raise InputError(
        f"A {type(subject).__name__} cannot be drawn as a graph. "
        "Give a graph, a program, a profile, a comparison, a story or a step; save other results as .html."
    )


@singledispatch
def as_html(subject: Any) -> Markup:
    """What a notebook shows."""
    return tag("pre", "", repr(subject))


@singledispatch
def as_report(subject: Any, **options: Any) -> Markup:
    """The body of an HTML file."""
    if options or not isinstance(subject, Drawable):
        return pages.viewer(as_picture(subject, **options))
    return as_html(subject)


def register_looks(subject: Any) -> None:
    for package, module in _LATE.items():
        if type(subject).__module__.startswith(package):
            import_module(module)
