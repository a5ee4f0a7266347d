"""What a click shows: a node's types, attributes, weights, origin and cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnkit.ir import Array, Node, Value, cost, find_op
from nnkit.view.colors import Coloring
from nnkit.view.labels import (
    Sizes,
    amount,
    attribute_text,
    clip,
    contents_text,
    count,
    quantization_text,
    type_text,
)
from nnkit.view.markup import Markup, code, join, table, tag
from nnkit.view.overlay import Overlay
from nnkit.view.parts import Group, Item

_BINS = 24
_MOST_VALUES = 12


def details(
    part: Item | Group, sizes: Sizes, colorings: Mapping[str, Coloring], overlay: Overlay, sample: int
) -> Markup:
    """The statistics of a weight come from at most `sample` of its elements."""
    nodes = part.own_nodes
    described = ((name, c.describe(nodes)) for name, c in colorings.items() if name != "family")
    figures: list[tuple[str, Any]] = [(name, text) for name, text in described if text]
    if isinstance(part, Group):
        ops = Counter(node.op for node in part.nodes).most_common()
        weights = {v.name: v.data.nbytes for node in part.nodes for v in node.inputs if v.is_constant}
        figures.append(("weights", amount(sum(weights.values()), "B")))
        heading = _heading(part.label, part.name if part.name != part.label else "")
        return join(heading, table((), figures), _section(count(len(part.nodes), "node"), table((), ops, 16)))
    if part.node is None:
        assert part.value is not None
        return join(_heading(part.kind, part.name), _value(part.value, sizes, sample))
    node, op = part.node, find_op(part.node.op)
    if node.name in overlay.reasons:
        figures.append(("why", overlay.reasons[node.name]))
    if not isinstance(formula := cost.flops(node), int):
        figures.append(("formula", code(clip(f"{formula} FLOP", 160))))
    attributes = [(key, code(attribute_text(attribute))) for key, attribute in node.attrs.items()]
    return join(
        _heading(node.op, node.name),
        tag("pre", "nk-error", overlay.problems[node.name]) if node.name in overlay.problems else None,
        tag("p", "nk-dim", op.doc.partition("\n")[0].replace("`", "")) if op and op.doc else None,
        table((), figures) if figures else None,
        _section("Inputs", [_value(v, sizes, sample) for v in node.inputs[:_MOST_VALUES] if v.name]),
        _section("Outputs", [_value(v, sizes, sample) for v in node.outputs[:_MOST_VALUES] if v.name]),
        _section("Attributes", attributes and table((), attributes)),
        _section("Origin", _origins(node)),
    )


def statistics(array: Array, sample: int) -> Markup:
    """The range, mean and spread of a tensor, with a histogram."""
    array = np.asarray(array)
    if not array.size or array.dtype.kind in "OSUc":
        return Markup()
    sampled = array.size > sample
    picked = array.flat[np.linspace(0, array.size - 1, sample).astype(np.int64)] if sampled else array
    numbers = picked.astype(np.float64).reshape(-1)
    finite = numbers[np.isfinite(numbers)]
    remarks = [f"{numbers.size - finite.size:,} not finite"] * (finite.size < numbers.size)
    remarks += [f"from {sample:,} samples"] * sampled
    if not finite.size:
        return tag("div", "nk-dim", ", ".join(remarks))
    with np.errstate(all="ignore"):
        low, high = finite.min(), finite.max()
        remarks[:0] = f"{low:.3g} to {high:.3g}", f"mean {finite.mean():.3g}", f"std {finite.std():.3g}"
        places = np.nan_to_num((finite - low) / (high - low)) if high > low else np.full(1, 0.5)
    counts = np.bincount(np.minimum(places * _BINS, _BINS - 1).astype(int), minlength=_BINS)
    steps = "".join(
        f"V{20 - height}h1" for height in np.ceil(20 * counts / counts.max()).astype(int).tolist()
    )
    outline = tag("path", "", d=f"M0 20{steps}V20z")
    histogram = tag("svg", "nk-histogram", outline, viewBox=f"0 0 {_BINS} 20", preserveAspectRatio="none")
    return join(histogram, tag("div", "nk-dim", ", ".join(remarks)))


def _heading(title: str, name: str) -> Markup:
    return join(tag("h4", "", clip(title, 200)), tag("div", "nk-dim", clip(name, 400)))


def _section(title: str, body: Any) -> Markup | None:
    return join(tag("h5", "", title), body) if body else None


def _value(value: Value, sizes: Sizes, sample: int) -> Markup:
    types = dict.fromkeys([type_text(value), type_text(value, sizes)])
    contents = contents_text(value)
    return tag(
        "div",
        "nk-value",
        tag("div", "", clip(value.name, 200)),
        code(" = ".join([*types, contents] if contents else types) + f" {quantization_text(value)}".rstrip()),
        statistics(value.data, sample) if value.is_constant and not contents else None,
    )


def _origins(node: Node) -> list[Markup]:
    more = [f"and {len(node.origins) - 6} more"] * (len(node.origins) > 6)
    return [tag("div", "nk-dim", clip(str(origin), 200)) for origin in (*node.origins[:6], *more)]
