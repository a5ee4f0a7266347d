"""Reading dims and constraints back from their text. The text is parsed, never run."""

from __future__ import annotations

import ast
import keyword
import operator
import re
import unicodedata
from collections.abc import Callable

from nnkit.errors import FormatError
from nnkit.limits import MAX_FORMULA_CHARS
from nnkit.shapes.bounds import extreme
from nnkit.shapes.constraints import Relation, at_least, equal
from nnkit.shapes.dim import Size, symbol

_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Size, Size], Relation]] = {
    ast.Eq: equal,
    ast.GtE: at_least,
    ast.LtE: lambda a, b: at_least(b, a),
    ast.Gt: lambda a, b: at_least(a, b + 1),
    ast.Lt: lambda a, b: at_least(b, a + 1),
}


def symbol_name(text: str) -> str:
    """The nearest Python identifier to a file's name for a dim."""
    letters = (c if f"_{c}".isidentifier() else " " for c in unicodedata.normalize("NFKC", text[:80]))
    name = re.sub(" +", "_", "".join(letters).strip()) or "n"
    if not name.isidentifier():
        name = f"n{name}"
    return f"{name}_" if keyword.iskeyword(name) or name in ("min", "max") else name


def parse_size(text: str) -> Size:
    return size_from_syntax(_syntax(text))


def parse_shape(text: str) -> tuple[Size, ...]:
    """Dims between commas, with or without brackets: `batch, 3, 2 * n`."""
    tree = _syntax(text.strip() or "()")
    return tuple(map(size_from_syntax, tree.elts if isinstance(tree, ast.Tuple | ast.List) else [tree]))


def parse_relations(text: str) -> tuple[Relation, ...]:
    """The options of a constraint: `n == m or n == 1`."""
    tree = _syntax(text)
    options = tree.values if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.Or) else [tree]
    relations = []
    for option in options:
        match option:
            case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
                relations.append(_COMPARISONS[type(op)](size_from_syntax(left), size_from_syntax(right)))
            case _:
                raise FormatError(f"{text!r} is not a constraint. Write one comparison, like 'seq <= 512'.")
    return tuple(relations)


def size_from_syntax(tree: ast.expr) -> Size:
    try:
        return _size(tree)
    except ZeroDivisionError:
        raise FormatError(f"The dim {ast.unparse(tree)!r} divides by zero.") from None
    except RecursionError:
        raise FormatError("A dim's formula is nested too deeply. Write it more simply.") from None


def _size(tree: ast.expr) -> Size:
    match tree:
        case ast.Constant(int() as number) if not isinstance(number, bool):
            return number
        case ast.Name(name) if name not in ("min", "max"):
            return symbol(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_size(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_size(left), _size(right))
        case ast.Call(ast.Name("min" | "max" as kind), [_, _, *_] as args, []):
            return extreme(kind, map(_size, args), {})
    raise FormatError(
        f"{ast.unparse(tree)!r} is not a dim. Use whole numbers, names, + - * // %, min and max."
    )


def _syntax(text: str) -> ast.expr:
    if len(text) > 8 * MAX_FORMULA_CHARS:
        raise FormatError(f"The formula {text[:40]!r}... is too long.")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FormatError(f"Cannot read {text!r} as dims. Write them like 'batch, 3, 2 * n'.") from None
