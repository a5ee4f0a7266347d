"""From the constraints that nodes demanded to the few that a person wants to read.

Calls are checked against the demands as they were made, so this file only decides how they look.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnkit.shapes.bounds import ANY_SIZE
from nnkit.shapes.constraints import Constraint, Relation, at_least, equal
from nnkit.shapes.dim import Size, symbol, terms_of
from nnkit.shapes.facts import Facts

_MOST_TRIALS = 6000


def tidy(constraints: Sequence[Constraint], symbols: Sequence[str]) -> tuple[Constraint, ...]:
    """The same demands, without those that others imply, and with patterns said as ranges and remainders."""
    # A later demand was recorded only because it was stronger, so it goes first.
    plain_first = sorted(constraints, key=lambda c: (-len(c.options), _is_bound(c)))[::-1]
    facts = Facts(symbols=symbols)
    if not all(map(facts.assume, plain_first)):  # no size is legal, and only the demands themselves show why
        return tuple(constraints)
    kept = facts.constraints
    for name in symbols:
        own = [c for c in kept if c.symbols == {name}]
        if not all(map(_is_bound, own)) and (pattern := _as_pattern(name, own)) is not None:
            kept = [c for c in kept if c not in own] + pattern
    return tuple(sorted(kept, key=lambda c: (sorted(c.symbols), len(str(c)), str(c))))


def _is_bound(constraint: Constraint) -> bool:
    factors = [m for option in constraint.options for m in terms_of(option.size) if m]
    return len(factors) == 1 and len(factors[0]) == 1 and factors[0][0].kind == "symbol"


def _as_pattern(name: str, own: list[Constraint]) -> list[Constraint] | None:
    """Sums of floor divisions by numbers repeat with a period, so trying a few periods shows every case."""
    parts = [part for c in own for option in c.options for part in _parts(option.size)]
    most = Facts(own).ranges.get(name, ANY_SIZE)[1]
    if None in parts:  # no period, but few enough sizes to try them all?
        if most > _MOST_TRIALS:
            return None
        parts = [(1, int(most))]
    period = math.lcm(*(part[0] for part in parts if part))
    settled = max(part[1] for part in parts if part) + 2 * period
    if settled + 2 * period > _MOST_TRIALS:
        return None
    culprits = [next((c for c in own if not c.holds({name: n})), None) for n in range(settled + 2 * period)]
    legal = [n for n, culprit in enumerate(culprits) if culprit is None]
    if not legal:
        return None
    size, low = symbol(name), legal[0]
    high = legal[-1] if legal[-1] < settled else len(culprits) - 1
    found: list[tuple[tuple[Relation, ...], Constraint | None]] = []
    if high < settled:
        found.append(((at_least(high, size),), culprits[-1]))
    gaps = [n for n in range(low, high) if culprits[n]]
    if gaps:
        repeating = _repeating(size, set(legal), gaps[0], high, period)
        if repeating is None:
            return None
        early = [n for n in range(gaps[0]) if not repeating.holds({name: n})]
        exception = (at_least(gaps[0] - 1, size),) if early and early[-1] >= low else ()
        found.append(((repeating, *exception), culprits[gaps[-1]]))
    if low:
        found.append(((at_least(size, low),), culprits[low - 1]))
    return [replace(culprit, options=options) for options, culprit in found if culprit]


def _repeating(size: Size, legal: set[int], start: int, end: int, period: int) -> Relation | None:
    """One run of remainders that picks out exactly the legal sizes from `start` to `end`."""
    for step in (n for n in range(2, period + 1) if period % n == 0):
        remainders = {n % step for n in legal if n >= start}
        firsts = [r for r in remainders if (r - 1) % step not in remainders]
        if len(firsts) == 1 and all((n % step in remainders) == (n in legal) for n in range(start, end + 1)):
            if len(remainders) == 1:
                return equal(size % step, firsts[0])
            return at_least(len(remainders) - 1, (size - firsts[0]) % step)
    return None


def _parts(size: Size, scale: int = 1) -> Iterator[tuple[int, int] | None]:
    """For each sum inside: its period, and a size past which its offset stops mattering. Or None."""
    terms = terms_of(size)
    divisors = [m[0].args[1] for m in terms if m and m[0].kind == "floordiv"]
    numbers = [divisor for divisor in divisors if isinstance(divisor, int)]
    if any(len(monomial) > 1 for monomial in terms) or numbers != divisors:
        yield None
        return
    period = math.lcm(*numbers)
    yield scale * period, abs(terms.get((), 0)) * period
    for (atom,) in filter(None, terms):
        for arg in atom.args[:1] if atom.kind == "floordiv" else atom.args:
            yield from _parts(arg, scale * period)
