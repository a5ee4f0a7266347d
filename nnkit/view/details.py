"""What a click shows: a node's cost, attributes, inputs, weights, outputs and origin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nnkit.ir import Node, Value, find_op
from nnkit.view.colors import Coloring
from nnkit.view.labels import (
    Sizes,
    amount,
    attribute_text,
    clip,
    contents_text,
    count,
    exact,
    short_name,
    type_text,
)
from nnkit.view.markup import Markup, code, join, table, tag
from nnkit.view.outline import Outline
from nnkit.view.overlay import Overlay
from nnkit.view.parts import Group, Item
from nnkit.view.roles import input_roles
from nnkit.view.tensors import elements, scales, statistics

_MOST_LINKS = 24
_MOST_ORIGINS = 6
_SAMPLES_PER_ELEMENT = 64


@dataclass(frozen=True)
class Details:
    """Describes the parts of one picture. It lists at most `most` elements of each weight."""

    outline: Outline
    sizes: Sizes
    colorings: Mapping[str, Coloring]
    overlay: Overlay
    most: int

    def of(self, part: Item | Group) -> Markup:
        if isinstance(part, Group):
            return self._group(part)
        if part.node:
            return self._node(part, part.node)
        assert part.value is not None
        source = next((source for source, _ in part.reads), None)
        return join(heading(part.kind, part.name), self._value("", part.value, source, part.readers))

    def _group(self, group: Group) -> Markup:
        ops = Counter(node.op for node in group.nodes).most_common()
        weights = {v.name: v.data.nbytes for node in group.nodes for v in node.inputs if v.is_constant}
        inside = set(group.items)
        read = {value: s for item in group.items for s, value in item.reads if s not in inside}
        made = {value: item for item in group.items for r, value in item.readers if r not in inside}

        def listed(values: Mapping[Value, Item]) -> list[Markup]:
            ends = [(value, item) for value, item in values.items() if not item.arithmetic]
            return [self._value("", value, item) for value, item in ends[:_MOST_LINKS]] + _more(ends)

        return join(
            heading(group.label, group.name if group.name != group.label else ""),
            table((), [*self._figures(group), ("weights", amount(sum(weights.values()), "B"))]),
            section(count(len(group.nodes), "node"), table((), ops, 16)),
            section("Inputs", listed(read)),
            section("Outputs", listed(made)),
        )

    def _node(self, item: Item, node: Node) -> Markup:
        op, figures, sources = find_op(node.op), self._figures(item), {v: s for s, v in item.reads}
        if node.name in self.overlay.reasons:
            figures.append(("why", self.overlay.reasons[node.name]))
        if not isinstance(formula := self.outline.flops(node), int | None):
            figures.append(("formula", code(clip(f"{formula} FLOP", 160))))
        if pieces := [piece.op for piece in self.outline.pieces.get(node, ()) if piece.op != node.op]:
            figures.append(("lowers to", ", ".join(pieces[:_MOST_LINKS]) + ", …" * bool(_more(pieces))))
        attributes = [(key, code(attribute_text(given, exact))) for key, given in node.attrs.items()]
        inputs = [(role, v) for role, v in zip(input_roles(node), node.inputs, strict=True) if v.name]
        problem = self.overlay.problems.get(node.name)
        return join(
            heading(node.op, node.name),
            tag("pre", "nk-error", problem) if problem else None,
            tag("p", "nk-dim", op.doc.partition("\n")[0].replace("`", "")) if op and op.doc else None,
            table((), figures) if figures else None,
            section("Attributes", attributes and table((), attributes)),
            section("Inputs", [self._value(role, value, sources.get(value)) for role, value in inputs]),
            section("Outputs", [self._value("", v, None, item.readers) for v in node.outputs if v.name]),
            section("Origin", _origins(node)),
        )

    def _figures(self, part: Item | Group) -> list[tuple[str, Any]]:
        texts = ((name, c.describe(part.own_nodes)) for name, c in self.colorings.items() if name != "family")
        return [(name, _breaking_before_numbers(text)) for name, text in texts if text]

    def _value(
        self, role: str, value: Value, source: Item | None, reads: Iterable[tuple[Item, Value]] = ()
    ) -> Markup:
        """A value, with links to the item that writes it and to those that read it."""
        types = dict.fromkeys([type_text(value), type_text(value, self.sizes)] if self.sizes else [])
        contents = contents_text(value, exact)
        is_weight = value.is_constant and not contents and value.data.size
        readers = [reader for reader, read in reads if read == value]
        return tag(
            "div",
            "nk-value",
            tag("b", "", role, ": ") if role not in ("", value.name) else None,
            link(source, value.name) if source else short_name(value.name, 100),
            tag("div", "", code(" = ".join(filter(None, [*(types or [type_text(value)]), contents])))),
            value.quantization and scales(value.quantization, 8 * self.most),
            statistics(value.data, _SAMPLES_PER_ELEMENT * self.most) if is_weight else None,
            elements(value.data, self.most) if is_weight else None,
            [tag("div", "", "→ ", link(reader)) for reader in readers[:_MOST_LINKS]] + _more(readers),
        )


def _breaking_before_numbers(text: str) -> Markup:
    """A narrow pane would else break `sequence_length=128` inside its number."""
    return Markup(join(text).replace("=", "=<wbr>"))


def heading(title: str, name: str) -> Markup:
    return join(tag("h4", "", clip(title, 200)), tag("div", "nk-dim", clip(name, 1000)))


def section(title: str, body: Any) -> Markup | None:
    return join(tag("h5", "", title), body) if body else None


def link(part: Item | Group, text: str = "") -> Markup:
    """The viewer goes to the part when this is clicked."""
    return tag("a", "", short_name(text or part.name, 100), data_go=part.id, tabindex=0)


def _more(listed: list[Any], most: int = _MOST_LINKS) -> list[Markup]:
    return [tag("div", "nk-dim", f"and {len(listed) - most:,} more")] if len(listed) > most else []


def _origins(node: Node) -> list[Markup]:
    """A node that is still its file's has nothing to add."""
    origins = [o for o in node.origins if o.name != node.name or not node.op.endswith(o.op) or o.source]
    shown = [tag("div", "nk-dim", clip(str(origin), 200)) for origin in origins[:_MOST_ORIGINS]]
    return shown + _more(origins, _MOST_ORIGINS)
