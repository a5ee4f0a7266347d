"""Values and indices as lines of OpenCL C. Each op gets a line of its own."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from nnkit.backends.opencl import operations
from nnkit.backends.opencl.operations import type_of
from nnkit.loops import Expr, Index, Tensor
from nnkit.loops.maths import spelled_out
from nnkit.loops.routine import Argument, free_variables
from nnkit.loops.stages import REGISTERS
from nnkit.loops.terms import Term
from nnkit.loops.values import BOOL


class Pointer(NamedTuple):
    name: str
    space: str  # global, local or private


def name_of(variable: Index) -> str:
    """A user may call a loop anything, such as `int`."""
    return variable.name if re.fullmatch(r"[a-z]\d*", variable.name) else f"{variable.name}_"


def size_of(size: Any) -> str:
    return f"size{size.place}" if type(size) is Argument else str(size)


class Formulas:
    """Inside a vector loop, whatever depends on its variable `lanes` is a vector of `width` lanes.

    With `by_items` each lane is a work-item instead, which has only its own share of the registers.
    """

    def __init__(self, pointers: Mapping[Tensor, Pointer], by_items: bool) -> None:
        self.pointers, self.by_items = pointers, by_items
        self.lines: list[str] = []
        self.known: dict[Term, str] = {}  # within the present statement
        self.lanes: Index | None = None
        self.width = 1
        self.is_summing = self.reads_zeros = self.may_fail = False
        self.divisors: dict[int, None] = {}  # places among the sizes
        self._lane = ""  # what to add to `lanes`
        self._depth = 1
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def braces(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        known, self.known = self.known, dict(self.known)
        self._depth += 1
        yield
        self._depth -= 1
        self.known = known
        self.line("}")

    def named(self, kind: str, text: str) -> str:
        name = f"tmp{next(self._numbers)}"
        self.line(f"{kind} {name} = {text};")
        return name

    def index(self, index: Index) -> str:
        """In a vector, that of its first lane."""
        return self._sum(index.terms, index.constant)

    def _sum(self, terms: Mapping[Index, Any], constant: Any) -> str:
        parts = [self._atom(atom) + f" * {size_of(factor)}" * (factor != 1) for atom, factor in terms.items()]
        return " + ".join(parts + [size_of(constant)] * (constant != 0 or not parts))

    def _atom(self, atom: Index) -> str:
        if atom.op == "variable":
            return f"({name_of(atom)} + {self._lane})" if atom is self.lanes and self._lane else name_of(atom)
        if atom not in self.known:
            match atom.op, atom.args:
                case "read", (value,):
                    text = self.value(value)
                case "min" | "max", (a, b):
                    text = f"{atom.op.upper()}({self.index(a)}, {self.index(b)})"
                case _, (index, size, signed):
                    x = self.index(index)
                    whole = self.quotient(x, size, signed)
                    text = whole if atom.op == "div" else f"{x} - {whole} * {size_of(size)}"
            self.known[atom] = self.named("long", text)
        return self.known[atom]

    def quotient(self, x: str, size: Any, signed: bool = False) -> str:
        """Rounded down. A divisor that is not an argument is a power of two."""
        if type(size) is not Argument:
            return f"(({x}) >> {size.bit_length() - 1})"
        self.divisors[size.place] = None
        return f"{'FLOOR_' * signed}DIV({x}, {size_of(size)})"

    def element(self, tensor: Tensor, place: Index, width: int = 1) -> str:
        """What can be read or assigned to."""
        terms, constant = place.terms, place.constant
        if self.by_items and tensor.role == REGISTERS and self.lanes in terms:
            del terms[self.lanes]
            terms = {atom: factor // self.lanes.extent for atom, factor in terms.items()}
        return self._at(tensor, self.pointers[tensor].name, self._sum(terms, constant), width)

    def _at(self, tensor: Tensor, pointer: str, offset: str, width: int) -> str:
        if width == 1:
            return f"{pointer}[{offset}]"
        return f"*({self.pointers[tensor].space} loose_{type_of(tensor.dtype, width)} *)&{pointer}[{offset}]"

    def width_of(self, value: Expr) -> int:
        return self.width if self.lanes in value.variables else 1

    def widened(self, value: Expr, width: int) -> str:
        text = self.value(value)
        return text if self.width_of(value) == width else operations.splat(text, value.dtype, width)

    def value(self, value: Expr) -> str:
        """A name or a literal."""
        if value not in self.known:
            self.known[value] = self._defined(value, self.width_of(value))
        return self.known[value]

    def _defined(self, value: Expr, width: int) -> str:
        if value.op == "number":
            return operations.literal(value.number, value.dtype)
        if width > 1 and not self._works_on_vectors(value):
            return self._lane_by_lane(value)
        if simpler := spelled_out(value):
            for operand in value.operands:  # first, or a chain of long formulas would nest too deeply
                self.value(operand)
            return self.value(simpler)
        if value.op == "checked":
            self.may_fail = True
            self.line(f"if (!{self.value(value.operands[0])}) *failed = 1;")
            return self.value(value.operands[1])
        return self.named(type_of(value.dtype, width), self._computed(value, width))

    def _computed(self, value: Expr, width: int) -> str:
        match value.op, value.operands:
            case "position", (index,):
                return self.index(index)
            case "within", (index, size):
                return f"(ulong)({self.index(index)}) < (ulong){size_of(size)}"
            case "load", (source, place, guards):
                return self._load(source, place, guards, width) + " != 0" * (value.dtype == BOOL)
            case "pick", (index, options):
                choice, (*others, last) = self.index(index), (self.widened(x, width) for x in options)
                return "".join(f"{choice} == {number} ? {x} : " for number, x in enumerate(others)) + last
        return operations.operation(value, [self.widened(x, width) for x in value.operands], width)

    def _load(self, source: Tensor, place: Index, guards: tuple[Expr, ...], width: int) -> str:
        if not guards:
            return self.element(source, place, width)
        holds, (name, space) = " && ".join(map(self.value, guards)), self.pointers[source]
        if self.by_items or not self.is_summing or space != "global":
            return f"({holds} ? {self.element(source, place, width)} : ({type_of(source.dtype, width)})0)"
        # A pointer that leads to zeros is chosen once, where a CPU would test the guards in each step.
        self.reads_zeros = True
        terms, kind = place.terms, f"global const {operations.stored_type(source.dtype)} *"
        free = {variable: terms.pop(variable) for variable in free_variables(place, guards)}
        start = self.named(kind, f"{holds} ? &{name}[{self._sum(terms, place.constant)}] : ({kind})zeros")
        return self._at(source, start, self._sum(free, 0), width)

    def _works_on_vectors(self, value: Expr) -> bool:
        match value.op, value.operands:
            case "position" | "within", _:
                return False
            case "load", (source, place, guards):
                return self.lies_in_a_row(source, place) and not any(
                    self.lanes in g.variables for g in guards
                )
            case "pick" | "checked", (deciding, _) if self.lanes in deciding.variables:
                return False
        return operations.works_on_vectors(value)

    def lies_in_a_row(self, tensor: Tensor, place: Index) -> bool:
        """Whether one access moves all the lanes."""
        assert self.lanes
        return operations.is_loaded_in_vectors(tensor.dtype) and place.stride(self.lanes) == 1

    def _lane_by_lane(self, value: Expr) -> str:
        name, width, known = f"tmp{next(self._numbers)}", self.width, self.known
        self.line(f"{type_of(value.dtype)} {name}[{width}];")
        self.width, self._lane, self.known = 1, "lane", {}
        is_quick = value.op == "load" and not value.operands[2]  # unrolling any other only slows the build
        with self.braces(
            f"{'UNROLLED' if is_quick else 'ROLLED'} for (int lane = 0; lane < {width}; lane++)"
        ):
            self.line(f"{name}[lane] = {'-' * (value.dtype == BOOL)}{self.value(value)};")
        self.width, self._lane, self.known = width, "", known
        vector = type_of(value.dtype, width)
        return self.named(vector, f"*(loose_{vector} *){name}")
