"""How small and how large a formula can be, and the `min` and `max` that use this to stay short."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TypeAlias

from nnkit.shapes.dim import Atom, Dim, Size, function_atom, product, symbol

Interval: TypeAlias = tuple[float, float]  # whole numbers, or an infinity
Ranges: TypeAlias = Mapping[str, Interval]
_FrozenRanges: TypeAlias = frozenset[tuple[str, Interval]]

ANY_SIZE: Interval = (0, math.inf)
_CASE_DEPTH = 5  # each level may double the work


def lowest(size: Size, ranges: Ranges) -> float:
    """A number that the formula never goes below while its symbols stay in their ranges."""
    if not isinstance(size, Dim):
        return size
    return _lowest(size, frozenset((s, ranges[s]) for s in size.symbols if s in ranges), _CASE_DEPTH)


def highest(size: Size, ranges: Ranges) -> float:
    return -lowest(-size, ranges)


def extreme(kind: str, sizes: Iterable[Size], ranges: Ranges) -> Size:
    """The `min` or `max` of sizes, without those that can never win."""
    sign = 1 if kind == "max" else -1
    kept: list[Size] = []
    for size in sorted(flatten(kind, sizes), key=lambda size: (len(str(size)), str(size))):
        if not any(lowest(sign * (other - size), ranges) >= 0 for other in kept):
            kept = [other for other in kept if lowest(sign * (size - other), ranges) < 0] + [size]
    if len(kept) == 1:
        return kept[0]
    if kind == "min" and len(kept) == 2:  # the text of a broadcast reads back as that broadcast
        for first, second in (kept, kept[::-1]):
            parts = flatten("max", [first])
            if len(parts) > 1 and product(parts) == second and all(lowest(p, {}) >= 0 for p in parts):
                return function_atom("broadcast", parts)
    return function_atom(kind, kept)


def flatten(kind: str, sizes: Iterable[Size]) -> set[Size]:
    """The sizes, with each that is itself a call of `kind` replaced by its arguments."""
    flat: set[Size] = set()
    for size in sizes:
        atom = size.atom if isinstance(size, Dim) else None
        flat.update(atom.args if atom and atom.kind == kind else [size])
    return flat


def substitute(size: Size, sizes: Mapping[str, Size], ranges: Ranges | None = None) -> Size:
    """Put sizes in place of symbols, and simplify with what `ranges` says of the others."""
    if not isinstance(size, Dim) or (not ranges and size.symbols.isdisjoint(sizes)):
        return size
    total: Size = 0
    for monomial, coefficient in size.terms.items():
        total = total + coefficient * product(_substitute_atom(a, sizes, ranges or {}) for a in monomial)
    return total


def _substitute_atom(atom: Atom, sizes: Mapping[str, Size], ranges: Ranges) -> Size:
    if atom.kind == "symbol":
        return sizes.get(atom.text, atom.dim)
    args = [substitute(arg, sizes, ranges) for arg in atom.args]
    if atom.kind == "floordiv":
        if ranges and isinstance(divisor := args[1], int) and divisor > 0:
            most = _floor_ratio(highest(args[0], ranges), divisor)
            if most < math.inf and most == _floor_ratio(lowest(args[0], ranges), divisor):
                return int(most)
        # Whatever divides by a size also demands that it is not 0, so that case is refused elsewhere.
        return args[0] // args[1] if args[1] != 0 else 0
    if atom.kind != "broadcast":
        return extreme(atom.kind, args, ranges)
    stretched = flatten("broadcast", args) - {1}
    fixed = [size for size in stretched if isinstance(size, int)]
    if fixed or len(stretched) < 2:
        return min(fixed) if fixed else next(iter(stretched), 1)
    return function_atom("broadcast", stretched)


@lru_cache(maxsize=16384)
def _lowest(size: Size, ranges: _FrozenRanges, depth: int) -> float:
    if not isinstance(size, Dim):
        return size
    plain = _interval(size, dict(ranges))[0]
    if plain < 0 and any(len(m) > 1 for m in size.terms):
        # Counted from their lowest values, symbols cancel in products too: n * n - n at n >= 1.
        shifts = {name: symbol(name) + int(low) for name, (low, _) in ranges if low > 0}
        if shifts and all(atom.kind == "symbol" for m in size.terms for atom in m):
            plain = max(plain, _interval(substitute(size, shifts), {})[0])
    cases = [(m[0], c) for m, c in size.terms.items() if len(m) == 1 and _opens(m[0])]
    if not cases or not depth or sum(map(bool, size.terms)) == 1:
        return plain
    # Intervals forget that terms move together, as in n - n // 2. Opening a factor lets them cancel.
    atom, scale = max(cases, key=lambda case: (_splits_exactly(*case), len(case[0].text), case[0].text))
    rest = size - scale * atom.dim
    if atom.kind == "floordiv":
        numerator, divisor = atom.args
        assert isinstance(divisor, int)
        remainder = divisor - 1 if scale > 0 else 0
        scaled = _lowest(divisor * rest + scale * (numerator - remainder), ranges, depth - 1)
        return max(plain, -_floor_ratio(-scaled, divisor))
    options = [_lowest(rest + scale * arg, ranges, depth - 1) for arg in atom.args]
    return max(plain, min(options) if _splits_exactly(atom, scale) else max(options))


def _opens(atom: Atom) -> bool:
    return atom.kind in ("min", "max") or (atom.kind == "floordiv" and isinstance(atom.args[1], int))


def _splits_exactly(atom: Atom, scale: int) -> bool:
    return atom.kind == ("min" if scale > 0 else "max")


def _interval(size: Size, ranges: Ranges) -> Interval:
    if not isinstance(size, Dim):
        return size, size
    low: float = 0
    high: float = 0
    for monomial, coefficient in size.terms.items():
        term: Interval = (coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in term for b in _atom_interval(atom, ranges)]
            term = min(corners), max(corners)
        low, high = low + term[0], high + term[1]
    return low, high


def _atom_interval(atom: Atom, ranges: Ranges) -> Interval:
    if atom.kind == "symbol":
        return ranges.get(atom.text, ANY_SIZE)
    frozen = frozenset(ranges.items())
    lows = [_lowest(arg, frozen, 2) for arg in atom.args]
    highs = [-_lowest(-arg, frozen, 2) for arg in atom.args]
    if atom.kind == "min":
        return min(lows), min(highs)
    if atom.kind == "max":
        return max(lows), max(highs)
    if atom.kind == "broadcast":
        return (max(lows) if min(lows) > 0 else 0), max(highs)
    divisor = atom.args[1]
    if isinstance(divisor, int):
        return _floor_ratio(lows[0], divisor), _floor_ratio(highs[0], divisor)
    return (0, highs[0]) if min(lows) >= 0 else (-math.inf, math.inf)


def _floor_ratio(bound: float, divisor: int) -> float:
    return bound if abs(bound) == math.inf else bound // divisor
