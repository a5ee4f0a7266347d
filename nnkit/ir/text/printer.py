"""The text form of a graph, as `print(graph)` shows it and `nk.parse` reads it."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.ir.annotations import ANNOTATIONS
from nnkit.ir.graph import Graph
from nnkit.ir.node import Node
from nnkit.ir.op import OPS
from nnkit.ir.text.footnotes import short_name, with_footnotes
from nnkit.ir.value import Array, Type, Value, dtype_name
from nnkit.shapes import Dim

KEYWORDS = frozenset({"graph", "return", "require", "const", "_"})
LITERALS = {"None": None, "True": True, "False": False, "inf": np.inf, "nan": np.nan}
_MOST_INLINE_ELEMENTS = 64
_MOST_ENDS = 6
_WIDTH = 110


def graph_text(graph: Graph) -> str:
    return with_footnotes(_block(graph))


def graph_headline(graph: Graph) -> str:
    """One line, however many ends the graph has."""
    counts = {"nodes": len(graph.nodes), "problems": len(graph.problems), "warnings": len(graph.warnings)}
    counted = ", ".join(f"{count} {what}" for what, count in counts.items() if count or what == "nodes")
    return (
        f"<Graph {short_name(graph.name)!r} ({_ends(graph.inputs)}) -> ({_ends(graph.outputs)}), {counted}>"
    )


def _ends(values: Sequence[Value]) -> str:
    """Among many, those whose names differ only in a number are listed once, as `past.*.key (x30)`."""
    groups: dict[tuple[str, str], list[Value]] = {}
    for value in values:
        pattern = re.sub(r"\d+", "*", value.name) if len(values) > _MOST_ENDS else value.name
        groups.setdefault((pattern, str(value.type)), []).append(value)
    texts, left = [], len(values)
    for (pattern, type_), alike in groups.items():
        name = short_name(alike[0].name) if len(alike) == 1 else f"{short_name(pattern)} (x{len(alike)})"
        texts.append(f"{name}: {short_name(type_)}")
        left -= len(alike)
        if left and (len(texts) == _MOST_ENDS or sum(map(len, texts)) > 2 * _WIDTH):
            return ", ".join([*texts, f"and {left} more"])
    return ", ".join(texts)


def _listed(items: Iterable[str], indent: str) -> str:
    """On one line if they are few, else each on its own."""
    texts = list(items)
    if len(texts) <= _MOST_ENDS or sum(map(len, texts)) <= _WIDTH:
        return ", ".join(texts)
    return ",".join(f"\n{indent}{text}" for text in texts)


def _block(graph: Graph) -> str:
    inputs = (
        _declared(value) + (f" = {_data(graph.defaults[value.name])}" if value.name in graph.defaults else "")
        for value in graph.inputs
    )
    body = "\n".join(_statements(graph)).replace("\n", "\n  ")
    return f"graph {name_text(graph.name)}({_listed(inputs, '    ')}) {{\n  {body}\n}}"


def node_text(node: Node) -> str:
    """One node as a statement. Attributes that have their default are left out."""
    return f"{', '.join(map(_declared, node.outputs))} = {_call(node)}"


def name_text(name: str) -> str:
    return name if name.isidentifier() and name not in KEYWORDS else _quoted(name) if name else "_"


def attribute_text(item: Any) -> str:
    match item:
        case Dim():
            return f"dim({item})" if item.symbols & {*LITERALS, *KEYWORDS} else str(item)
        case Graph():
            return _block(item)
        case str():
            return _quoted(item)
        case bytes():
            return f'bytes("{item.hex()}")'
        case tuple() | list():
            return f"({', '.join(map(attribute_text, item))}{',' * (len(item) == 1)})"
        case Mapping():
            return f"dict({', '.join(f'{name_text(k)}={attribute_text(v)}' for k, v in item.items())})"
        case np.dtype():
            return f"dtype({dtype_name(item)})"
        case np.ndarray():
            return f"array({Type(item.dtype, item.shape)}, {_elements(item)})"
        case None | bool() | int() | float() | np.generic():
            return str(item)
    return f"opaque({_quoted(type(item).__name__)})"


def _statements(graph: Graph) -> Iterator[str]:
    for constraint in graph.raw_constraints:
        by = f" @by({_quoted(constraint.node)}, {_quoted(constraint.reason)})" if constraint.node else ""
        yield f"require {constraint}{by}"
    declared = {""}

    def constants(values: tuple[Value, ...]) -> Iterator[str]:
        for value in values:
            if value.is_constant and value.name not in declared:
                declared.add(value.name)
                yield f"{_declared(value)} = {_data(value.data)}"

    for node in graph.nodes:
        yield from constants(node.inputs)
        labels = [f" @name({_quoted(node.name)})"] * (node.name != node.output.name)
        labels += [f" @scope({', '.join(map(_quoted, node.scope))})"] * bool(node.scope)
        yield node_text(node) + "".join(labels) + _annotations(node.annotations)
    yield from constants(graph.outputs)
    results = _listed((name_text(value.name) for value in graph.outputs), "  ")
    yield f"return {results}".replace("return \n", "return\n").strip()


def _call(node: Node) -> str:
    defaults = OPS[node.op].defaults if node.op in OPS else {}
    texts = {key: attribute_text(attribute) for key, attribute in node.attrs.items()}
    attrs = [
        f"{name_text(key)}={text}"
        for key, text in sorted(texts.items())
        if key not in defaults or text != attribute_text(defaults[key])
    ]
    plain = all(map(str.isidentifier, node.op.split("."))) and node.op not in KEYWORDS
    operands = (name_text(value.name) for value in node.inputs)
    return f"{node.op if plain else _quoted(node.op)}({', '.join([*operands, *attrs])})"


def _declared(value: Value) -> str:
    return f"{name_text(value.name)}: {value.type}{_annotations(value.annotations)}"


def _annotations(notes: tuple[Any, ...]) -> str:
    return "".join(
        f" @{type(note).__name__}({', '.join(map(attribute_text, dataclasses.astuple(note)))})"
        for note in notes
        if type(note).__name__ in ANNOTATIONS
    )


def _data(array: Array) -> str:
    return "const" if array.size > _MOST_INLINE_ELEMENTS else f"const {_elements(array)}"


def _elements(array: Array) -> str:
    def text(element: Any) -> str:
        if array.dtype.kind in "cOSU":
            return _quoted(str(element))
        return str(element if array.dtype.kind != "V" else np.float32(element))

    return text(array[()]) if array.ndim == 0 else f"[{', '.join(map(text, array.flat))}]"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())
