"""Running one node through a backend's factory: fix its shapes, bind its constants, check what comes back."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.backends.base import HOST
from nnkit.backends.context import Call, Context
from nnkit.backends.recent import Recent
from nnkit.errors import NNKitError, UnsupportedError
from nnkit.ir import Graph, Node, Type, Value, map_leaves
from nnkit.shapes import Dim, evaluate, substitute

SIZES_KEPT = 32


def at_sizes(node: Node, sizes: Mapping[str, int]) -> Node:
    """A copy of the node with numbers in place of these symbols."""
    if not sizes:
        return node

    def number(leaf: Any) -> Any:
        if type(leaf) is not Dim:
            return leaf
        return evaluate(leaf, sizes) if leaf.symbols <= sizes.keys() else substitute(leaf, sizes)

    def sized(value: Value) -> Value:
        if value.is_constant or not value.shape:
            return value
        return dataclasses.replace(value, shape=tuple(map(number, value.shape)), contents=None)

    inputs, outputs = tuple(map(sized, node.inputs)), tuple(map(sized, node.outputs))
    attrs = {key: map_leaves(attribute, number) for key, attribute in node.attrs.items()}
    return dataclasses.replace(node, inputs=inputs, outputs=outputs, attrs=attrs)


def detached(result: Any) -> Any:
    """An array, or a list of them, that is no view: what it looked at may be overwritten later."""
    if isinstance(result, list):
        return [detached(item) for item in result]
    return result if isinstance(result, np.ndarray) and result.base is None else np.array(result)


@dataclasses.dataclass(frozen=True, slots=True)
class Configured:
    """A node at one set of sizes, as the graph has it and as its backend fixed it, with its function."""

    node: Node
    fixed: Node
    function: Callable[..., Any]
    constants: Mapping[int, Any]  # by input index


class NodeRunner:
    def __init__(self, piece: Graph, context: Context) -> None:
        (self.node,), self.context, self.backend = piece.nodes, context, context.backend
        self.symbols = sorted(piece.mentioned_symbols.difference(self.node.defines))
        position = {value.name: index for index, value in enumerate(piece.inputs)}
        self._positions = [position.get(value.name) for value in self.node.inputs]
        self._configured: Recent[Configured] = Recent(SIZES_KEPT)

    def configured(self, sizes: Mapping[str, int]) -> Configured:
        key = tuple(map(sizes.get, self.symbols))
        if found := self._configured.get(key):
            return found
        used = {name: sizes[name] for name in self.symbols if name in sizes}
        with self.context.lock:
            return self._configured.fetch(key, lambda: self._configure(used))

    def _configure(self, sizes: Mapping[str, int]) -> Configured:
        node = at_sizes(self.node, sizes)
        fixed = self.backend.fix_shapes(node)
        if fixed is not node:
            self.context.fixed[node.name] = fixed
        context = dataclasses.replace(self.context, sizes=sizes)
        function = self.backend.create(fixed, context)
        if not callable(function):
            raise self._fault(f"gives {function!r} from create(). Return a function")
        constants = {
            i: self._constant(fixed, i, context) for i, value in enumerate(fixed.inputs) if value.is_constant
        }
        return Configured(node, fixed, function, constants)

    def _constant(self, fixed: Node, index: int, context: Context) -> Any:
        value = fixed.inputs[index]
        if arrangement := self.backend.arrange(fixed, index, context):
            return context.constant(value, *arrangement)
        if value.shape != self.node.inputs[index].shape:
            return context.constant(value, f"shape {list(value.shape)}", lambda a: a.reshape(value.shape))
        return context.constant(value)

    def __call__(self, tensors: Sequence[Any], call: Call) -> Sequence[Any]:
        ready = self.configured(call.sizes)
        inputs = [ready.constants[i] if at is None else tensors[at] for i, at in enumerate(self._positions)]
        if ready.fixed is not ready.node and self.backend.memory == HOST:
            fixed = enumerate(zip(inputs, ready.fixed.inputs, strict=True))
            inputs = [x if i in ready.constants else x.reshape(value.shape) for i, (x, value) in fixed]
        try:
            if self.backend.writes_in_place:
                out = tuple(self._slot(value, call) for value in ready.node.outputs)
                with self.context.lock:
                    ready.function(*inputs, out=out)
                return out
            results = ready.function(*inputs)
        except Exception as error:
            if not isinstance(error, NNKitError):
                error.add_note(f"in node {self.node.name!r} ({self.node.op}) on {self.backend.name}")
            raise
        return self._stored(ready, results, call)

    def _slot(self, value: Value, call: Call) -> Any:
        """Where a result goes: its place in the plan, or a new tensor if its size depends on data."""
        if value.name in call.slots:
            return call.slots[value.name]
        block = self.backend.allocate(math.prod(value.shape) * value.dtype.itemsize)
        return self.backend.view(block, 0, value.shape, value.dtype)

    def _stored(self, ready: Configured, results: Any, call: Call) -> list[Any]:
        outputs = ready.node.outputs
        several = isinstance(results, tuple) or (isinstance(results, list) and not outputs[0].sequence)
        results = results if several else (results,)
        if len(results) != len(outputs):
            raise self._fault(f"gives {len(results)} results. Return {len(outputs)}")
        stored = []
        for value, fixed, result in zip(outputs, ready.fixed.outputs, results, strict=True):
            if not value.sequence and self.backend.memory == HOST:
                result = self._checked(np.asarray(result), fixed, call)
                result = result if fixed is value else result.reshape(value.shape)
                slot = call.slots.get(value.name)
                result = np.array(result) if slot is None else self.backend.upload(result, slot)
            stored.append(detached(result) if value.sequence else result)
        return stored

    def _checked(self, result: Any, value: Value, call: Call) -> Any:
        shape = value.shape
        if shape != result.shape and shape is not None and len(shape) == result.ndim:
            found = {
                str(s): n for s, n in zip(shape, result.shape, strict=True) if str(s) in self.node.defines
            }
            call.sizes.update(found)
            shape = tuple(substitute(size, call.sizes) for size in shape)
        if result.dtype != value.dtype or shape not in (None, result.shape):
            raise self._fault(f"gives {Type(result.dtype, result.shape)}. Return {value.type}")
        return result

    def _fault(self, what: str) -> NNKitError:
        where = f"For node {self.node.name!r} ({self.node.op}), the backend {self.backend.name!r}"
        return UnsupportedError(f"{where} {what}, or decline the node in check().")
