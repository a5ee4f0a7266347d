"""From a routine's statements to LLVM. It knows no op of the graph.

A product is just loops, like the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nnkit.backends.native.addressing import FAILED, Addressing
from nnkit.backends.native.function import Register, literal
from nnkit.backends.native.instructions import Instructions, counting, element_of
from nnkit.loops import Expr, Index, apply
from nnkit.loops.maths import spelled_out
from nnkit.loops.schedule import UNROLLED, VECTOR
from nnkit.loops.statements import Block, Statement
from nnkit.loops.terms import walk

PARAMETERS = "ptr %arguments, ptr %addresses, i64 %first, i64 %last, ptr %scratch"
"""A kernel runs its tasks from `first` up to `last`. Its arguments: sizes, then tensors' places."""
# Tuning for one CPU orders the instructions, which takes an eighth of the compile time and gains nothing.
_ATTRIBUTES = 'nounwind "tune-cpu"="generic"'


def emit(code: Statement, name: str) -> tuple[str, list[str]]:
    """The definition of a function, and the declarations that it needs."""
    tasks, body, size_count = code.args
    emitter = _Emitter(size_count)
    emitter.kernel(tasks, body)
    definition = f"define void @{name}({PARAMETERS}) {_ATTRIBUTES} {{\n{emitter.code.body}\n  ret void\n}}"
    return definition, list(emitter.code.declarations)


class _Emitter:
    def __init__(self, size_count: int) -> None:
        self.code = Instructions()
        self.memory = Addressing(self.code, size_count, self.value)
        self.mask: Register | None = None  # the lanes that count
        self.values: dict[Expr, Register] = {}  # those of the present statement

    def kernel(self, tasks: tuple[Index, ...], body: Block) -> None:
        code, memory = self.code, self.memory
        with code.loop("task", Register("%first", "i64"), Register("%last", "i64"), _written(body)) as rest:
            for task in tasks[:0:-1]:
                count = memory.divisor(task.extent)
                whole = code.quotient(rest, count)
                memory.now[task], rest = code.binary("sub", rest, code.binary("mul", whole, count)), whole
            memory.now.update(dict.fromkeys(tasks[:1], rest))
            self.block(body)

    def block(self, block: Block) -> None:
        for statement in block:
            self.values = {}
            match statement.op, statement.args:
                case "for", (kind, variable, stop, body):
                    self.loop(kind, variable, stop, body)
                case "if", (condition, body, otherwise):
                    self.branch(self.value(condition), body, otherwise)
                case "store", (target, place, value):
                    self.memory.store(target, place, self.value(value), self.mask)
                case "prefetch", (source, place):
                    hint = [self.memory.pointer(source, place)[0], *(literal(n, "i32") for n in (0, 2, 1))]
                    self.code.effect(self.code.declare("llvm.prefetch.p0", "void", hint))

    def loop(self, kind: str, variable: Index, stop: Index | None, body: Block) -> None:
        memory = self.memory
        if kind == UNROLLED:
            for step in range(variable.args[1]):
                memory.now[variable] = step
                self.block(body)
        elif kind == VECTOR:
            with self.in_lanes(variable):
                self.block(body)
        else:
            end = memory.size(variable.extent) if stop is None else memory.integer(stop)
            steps = self.code.loop(
                variable.name, literal(0), end, _written(body), may_be_empty=stop is not None
            )
            with steps as memory.now[variable]:
                self.block(body)

    @contextmanager
    def in_lanes(self, variable: Any) -> Iterator[None]:
        self.memory.now[variable], self.memory.vector = counting(variable.extent), variable
        yield
        self.memory.vector = None

    def branch(self, condition: Register, body: Block, otherwise: Block) -> None:
        outer = self.mask
        if condition.lanes:
            self.mask = condition = self.code.binary("and", condition, outer) if outer else condition
        with self.code.branch(self.code.any_lane(condition)):
            self.block(body)
        self.mask = outer
        if otherwise:
            with self.code.branch(condition, taken_if=False):
                self.block(otherwise)

    def value(self, value: Expr) -> Register:
        if value not in self.values:
            if simpler := spelled_out(value):
                for operand in value.operands:  # first, or a chain of long formulas would nest too deeply
                    self.value(operand)
            self.values[value] = self.value(simpler) if simpler else self.computed(value)
        return self.values[value]

    def computed(self, value: Expr) -> Register:
        code, memory = self.code, self.memory
        match value.op, value.operands:
            case "number", _:
                return literal(value.number, element_of(value.dtype))
            case "position", (index,):
                return memory.integer(index)
            case "within", (index, size):
                return memory.within(index, size)
            case "load", (source, place, guards):
                return memory.load(source, place, guards, self.mask)
            case "cast", (x,):
                return code.cast(self.value(x), x.dtype, value.dtype)
            case "bitcast", (x,):
                return code.convert("bitcast", self.value(x), element_of(value.dtype))
            case "pick", (index, options):
                return self.picked(memory.integer(index), options)
            case "reduce", (combine, (variable,), x):
                with self.in_lanes(variable):
                    lanes = code.splat(self.value(x), variable.extent)
                return code.across(lanes, lambda a, b: self.combined(combine, value, a, b))
            case "checked", (condition, x):
                failed = code.apply("not", condition.dtype, [self.value(condition)])
                with code.branch(
                    code.any_lane(code.binary("and", failed, self.mask) if self.mask else failed)
                ):
                    code.effect(f"store i64 1, {memory.address(FAILED)}")
                return self.value(x)
        return code.apply(value.op, value.operands[-1].dtype, list(map(self.value, value.operands)))

    def picked(self, choice: Register, options: tuple[Expr, ...]) -> Register:
        if choice.name.isdigit():
            return self.value(options[int(choice.name)])
        result = self.value(options[0])
        for number, option in enumerate(options[1:], 1):
            chosen = self.code.binary("icmp eq", choice, literal(number), "i1")
            result = self.code.select(chosen, self.value(option), result)
        return result

    def combined(self, combine: str, like: Expr, *registers: Register) -> Register:
        operands = [Expr("given", like.dtype, register) for register in registers]
        self.values.update(zip(operands, registers, strict=True))
        return self.value(apply(combine, *operands))


def _written(block: Block) -> frozenset[Any]:
    return frozenset(term.args[0] for term in walk(block) if term.op == "store")
