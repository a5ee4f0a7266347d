"""Running a region of ops in another layout, so that the transposes around it cancel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.ir import Node, Value, in_order
from nnkit.ops import build
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.passes.rules.chains import REDUCTIONS
from nnkit.passes.rules.matching import is_pointwise, read_by

rule = family("layout")

_ALONG_AXES = (
    *REDUCTIONS, "concat", "split", "slice", "pad", "tile", "softmax", "log_softmax", "cumulative",
    "batch_norm", "quantize", "dequantize", "resize",
)  # fmt: skip
_LARGEST_REGION = 400
_MOST_READERS = 12  # a value with more, such as a mask, would tie all the layers into one region


@rule(
    "transpose",
    example="""(x: f32[n, 3, 4], z: f32[n, 3, 4]) { bias: f32[3] = const
        a = transpose(x, perm=(0, 2, 1)); b = transpose(z, perm=(0, 2, 1)); s = add(a, b); t = add(s, bias)
        r = relu(t); y = transpose(r, perm=(0, 2, 1)) }""",
)
def cancel_transposes(graph: Neighbourhood, node: Node) -> Answer:
    """The ops after a transpose run in the layout before it, if that leaves fewer transposes."""
    region = _Region(graph, node)
    if not region.nodes:
        return Declined(f"every reader of {node.output.name!r} depends on the order of its axes")
    if region.tangled():
        return Declined("the ops after it read their own results in both layouts")
    if (saved := region.transposes_saved()) <= 0:
        change = f"add {-saved}" if saved else "remove no"
        return Declined(f"moving it past {len(region.nodes)} nodes would {change} transposes")
    return region.turned()


class _Region:
    """The connected nodes after a transpose that could run in any layout, and what crosses their border."""

    def __init__(self, graph: Neighbourhood, start: Node) -> None:
        self.graph, self.perm = graph, tuple(start.attrs["perm"])
        self.undo = tuple(self.perm.index(axis) for axis in range(len(self.perm)))
        self.nodes: dict[Node, None] = {}
        frontier = [start.output]
        while frontier and len(self.nodes) < _LARGEST_REGION:
            value = frontier.pop()
            if value != start.output and graph.uses(value) > _MOST_READERS:
                continue
            for node in (graph.producer(value), *graph.consumers(value)):
                if node and node not in self.nodes and self._may_turn(node, value):
                    self.nodes[node] = None
                    frontier += [v for v in (*_data(node), *node.outputs) if self._has_layout(v)]
        self.results = {value: None for node in self.nodes for value in node.outputs}
        self.operands = {v: None for node in self.nodes for v in _data(node) if v not in self.results}

    def _has_layout(self, value: Value) -> bool:
        return not value.is_constant and value.rank == len(self.perm)

    def _may_turn(self, node: Node, via: Value) -> bool:
        if not (is_pointwise(node) or node.op in _ALONG_AXES):
            return False
        if node.output.shape is None or via in node.inputs[len(_data(node)) :]:
            return False
        if node.op in ("quantize", "dequantize"):
            blocked = node.attrs["axis"] is None and any(v.size != 1 for v in node.inputs[1:])
            if blocked or node.inputs[0].is_constant:
                return False
        if node.op in REDUCTIONS and not node.attrs["keepdims"]:  # it ends the region, if order survives
            kept = [self.perm[axis] for axis in range(len(self.perm)) if axis not in node.attrs["axes"]]
            return via == node.inputs[0] and kept == sorted(kept)
        return node.output.rank == len(self.perm)

    def _source(self, value: Value) -> Node | None:
        node = self.graph.producer(value)
        return node if node and node.op == "transpose" and self._has_layout(value) else None

    def _outside_readers(self, value: Value) -> list[Node]:
        readers = self.graph.consumers(value)
        return [n for n in readers if n not in self.nodes or value in n.inputs[len(_data(n)) :]]

    def _needed_as_it_is(self, value: Value) -> bool:
        others = set(self._outside_readers(value)) - set(read_by(self.graph, value, "transpose"))
        return bool(others) or self.graph.is_output(value)

    def tangled(self) -> bool:
        """Whether a result comes back in as an operand or a parameter, so that its node could not go."""
        sources = [source.inputs[0] for source in map(self._source, self.operands) if source]
        sources += [source.inputs[0] for source in map(self._source, sources) if source]
        parameters = [value for node in self.nodes for value in node.inputs[len(_data(node)) :]]
        sources += [source.inputs[0] for source in map(self._source, parameters) if source]
        turned = any(
            not self._has_layout(value)
            for node in self.nodes
            for value in _data(node)
            if value in self.results
        )
        return turned or any(value in self.results for value in (*sources, *parameters))

    def transposes_saved(self) -> int:
        saved = 0
        for value in self.operands:
            source = self._source(value)
            needed = not (
                value.is_constant or value.size == 1 or (source and source.attrs["perm"] == self.perm)
            )
            goes = source and not self._outside_readers(value) and not self.graph.is_output(value)
            too_large = value.is_constant and value.data.nbytes > 4096 and self.graph.uses(value) > 1
            saved += bool(goes) - bool(needed or too_large)
        for value in filter(self._has_layout, self.results):
            saved += sum(node.attrs["perm"] == self.undo for node in read_by(self.graph, value, "transpose"))
            saved -= self._needed_as_it_is(value)
        return saved

    def turned(self) -> dict[Value, Value]:
        """The region rebuilt in the other layout, as a replacement for all that is read from outside."""
        new = {value: self._turned_operand(value) for value in self.operands}

        def needs(node: Node) -> list[Node]:
            return [source for source in map(self.graph.producer, node.inputs) if source in self.nodes]

        for node in in_order(self.nodes, needs):
            data = _data(node)
            results = node.replace(*map(new.get, data), *node.inputs[len(data) :], **self._turned_attrs(node))
            new.update(zip(node.outputs, results if isinstance(results, tuple) else [results], strict=False))
        swaps = {}
        for value in self.results:
            if not self._has_layout(value):
                swaps[value] = new[value]
                continue
            for node in read_by(self.graph, value, "transpose"):
                swaps[node.output] = build.transpose(new[value], [self.perm[a] for a in node.attrs["perm"]])
            if self._needed_as_it_is(value):
                swaps[value] = build.transpose(new[value], self.perm)
        for node in self.nodes:  # a node is replaced whole
            if any(value in swaps for value in node.outputs):
                swaps |= {v: build.transpose(new[v], self.perm) for v in node.outputs if v not in swaps}
        return swaps

    def _turned_operand(self, value: Value) -> Value:
        if source := self._source(value):
            return build.transpose(source.inputs[0], [source.attrs["perm"][axis] for axis in self.undo])
        if value.size == 1 and value.rank <= len(self.perm):
            return value
        shape = (1,) * (len(self.perm) - value.rank) + value.shape
        if value.is_constant:
            name = value.name.partition("/turned")[0] + "/turned"
            return build.constant(np.transpose(value.data.reshape(shape), self.undo), name=name)
        return build.transpose(build.reshape(value, shape), self.undo)

    def _turned_attrs(self, node: Node) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for key, attribute in node.attrs.items():
            if key == "axis" and attribute is not None:
                changes[key] = self.perm[attribute]
            elif key == "axes":
                axes = [self.perm[axis] for axis in attribute]
                changes[key] = sorted(axes) if node.op in REDUCTIONS else axes
            elif key in ("pads", "repeats"):
                changes[key] = [attribute[axis] for axis in self.undo]
        return changes


def _data(node: Node) -> Sequence[Value]:
    """The inputs that have the layout of the result. The others are parameters along an axis."""
    return node.inputs[:1] if node.op in ("batch_norm", "quantize", "dequantize") else node.inputs
