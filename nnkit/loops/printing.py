"""The loop IR as Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from nnkit.ir import Type, dtype_name
from nnkit.loops.index import Index, flattened
from nnkit.loops.stages import LOCAL, REGISTERS, Tensor
from nnkit.loops.statements import Block, Loops, Statement
from nnkit.loops.terms import Term, walk
from nnkit.loops.values import BOOL, Expr

# Each with its binding strength, as Python has it.
_SIGNS = {
    "less": ("<", 2), "less_equal": ("<=", 2), "equal": ("==", 2), "or": ("|", 3), "xor": ("^", 4),
    "and": ("&", 5), "shift_left": ("<<", 6), "shift_right": (">>", 6), "add": ("+", 7), "sub": ("-", 7),
    "mul": ("*", 8), "div": ("/", 8),
}  # fmt: skip
_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "max", "minimum": "min"}
_TIGHTEST = 10
_INDENT = "    "


def listing(loops: Loops) -> str:
    lines = []
    for copy, setup in loops.setup:
        lines += [f"# Once: {copy.name} is {Type(copy.dtype, copy.shape)}", listing(setup), ""]
    for depth, task in enumerate(loops.tasks):
        lines.append(f"{_INDENT * depth}for {task.name} in parallel({task.extent}):")
    own = [term for term in walk(loops.body) if term.op in (LOCAL, REGISTERS)]
    declared = [f"{each.name} = {each.role}({dtype_name(each.dtype)}, {list(each.shape)})" for each in own]
    lines += [_INDENT * len(loops.tasks) + line for line in (*declared, *_lines(loops.body))]
    return "\n".join(lines)


def text(term: Term) -> str:
    if isinstance(term, Statement):
        return "\n".join(_lines((term,)))
    return str(term.name) if isinstance(term, Tensor) else _formula(term, {})


def _lines(block: Block) -> Iterator[str]:
    def indented(inner: Block) -> Iterator[str]:
        return (_INDENT + line for line in _lines(inner))

    for statement in block:
        match statement.op, statement.args:
            case "for", (kind, variable, stop, body):
                yield f"for {variable.name} in {kind}({stop}):"
                yield from indented(body)
            case "if", (condition, body, otherwise):
                yield f"if {condition}:"
                yield from indented(body)
                yield from ["else:", *indented(otherwise)] if otherwise else ()
            case "prefetch", (source, place):
                yield f"prefetch({source}, {place})"
            case "store", (target, at, value):
                yield from _assignment(_element(target, at, {}), value)


def _assignment(target: str, value: Expr) -> Iterator[str]:
    """What is used several times gets a name first."""
    uses = Counter(part for term in walk(value) for part in term.parts)
    names: dict[Term, str] = {}

    def name_parts(term: Term, seen: set[Term]) -> Iterator[str]:
        for part in () if term.op == "reduce" else term.parts:
            if part not in seen:
                seen.add(part)
                yield from name_parts(part, seen)
                is_long = part.op in ("div", "mod") if isinstance(part, Index) else isinstance(part, Expr)
                if is_long and uses[part] > 1 and part.op not in ("number", "within"):
                    yield f"t{len(names)} = {_formula(part, names)}"
                    names[part] = f"t{len(names)}"

    yield from name_parts(value, set())
    if value.op == "fma" and _formula(value.args[3], {}) == target:
        yield f"{target} += {_formula(value.args[1], names, 8)} * {_formula(value.args[2], names, 9)}"
    else:
        yield f"{target} = {_formula(value, names)}"


def _element(source: Tensor, at: Any, names: Mapping[Term, str]) -> str:
    by_axis = f"{source}[{', '.join(_formula(index, names) for index in at) or '()'}]"
    flat = f"{source}.flat[{_formula(flattened(at, source.shape), names)}]"
    return flat if flat.count("//") + flat.count("%") < by_axis.count("//") + by_axis.count("%") else by_axis


def _formula(term: Any, names: Mapping[Term, str], around: int = 0) -> str:
    """In brackets if it binds less tightly than what is `around` it."""
    if not isinstance(term, Term):
        shown, strength = str(term), _TIGHTEST if str(term).isalnum() or str(term).isidentifier() else 7
    elif term in names:
        return names[term]
    else:
        shown, strength = (_index if isinstance(term, Index) else _value)(term, names)
    return f"({shown})" if strength < around else shown


def _index(index: Any, names: Mapping[Term, str]) -> tuple[str, int]:
    match index.op, index.args:
        case "variable", _:
            return index.name, _TIGHTEST
        case "read", (value,):
            return _formula(value, names, _TIGHTEST), _TIGHTEST
        case "div" | "mod", (inner, size):
            sign = "//" if index.op == "div" else "%"
            return f"{_formula(inner, names, 9)} {sign} {_formula(size, names, 9)}", 8
        case "min" | "max", (a, b):
            return f"{index.op}({_formula(a, names)}, {_formula(b, names)})", _TIGHTEST
    parts = []
    for atom, factor in index.terms.items():
        negative = isinstance(factor, int) and factor < 0
        size = -factor if negative else factor
        scaled = f"{_formula(size, names, 8)} * {_formula(atom, names, 9)}"
        parts.append("-" * negative + (_formula(atom, names, 9 * negative) if size == 1 else scaled))
    parts += [str(index.constant)] * (index.constant != 0 or not parts)
    shown = " + ".join(sorted(parts, key=lambda part: part.startswith("-"))).replace("+ -", "- ")
    return shown, _TIGHTEST if shown.isalnum() else 7


def _value(value: Any, names: Mapping[Term, str]) -> tuple[str, int]:
    def show(term: Any, around: int = 0) -> str:
        return _formula(term, names, around)

    match value.op, value.operands:
        case "number", _:
            return str(value.dtype.type(value.number)), 9
        case "position", (index,):
            return _index(index, names)
        case "load", (source, at, guards):
            element = _element(source, at, names)
            tests = " and ".join(show(guard, 2) for guard in guards)
            return (f"{element} if {tests} else 0", 0) if guards else (element, _TIGHTEST)
        case "within", (index, size):
            return f"0 <= {show(index)} < {size}", 2
        case "where", (condition, yes, no):
            return f"{show(yes, 1)} if {show(condition, 1)} else {show(no, 1)}", 0
        case "pick", (index, options):
            return f"[{', '.join(map(show, options))}][{show(index)}]", _TIGHTEST
        case "reduce", (combine, variables, term):
            loops = " ".join(f"for {each.name} in range({each.extent})" for each in variables)
            return f"{_REDUCTIONS[combine]}({show(term, 1)} {loops})", _TIGHTEST
        case "cast", (x,):
            return f"{dtype_name(value.dtype)}({show(x)})", _TIGHTEST
        case "bitcast", (x,):
            return f"{show(x, _TIGHTEST)}.view({dtype_name(value.dtype)})", _TIGHTEST
        case "neg", (x,):
            return f"-{show(x, 9)}", 9
        case "and" | "or", (a, b) if value.dtype == BOOL:
            return f"{show(a, 2)} {value.op} {show(b, 1 + (b.op != value.op))}", 1
        case op, (a, b) if op in _SIGNS:
            sign, strength = _SIGNS[op]
            return f"{show(a, strength + (strength == 2))} {sign} {show(b, strength + 1)}", strength
    name = {"maximum": "max", "minimum": "min", "not": "invert"}.get(value.op, value.op)
    return f"{name}({', '.join(map(show, value.operands))})", _TIGHTEST
