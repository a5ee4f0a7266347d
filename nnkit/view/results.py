"""The three ways to show a result. Each kind of result registers those that it has."""

from __future__ import annotations

from functools import singledispatch
from typing import Any

from nnkit.drawable import Drawable
from nnkit.errors import InputError
from nnkit.view import pages
from nnkit.view.markup import Markup, join, tag
from nnkit.view.picture import Picture


@singledispatch
def as_picture(subject: Any, **options: Any) -> Picture:
    """The graph behind a result, coloured and marked to show it."""
    fix = (
        "Save it as .html, with no options."
        if isinstance(subject, Drawable | dict)
        else "Give a graph or one of nnkit's results, or for .html a dict of them by heading."
    )
    raise InputError(f"A {type(subject).__name__} cannot be drawn as a graph. {fix}")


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


@as_report.register(dict)
def _sections(sections: dict[str, Any], **options: Any) -> Markup:
    """Results and paragraphs under headings. A heading may have a list of them."""
    if options:
        raise InputError(
            f"A dict of results has no option {', '.join(options)}. Give it to draw(...) instead."
        )

    def shown(part: Any) -> Markup:
        if isinstance(part, list | tuple) and not isinstance(part, Drawable):
            return join(map(shown, part))
        return tag("p", "nk-prose", part) if isinstance(part, str) else tag("div", "nk-part", as_report(part))

    return join((tag("h2", "", heading), shown(part)) for heading, part in sections.items())
