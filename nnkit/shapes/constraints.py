"""Statements about sizes, in a normal form that a person can read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nnkit.shapes.bounds import Ranges, highest, lowest, substitute
from nnkit.shapes.dim import Dim, Size, evaluate, from_terms, operand_text, symbols_of, terms_of


@dataclass(frozen=True, slots=True)
class Relation:
    """`size == 0` if `exact`, else `size >= 0`."""

    size: Size
    exact: bool

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            value = evaluate(self.size, sizes)
        except ZeroDivisionError:
            return False
        return value == 0 if self.exact else value >= 0

    def decide(self, ranges: Ranges) -> bool | None:
        """Yes, no, or None where it depends on the sizes."""
        low, high = lowest(self.size, ranges), highest(self.size, ranges)
        if not self.exact:
            return True if low >= 0 else False if high < 0 else None
        step, offset = _step_and_offset(self.size)
        if low > 0 or high < 0 or offset % step:
            return False
        return True if low == high else None

    def __str__(self) -> str:
        if self.exact and (remainder := _as_remainder(self.size) or _as_remainder(-self.size)):
            return remainder
        if not self.exact and (remainder := _as_bounded_remainder(self.size)):
            return remainder
        terms = terms_of(self.size)
        left = from_terms({m: c for m, c in terms.items() if m and c > 0})
        if left == 0:
            offset = terms.get((), 0)
            return f"{offset - self.size} {'==' if self.exact else '<='} {offset}"
        return f"{left} {'==' if self.exact else '>='} {left - self.size}"


def equal(a: Size, b: Size) -> Relation:
    return Relation(a - b, exact=True)


def at_least(a: Size, b: Size) -> Relation:
    return Relation(a - b, exact=False)


@dataclass(frozen=True, slots=True)
class Constraint:
    """What a model demands of its sizes. `str(constraint)` is a Python expression over symbol names.

    `node` names the node that demands it, and `reason` says what for.
    """

    options: tuple[Relation, ...]  # at least one must hold
    node: str = ""
    reason: str = ""

    @property
    def symbols(self) -> frozenset[str]:
        return symbols_of(option.size for option in self.options)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether these sizes, by symbol name, meet the constraint."""
        return any(option.holds(sizes) for option in self.options)

    def substituted(self, sizes: Mapping[str, Size]) -> Constraint:
        options = tuple(Relation(substitute(o.size, sizes), o.exact) for o in self.options)
        return replace(self, options=options)

    def __str__(self) -> str:
        return " or ".join(map(str, self.options))

    def __repr__(self) -> str:
        return f"{self}  (demanded by {self.node!r}: {self.reason})" if self.node else str(self)


def solve(relation: Relation, ranges: Ranges) -> list[Relation]:
    """Simpler relations that together say the same: `(n + 1) // 2 >= 3` becomes `n >= 5`."""
    if not isinstance(relation.size, Dim):
        return [relation]
    step, offset = _step_and_offset(relation.size)
    if relation.exact and offset % step:
        return [relation]
    terms = {m: c // step for m, c in relation.size.terms.items() if m}
    size = from_terms(terms) + offset // step
    for atom in () if offset else min(terms):  # a factor of every term that is never 0 changes nothing
        if size != atom.dim and all(atom in m for m in terms) and lowest(atom.dim, ranges) >= 1:
            return solve(Relation(size // atom.dim, relation.exact), ranges)
    if relation.exact:
        if lowest(size, ranges) >= 0 or lowest(-size, ranges) >= 0:
            simpler = _solve_one_sided(size if lowest(size, ranges) >= 0 else -size, ranges)
            if simpler:
                return simpler
        size = -size if terms[min(terms)] < 0 else size
    plain = [Relation(size, relation.exact)]
    if len(terms) > 1:
        return plain
    ((monomial, sign),) = terms.items()
    bound = -sign * (offset // step)
    atom = monomial[0]
    if len(monomial) > 1:
        positive = sign > 0 and bound == 1 and all(lowest(a.dim, ranges) >= 0 for a in monomial)
        parts = [at_least(a.dim, 1) for a in monomial] if positive and not relation.exact else []
    elif atom.kind == "floordiv" and isinstance(divisor := atom.args[1], int):
        above = at_least(atom.args[0], bound * divisor)
        below = at_least(bound * divisor + divisor - 1, atom.args[0])
        parts = [above, below] if relation.exact else [above if sign > 0 else below]
    elif atom.kind in ("min", "max") and not relation.exact:
        parts = [Relation(sign * (arg - bound), exact=False) for arg in atom.args]
        if (atom.kind == "min") != (sign > 0):  # any one part will do, so all but one must be impossible
            parts = [part for part in parts if part.decide(ranges) is not False]
            parts = parts if len(parts) == 1 else []
    else:
        parts = []
    return [simple for part in parts for simple in solve(part, ranges)] or plain


def _solve_one_sided(size: Size, ranges: Ranges) -> list[Relation]:
    """For a size that is never negative and must be 0: `n - min(n, 512) == 0` becomes `n <= 512`."""
    for monomial, scale in terms_of(size).items():
        if len(monomial) == 1 and monomial[0].kind == ("max" if scale > 0 else "min"):
            rest = size - scale * monomial[0].dim
            parts = [at_least(0, rest + scale * arg) for arg in monomial[0].args]
            return [simple for part in parts for simple in solve(part, ranges)]
    return []


def _step_and_offset(size: Size) -> tuple[int, int]:
    """The formula is always `offset` plus a multiple of `step`."""
    terms = terms_of(size)
    return math.gcd(*(c for m, c in terms.items() if m)) or 1, terms.get((), 0)


def _as_remainder(size: Size) -> str | None:
    """`n - 4 * (n // 4) - 1 == 0` reads better as `n % 4 == 1`."""
    for monomial, scale in terms_of(size).items():
        for atom in monomial:
            if atom.kind != "floordiv" or scale > 0:
                continue
            numerator, divisor = atom.args
            remainder = numerator % divisor - size
            if isinstance(divisor, Dim) and remainder == 0:
                return f"{operand_text(numerator)} % {operand_text(divisor)} == 0"
            if isinstance(divisor, int) and isinstance(remainder, int) and 0 <= remainder < divisor:
                offset = terms_of(numerator).get((), 0)
                return f"{operand_text(numerator - offset)} % {divisor} == {(remainder - offset) % divisor}"
    return None


def _as_bounded_remainder(size: Size) -> str | None:
    """`4 * (n // 4) - n + 1 >= 0` reads better as `n % 4 <= 1`."""
    for monomial in terms_of(size):
        if len(monomial) == 1 and monomial[0].kind == "floordiv":
            numerator, divisor = monomial[0].args
            if isinstance(divisor, int) and isinstance(most := size + numerator % divisor, int):
                return f"{operand_text(numerator)} % {divisor} <= {most}"
    return None
