"""What constraints still demand of some symbols once the others are gone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from nnkit.shapes.bounds import Ranges, highest, lowest
from nnkit.shapes.constraints import Constraint, at_least
from nnkit.shapes.dim import Dim, Size, from_terms, symbols_of, terms_of
from nnkit.shapes.facts import Facts


def projected(constraints: Sequence[Constraint], kept: Set[str]) -> tuple[Constraint, ...]:
    """The constraints on `kept` alone, and what the others imply: `n >= m + 3` without `m` is `n >= 3`.

    This is Fourier-Motzkin elimination, in which each term with a symbol that goes is one unknown.
    """
    own = [c for c in constraints if c.symbols <= kept]
    mixed = [c for c in constraints if not c.symbols <= kept and len(c.options) == 1]
    if all(c.symbols.isdisjoint(kept) for c in mixed):
        return tuple(own)
    surpluses: dict[Size, Constraint] = {}  # each is at least 0, by the constraint given
    ranges = Facts(c for c in constraints if len(c.symbols) == 1).ranges
    for constraint in mixed:
        (relation,) = constraint.options
        sides = (relation.size, -relation.size) if relation.exact else (relation.size,)
        for size in (*sides, *_meanings(relation.size, kept, ranges)):
            surpluses.setdefault(size, constraint)
    while unknowns := [term for size in surpluses for term in _unknowns(size, kept)]:
        surpluses = _without(min(unknowns, key=unknowns.count), surpluses)
    facts = Facts(own)
    count = len(facts.constraints)
    for size, constraint in surpluses.items():
        facts.assume(replace(constraint, options=(at_least(size, 0),)))
    return (*own, *facts.constraints[count:])


def _unknowns(size: Size, kept: Set[str]) -> list[Dim]:
    terms = (from_terms({monomial: 1}) for monomial in terms_of(size))
    return [term for term in terms if isinstance(term, Dim) and not symbols_of([term]) <= kept]


def _meanings(size: Size, kept: Set[str], ranges: Ranges) -> Iterator[Size]:
    """What is at least 0 by the very meaning of the unknowns in a formula."""
    for term in _unknowns(size, kept):
        if math.isfinite(low := lowest(term, ranges)):
            yield term - int(low)
        if math.isfinite(high := highest(term, ranges)):
            yield int(high) - term
        kind, args = (term.atom.kind, term.atom.args) if term.atom else ("", ())
        if kind == "floordiv" and isinstance(args[1], int) and args[1] > 0:
            yield from (args[0] - args[1] * term, args[1] * term + args[1] - 1 - args[0])
        elif kind in ("min", "max"):
            yield from (arg - term if kind == "min" else term - arg for arg in args)
        for arg in args:
            yield from _meanings(arg, kept, ranges)


def _without(unknown: Dim, surpluses: dict[Size, Constraint]) -> dict[Size, Constraint]:
    """Each lower bound of the unknown is at most each of its upper bounds."""
    (monomial,) = unknown.terms
    factors = {size: terms_of(size).get(monomial, 0) for size in surpluses}
    rest = {size: surpluses[size] for size, factor in factors.items() if not factor}
    for above, up in factors.items():
        for below, down in factors.items() if up > 0 else ():
            if down < 0 and isinstance(joined := above * -down + below * up, Dim):
                rest.setdefault(joined // math.gcd(*joined.terms.values()), surpluses[below])
    return rest
