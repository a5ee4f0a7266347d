"""Reading the text form. Types on results are optional: they are inferred, and checked if given."""

from __future__ import annotations

import dataclasses
import io
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from nnkit.errors import FormatError, InputError, LimitError, NNKitError, suggest
from nnkit.ir.ambient import contained
from nnkit.ir.annotations import ANNOTATIONS
from nnkit.ir.assemble import assemble, untyped
from nnkit.ir.graph import Graph, Problem
from nnkit.ir.inference.binding import infer
from nnkit.ir.inference.lowering import as_read
from nnkit.ir.node import Node, Origin
from nnkit.ir.text.footnotes import without_footnotes
from nnkit.ir.text.printer import LITERALS
from nnkit.ir.text.tokens import Tokens
from nnkit.ir.value import DTYPES, UNKNOWN, Array, DType, Type, Value, is_float
from nnkit.ir.verifier import shapes_agree
from nnkit.limits import MAX_NESTING
from nnkit.shapes import Constraint, Dim, parse_relations, parse_size, symbols_of

T = TypeVar("T")
_DTYPE_NAMES = {**DTYPES, **{dtype.name: dtype for dtype in DTYPES.values()}, "object": np.dtype(object)}


def spec(text: str) -> Type:
    """The type of an input, such as `f32[batch, 784]`. Names in the shape become symbolic dims."""
    try:
        return _read(text, lambda parser: parser.type(), _no_constants)
    except FormatError as error:
        raise FormatError(
            f"Cannot read the spec {text!r}: {error} Write it like 'f32[batch, 784]'."
        ) from None


def parse(text: str, constants: Mapping[str, Array] | None = None) -> Graph:
    """The graph that `print(graph)` showed. Large weights come by name in `constants=graph.constants`."""

    def provide(name: str, type_: Type) -> Array:
        if constants is None or name not in constants:
            return _no_constants(name, type_)
        array = np.array(constants[name])  # a copy, so that the graph never changes
        if array.shape != type_.shape or not np.can_cast(array.dtype, type_.dtype, "same_kind"):
            raise InputError(f"constants[{name!r}] is {Type(array.dtype, array.shape)}, not {type_}.")
        with np.errstate(all="ignore"):
            converted = array.astype(type_.dtype, copy=False)
        if (lost := _lost(array, converted)).size:
            raise InputError(f"constants[{name!r}] holds {lost[0]}, which {type_} cannot. Widen that type.")
        return converted

    return _typed(_read(text, _Parser.graph, provide))


def parse_example(text: str) -> Graph:
    """Like `parse`, with seeded values for every `const` that has none. Float vectors are positive."""

    def provide(name: str, type_: Type) -> Array:
        draws = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(type_.shape)
        if not is_float(type_.dtype):
            return np.abs(draws * 3).astype(type_.dtype)
        return np.asarray(0.5 + np.abs(draws) if len(type_.shape) < 2 else draws).astype(type_.dtype)

    return _typed(_read(text, _Parser.graph, provide))


def _lost(given: Array, converted: Array) -> Array:
    """The elements that a conversion changed. Floats may be rounded, but not to infinity."""
    if given.dtype == converted.dtype or converted.dtype.kind == "O":
        return np.empty(0)
    if given.dtype.kind not in "iu":
        return given[np.isfinite(given) & ~np.isfinite(converted)]
    with np.errstate(all="ignore"):
        return given[(converted.real.astype(given.dtype) != given) | ((converted.real < 0) != (given < 0))]


def _no_constants(name: str, type_: Type) -> Array:
    raise InputError(
        f"the text leaves out the values of {name!r}. Pass them with constants={{{name!r}: ...}}."
    )


def _read(text: str, what: Callable[[_Parser], T], provide: Callable[[str, Type], Array]) -> T:
    if not isinstance(text, str):
        raise InputError(f"Expected text, but got a {type(text).__name__}.")
    text = io.StringIO(text, newline=None).read()  # any system's line ends
    parser = _Parser(without_footnotes(text), provide)
    try:
        result = what(parser)
        if parser.tokens.peek().kind != "end":
            parser.tokens.fail("the end of the text")
    except NNKitError as error:
        where = f"Line {parser.tokens.peek().line}: " if "\n" in text.strip() else ""
        raise type(error)(f"{where}{error}") from None
    return result


@contained
def _typed(written: Graph) -> Graph:
    """Infer every type, and make a problem of each that was written otherwise."""
    graph = infer(as_read(written))
    problems = list(graph.problems)
    with graph.facts():
        for node in written.nodes:
            for said in node.outputs:
                found = graph[said]
                if UNKNOWN in (said.dtype, found.dtype) or None in (said.shape, found.shape):
                    continue
                if said.dtype != found.dtype or not shapes_agree(said.shape, found.shape):
                    message = (
                        f"Node {node.name!r} gives {found!r}, but the text says {said.type}. "
                        "Fix: correct that type, or leave it out."
                    )
                    problems.append(Problem(node.name, node.op, "shape", message))
    return dataclasses.replace(graph, problems=tuple(problems))


