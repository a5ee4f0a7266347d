"""Writing one LLVM function as text.

Each instruction is written once, and outside every loop that it can leave.
"""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Register(NamedTuple):
    """A value of LLVM's: a number or a pointer, or a vector of them. `depth` is the scope that defines it."""

    name: str
    element: str
    lanes: int = 0
    depth: int = 0

    @property
    def type(self) -> str:
        return vector_of(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def literal(value: Any, element: str = "i64") -> Register:
    if element in ("float", "double"):
        return Register(f"0x{struct.pack('>d', value).hex()}", element)
    bits = int(element[1:])
    return Register(str(int(value) - (2**bits if bits > 1 and value >= 2 ** (bits - 1) else 0)), element)


@dataclass
class _Scope:
    always_runs: bool  # whenever the scope around it does
    writes: frozenset[Any] = frozenset()
    lines: list[str] = field(default_factory=list)
    known: list[Any] = field(default_factory=list)


class Function:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self._scopes = [_Scope(False)]
        self._known: dict[Any, Register] = {}
        self._numbers = itertools.count()

    @property
    def body(self) -> str:
        return "\n".join(line if line.endswith(":") else f"  {line}" for line in self._scopes[0].lines)

    def pure(self, text: str, element: str, lanes: int, *reads: Register) -> Register:
        """An instruction that has no effect and cannot trap, so it runs as early as its operands allow."""
        return self._known.get(text) or self._define(
            text, text, element, lanes, max([0, *(r.depth for r in reads)])
        )

    def load(
        self, text: str, element: str, lanes: int, source: Any, version: int, *reads: Register
    ) -> Register:
        """A load leaves a loop only if it is sure to run, and the loop does not write its source."""
        depth, least = len(self._scopes) - 1, max(read.depth for read in reads)
        while depth > least and self._scopes[depth].always_runs and source not in self._scopes[depth].writes:
            depth -= 1
        writer = max((at for at, scope in enumerate(self._scopes) if source in scope.writes), default=0)
        key = text, version, writer
        return self._known.get(key) or self._define(key, text, element, lanes, depth)

    def once(self, text: str, element: str) -> Register:
        """At the start of the function, and distinct from any other."""
        return self._define(object(), text, element, 0, 0)

    def effect(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def declare(self, name: str, result: str, operands: Sequence[Register]) -> str:
        """The text of a call."""
        self.declarations[f"declare {result} @{name}({', '.join(operand.type for operand in operands)})"] = (
            None
        )
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    @contextmanager
    def loop(
        self, name: str, start: Register, stop: Register, writes: frozenset[Any], may_be_empty: bool = True
    ) -> Iterator[Register]:
        label = f"{name}.{next(self._numbers)}"
        runs = (
            self.pure(f"icmp slt {start}, {stop.name}", "i1", 0, start, stop)
            if may_be_empty
            else literal(1, "i1")
        )
        with self.branch(runs):
            with self._scope(_Scope(True, writes)) as body:
                yield Register(f"%{label}", "i64", 0, len(self._scopes) - 1)
            self._scopes[-1].lines += [
                f"br label %{label}.enter",
                f"{label}.enter:",
                f"br label %{label}.loop",
                f"{label}.loop:",
                f"%{label} = phi i64 [{start.name}, %{label}.enter], [%{label}.next, %{label}.step]",
                *body,
                f"br label %{label}.step",
                f"{label}.step:",
                f"%{label}.next = add nuw nsw i64 %{label}, 1",
                f"%{label}.more = icmp ne i64 %{label}.next, {stop.name}",
                f"br i1 %{label}.more, label %{label}.loop, label %{label}.end",
                f"{label}.end:",
            ]

    @contextmanager
    def branch(self, condition: Register, taken_if: bool = True) -> Iterator[None]:
        label = f"if.{next(self._numbers)}"
        with self._scope(_Scope(False)) as body:
            yield
        targets = [f"label %{label}", f"label %{label}.end"][:: 1 if taken_if else -1]
        jump = f"br {condition}, {', '.join(targets)}"
        self._scopes[-1].lines += [jump, f"{label}:", *body, f"br label %{label}.end", f"{label}.end:"]

    @contextmanager
    def _scope(self, scope: _Scope) -> Iterator[list[str]]:
        self._scopes.append(scope)
        yield scope.lines
        for key in self._scopes.pop().known:
            del self._known[key]

    def _define(self, key: Any, text: str, element: str, lanes: int, depth: int) -> Register:
        result = self._known[key] = Register(f"%v{next(self._numbers)}", element, lanes, depth)
        self._scopes[depth].lines.append(f"{result.name} = {text}")
        self._scopes[depth].known.append(key)
        return result
