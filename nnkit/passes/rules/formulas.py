"""Arithmetic nodes read as one polynomial, so that a rule need not care how an exporter ordered them.

`x * 0.5 * (1 + e)` and `(e + 1) * x / 2` both expand to `{term(x): 0.5, term(x, e): 0.5}`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from nnkit.ir import OPS, Node, Value
from nnkit.ops.composite import interpret
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rules.matching import is_close, uniform

Term: TypeAlias = frozenset[tuple[Value, int]]  # values, each with its power
Formula: TypeAlias = dict[Term, float]  # terms, each with its coefficient
Opens: TypeAlias = Callable[[Node], bool]

ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow")
ONE: Term = frozenset()
_MOST_TERMS, _DEEPEST, _MOST_BELOW = 4, 7, 8


def term(*factors: Value) -> Term:
    return frozenset(Counter(factors).items())


def expand(graph: Neighbourhood, value: Value, opens: Opens | None = None, depth: int = _DEEPEST) -> Formula:
    """A value as a formula of the values above it.

    `opens` says which nodes to look into. By default those are the arithmetic nodes with one reader.
    """
    number = uniform(value)
    if number is not None:
        return {ONE: number}
    node = graph.producer(value) if depth else None
    if node and (opens(node) if opens else node.op in ARITHMETIC and graph.uses(value) == 1):
        formula = _combined(node.op, [expand(graph, operand, opens, depth - 1) for operand in node.inputs])
        if formula and len(formula) <= _MOST_TERMS:
            return formula
    return {term(value): 1.0}


def _combined(op: str, operands: list[Formula]) -> Formula | None:
    a, b = operands[0], operands[-1]
    if op == "reshape":
        return a
    if op == "neg":
        return _product(a, {ONE: -1.0})
    if op == "mul":
        return _product(a, b)
    if op in ("add", "sub"):  # like terms are not collected: inf - inf is not 0
        sign = 1 if op == "add" else -1
        return a | {t: sign * c for t, c in b.items()} if a.keys().isdisjoint(b) else None
    if op == "div":
        inverse = _power(b, -1)
        return inverse and _product(a, inverse)
    return _power(a, int(b[ONE])) if b.keys() == {ONE} and b[ONE] in (2, 3) else None


def _product(a: Formula, b: Formula) -> Formula | None:
    result: Formula = {}
    for left, p in a.items():
        for right, q in b.items():
            powers = dict(left)
            for value, power in right:
                if powers.get(value, 0) * power < 0:  # x / x is not always 1
                    return None
                powers[value] = powers.get(value, 0) + power
            result[frozenset(powers.items())] = p * q
    return result if len(result) == len(a) * len(b) else None


def _power(a: Formula, exponent: int) -> Formula | None:
    (factors, coefficient), *others = a.items()
    if others or not 1e-30 < abs(coefficient) < 1e30:
        return None
    return {frozenset((value, power * exponent) for value, power in factors): coefficient**exponent}


def around_curve(op: str, x: Value, curve: Formula, **attrs: Any) -> tuple[Formula, Formula]:
    """The definition of an activation that is arithmetic around one other op, such as `erf`.

    Gives what that op reads, and what the activation is if that op gives `curve`.
    """
    arguments: list[Formula] = []

    def compute(part: str, *operands: Formula) -> Formula | None:
        if part in ARITHMETIC:
            return _combined(part, list(operands))
        arguments.extend(operands)
        return curve

    parts: Any = OPS[op].decompose
    whole = interpret(parts, compute, lambda number, _: {ONE: number}, {term(x): 1.0}, **attrs)
    return arguments[0], whole


def matches(formula: Formula, wanted: Mapping[Term, float], like: Value) -> bool:
    """Whether a formula has just these terms, with these coefficients to the precision of `like`."""
    return formula.keys() == wanted.keys() and all(is_close(formula[t], c, like) for t, c in wanted.items())


def values_in(formula: Formula) -> list[Value]:
    return sorted({value for factors in formula for value, _ in factors}, key=str)


def formulas_below(
    graph: Neighbourhood, anchor: Value, opens: Opens = lambda node: False
) -> Iterator[tuple[Value, Formula]]:
    """The values that arithmetic makes of `anchor` and that could replace it, nearest first, as formulas.

    A value could replace it if nothing else reads the anchor or what lies between the two.
    Besides those nodes between, the formulas look into the ones that `opens` accepts.
    """
    between: dict[Node, None] = {}
    unread = dict.fromkeys(graph.consumers(anchor))
    last = anchor
    while unread and len(between) < _MOST_BELOW and not graph.is_output(last):
        waits = {node: any(graph.producer(v) in unread for v in node.inputs) for node in unread}
        node = min(unread, key=lambda node: (waits[node], node.op in ("add", "sub")))
        if node.op not in ARITHMETIC or node.output.shape is None:
            return
        del unread[node]
        between[node], last = None, node.output
        if not unread:
            yield last, expand(graph, last, lambda node: node in between or opens(node))
        unread.update((reader, None) for reader in graph.consumers(last) if reader not in between)


def formula_text(formula: Formula) -> str:
    def text(factors: Term, coefficient: float) -> str:
        names = sorted(value.name + (f"^{power}" if power != 1 else "") for value, power in factors)
        return " * ".join([f"{coefficient:.6g}"] * (coefficient != 1 or not names) + names)

    return " + ".join(text(*item) for item in formula.items()).replace("+ -", "- ")