class _Parser:
    def __init__(self, text: str, provide: Callable[[str, Type], Array]) -> None:
        self.tokens, self.provide = Tokens(text), provide
        self.symbols: set[str] = set()
        self.depth = 0

    def graph(self) -> Graph:
        tokens, outer = self.tokens, set(self.symbols)
        tokens.expect("graph")
        name = "graph" if tokens.peek().text == "(" else tokens.name()
        tokens.expect("(")
        defaults: dict[str, Array] = {}
        inputs = tokens.listed(lambda: self._input(defaults), ")")
        self.symbols |= symbols_of(size for value in inputs for size in value.shape or ())
        tokens.expect("{")
        demands, parts = [], []
        while not tokens.accept("return"):
            if tokens.accept("require"):
                options = parse_relations(tokens.formula())
                demands.append(Constraint(options, *map(str, self._labels().get("by", ())[:2])))
            else:
                parts.append(self._statement())
        outputs = tokens.listed(tokens.name, "}")
        for constraint in demands:
            self._require_known(constraint.symbols)
        self.symbols = outer
        constants, nodes = ([p for p in parts if isinstance(p, kind)] for kind in (Value, Node))
        fields = {"raw_constraints": tuple(demands), "defaults": defaults}
        return assemble(name, inputs, constants, nodes, outputs, **fields)  # type: ignore[arg-type]

    def type(self) -> Type:
        tokens = self.tokens
        sequence = tokens.accept("list")
        if sequence:
            tokens.expect("(")
        dtype = self._dtype()
        tokens.expect("[")
        shape = None if tokens.accept("...") else tuple(tokens.listed(self._size, "]"))
        for closing in ["]"] * (shape is None) + [")"] * sequence:
            tokens.expect(closing)
        return Type(dtype, shape, sequence)

    def _size(self) -> Any:
        size = parse_size(self.tokens.formula())
        if isinstance(size, int) and not 0 <= size < 2**63:
            raise FormatError(f"a dim cannot be {size}. Give a size that varies a name, such as 'batch'.")
        return size

    def _dtype(self) -> DType:
        name = self.tokens.take().text
        if name != "?" and name not in _DTYPE_NAMES:
            raise FormatError(f"{name!r} is not a dtype. {suggest(name, DTYPES, most=20)}")
        return _DTYPE_NAMES.get(name, UNKNOWN)

    def _input(self, defaults: dict[str, Array]) -> Value:
        value = self._declared()
        if value.dtype == UNKNOWN and not self.depth:
            raise FormatError(f"the input {value.name!r} needs a type, as in 'x: f32[batch, 3]'.")
        if self.tokens.accept("="):
            self.tokens.expect("const")
            defaults[value.name] = self._constant(value).data
        return value

    def _declared(self) -> Value:
        name = self.tokens.name()
        if not name:
            self.tokens.fail("a name that is not empty before this")
        if not self.tokens.accept(":"):
            return untyped(name)
        return dataclasses.replace(Value.of(name, self.type()), annotations=self._notes(self._labels()))

    def _statement(self) -> Value | Node:
        tokens, line = self.tokens, self.tokens.peek().line
        outputs = tokens.listed(self._declared, "=")
        if not outputs:
            tokens.fail("the name of a result before '='")
        if len(outputs) == 1 and tokens.accept("const"):
            return self._constant(outputs[0], line)
        op = tokens.name()
        tokens.expect("(")
        attrs: dict[str, Any] = {}
        inputs = [value for value in tokens.listed(lambda: self._argument(attrs), ")") if value]
        labels = self._labels()
        name, scope = str((labels.pop("name", ()) or outputs)[0]), tuple(map(str, labels.pop("scope", ())))
        bare = (size.name for value in outputs for size in value.shape or () if isinstance(size, Dim))
        defines = tuple(dict.fromkeys(symbol for symbol in bare if symbol and symbol not in self.symbols))
        self.symbols.update(defines)
        origins = (Origin(name, op, f"line {line}"),)
        node = Node(
            name, op, tuple(inputs), tuple(outputs), attrs, scope, origins, defines, self._notes(labels)
        )
        self._require_known(symbols_of(size for value in outputs for size in value.shape or ()))
        return node

    def _argument(self, attrs: dict[str, Any]) -> Value | None:
        if self.tokens.accept("_"):
            return untyped("")
        name = self.tokens.name()
        if not self.tokens.accept("="):
            return untyped(name)
        is_dtype = name == "dtype" and self.tokens.peek().text in _DTYPE_NAMES
        attrs[name] = self._dtype() if is_dtype else self._attribute()
        return None

    def _attribute(self) -> Any:
        self.depth += 1
        if self.depth > 2 * MAX_NESTING:
            raise LimitError(f"brackets or subgraphs are nested more than {2 * MAX_NESTING} deep.")
        attribute = self._tuple() if self._at_tuple() else self._call_or_scalar()
        self.depth -= 1
        return attribute

    def _at_tuple(self) -> bool:
        """A bracket opens a tuple, unless arithmetic follows it, as in `(n + 1) // 2`."""
        if self.tokens.peek().text != "(":
            return self.tokens.peek().text == "["
        ahead, depth = 1, 1
        while depth and (text := self.tokens.peek(ahead).text):
            if text == "graph" or (text == "," and depth == 1):
                return True
            ahead, depth = ahead + 1, depth + (text == "(") - (text == ")")
        return self.tokens.peek(ahead).text not in ("+", "-", "*", "//", "%")

    def _tuple(self) -> tuple[Any, ...]:
        return tuple(self.tokens.listed(self._attribute, ")" if self.tokens.take().text == "(" else "]"))

    def _call_or_scalar(self) -> Any:
        tokens = self.tokens
        if tokens.peek().text == "graph":
            return self.graph()
        if tokens.peek().kind == "string":
            return tokens.name()
        readers: dict[str, Callable[[], Any]] = {
            "array": self._array,
            "bytes": lambda: self._convert(bytes.fromhex, tokens.name()),
            "dim": lambda: self._dim(tokens.formula()),
            "dtype": self._dtype,
            "opaque": lambda: tokens.fail("plain data; a JAX primitive without a core op has no text form"),
        }
        if tokens.peek(1).text == "(" and tokens.accept("dict") and tokens.accept("("):
            entries: dict[str, Any] = {}
            tokens.listed(lambda: self._argument(entries), ")")
            return entries
        if tokens.peek(1).text == "(" and tokens.peek().text in readers:
            read = readers[tokens.take().text]
            tokens.take()
            attribute = read()
            tokens.expect(")")
            return attribute
        text = tokens.formula()
        compact = text.replace("- ", "-", 1)
        if compact in LITERALS:
            return LITERALS[compact]
        for number in (int, float):
            try:
                return number(compact)
            except ValueError:
                continue
        return self._dim(text)

    def _dim(self, text: str) -> Any:
        size = parse_size(text)
        self._require_known(symbols_of([size]))
        return size

    def _require_known(self, symbols: frozenset[str]) -> None:
        for name in sorted(symbols - self.symbols):
            raise FormatError(
                f"no input has the size {name!r}; text goes in quotes. {suggest(name, self.symbols)}"
            )

    def _array(self) -> Array:
        type_ = self.type()
        self.tokens.expect(",")
        return self._filled(type_, self._attribute())

    def _constant(self, value: Value, line: int | None = None) -> Value:
        if not value.has_fixed_shape or value.dtype == UNKNOWN:
            raise FormatError(f"the constant {value.name!r} needs a type with fixed dims, as in 'w: f32[3]'.")
        following = self.tokens.peek()
        given = following.text not in (",", ")", "return") and line in (None, following.line)
        data = self._filled(value.type, self._attribute()) if given else self.provide(value.name, value.type)
        return dataclasses.replace(Value.constant(value.name, data), annotations=value.annotations)

    def _filled(self, type_: Type, elements: Any) -> Array:
        array = self._convert(lambda items: np.array(items, type_.dtype), elements)
        wide = (
            self._convert(lambda items: np.array(items, float), elements) if is_float(type_.dtype) else array
        )
        if _lost(wide, array).size or (type_.dtype.kind in "biu" and not np.array_equal(array, elements)):
            raise FormatError(f"the values do not all fit {type_}.")
        if type_.shape is None or symbols_of(type_.shape) or array.size != math.prod(type_.shape):
            raise FormatError(f"{array.size} values do not fill {type_}.")
        return self._convert(array.reshape, type_.shape)

    def _convert(self, function: Callable[[Any], T], given: Any) -> T:
        try:
            with np.errstate(all="ignore"):
                return function(given)
        except (ValueError, TypeError, OverflowError) as error:
            raise FormatError(f"cannot use {str(given)[:60]} here: {error}") from None

    def _labels(self) -> dict[str, tuple[Any, ...]]:
        labels = {}
        while self.tokens.accept("@"):
            name = self.tokens.name()
            self.tokens.expect("(")
            labels[name] = tuple(self.tokens.listed(self._attribute, ")"))
        return labels

    def _notes(self, labels: Mapping[str, tuple[Any, ...]]) -> tuple[object, ...]:
        for name in labels.keys() - ANNOTATIONS.keys():
            raise FormatError(f"there is no label @{name}. {suggest(name, ['name', 'scope', *ANNOTATIONS])}")
        return tuple(self._convert(lambda n: ANNOTATIONS[n](*labels[n]), name) for name in labels)
