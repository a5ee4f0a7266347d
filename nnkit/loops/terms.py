"""The one data structure of the loop IR. Indices, values, tensors and statements are all terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self
from weakref import WeakValueDictionary

_existing: WeakValueDictionary[Any, Any] = WeakValueDictionary()


class Term:
    """An op and its arguments: terms, plain data, and tuples of these.

    Equal terms are one object. So they compare at once, a repeated formula is computed once, and layers that
    are alike share their code.
    """

    __slots__ = ("__weakref__", "args", "depth", "op", "parts", "variables")
    op: str
    args: tuple[Any, ...]
    parts: list[Term]  # the terms among its arguments
    depth: int
    variables: frozenset[Any]  # the loop variables that it depends on

    def __new__(cls, op: str, *args: Any) -> Self:
        key = cls, op, args
        term = _existing.get(key)
        if term is None:
            term = super().__new__(cls)
            term.op, term.args = op, args
            term.parts = parts = term.own_parts()
            term.depth = 1 + max([part.depth for part in parts], default=0)
            term.variables = term.own_variables(frozenset().union(*[part.variables for part in parts]))
            term = _existing.setdefault(key, term)
        return term

    def own_parts(self) -> list[Term]:
        return _terms_in(self.args)

    def own_variables(self, of_parts: frozenset[Any]) -> frozenset[Any]:
        return of_parts

    def rebuilt(self, *args: Any) -> Any:
        """The same op on other arguments. Subclasses simplify here."""
        return type(self)(self.op, *args)

    def __repr__(self) -> str:
        from nnkit.loops.printing import text

        return text(self)


def _terms_in(items: tuple[Any, ...]) -> list[Term]:
    found = []
    for item in items:
        if isinstance(item, Term):
            found.append(item)
        elif isinstance(item, tuple):
            found += _terms_in(item)
    return found


def walk(*roots: Any) -> Iterator[Any]:
    """Every term in these, once, and each before its parts."""
    seen, waiting = set(), _terms_in(roots)[::-1]
    while waiting:
        if (term := waiting.pop()) not in seen:
            seen.add(term)
            yield term
            waiting += reversed(term.parts)


def rewritten(root: Any, change: Callable[[Any, Callable[[Any], Any]], Any]) -> Any:
    """`change(term, inside)` gives what stands for a term, or None to keep it and look at its parts.

    `inside` applies the same rewrite to anything else.
    """
    done: dict[Term, Any] = {}

    def inside(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(inside, item))
        if not isinstance(item, Term):
            return item
        if item not in done:
            new = change(item, inside)
            if new is None:
                args = tuple(map(inside, item.args)) if item.depth > 1 else item.args
                new = item if args == item.args else item.rebuilt(*args)
            done[item] = new
        return done[item]

    return inside(root)


def substituted(root: Any, values: Mapping[Any, Any]) -> Any:
    """With these indices in place of some variables."""
    return rewritten(root, lambda term, _: term if term.variables.isdisjoint(values) else values.get(term))
