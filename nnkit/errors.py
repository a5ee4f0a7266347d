"""The errors that bad input causes. Each message names the cause and, where there is one, the fix."""

import difflib
from collections.abc import Iterable


class NNKitError(Exception):
    """Base of every error that bad input causes."""


class FormatError(NNKitError):
    """A file or text cannot be read, or a graph cannot be written in the format asked for."""


class GraphError(NNKitError):
    """A graph is malformed, lacks a name that was asked for, or has problems that stop it from running."""


class NoSuchName(GraphError, KeyError):
    """A value, node or kernel that was looked up by name is not there."""

    __str__ = GraphError.__str__  # KeyError would put the message in quotes


class ShapeError(NNKitError):
    """Shapes or dtypes do not fit an op."""


class UnsupportedError(NNKitError):
    """An op, attribute, dtype or device that nnkit cannot run."""


class InputError(NNKitError):
    """A feed or an argument does not fit the model."""


class RuleError(NNKitError):
    """A rewrite rule raised, broke a type, never settled or changed the result."""


class LimitError(NNKitError):
    """A model goes past one of the limits in `nnkit.limits`."""


def suggest(name: object, choices: Iterable[str], most: int = 8) -> str:
    """A sentence that offers the choices nearest to a name that was not found."""
    known = list(choices)
    close = difflib.get_close_matches(str(name), known, n=3)
    if close and len(known) > most:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    if not known:
        return "There are none to choose from."
    rest = f" and {len(known) - most} more" if len(known) > most else ""
    return f"Choose from {', '.join(map(repr, known[:most]))}{rest}."
