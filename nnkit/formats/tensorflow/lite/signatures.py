"""A signature's names for the ends of a subgraph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nnkit.formats.tensorflow.lite.schema import tables, text
from nnkit.ir import Names, Node, Value


class Ends:
    """A signature has two maps from names to tensors, so a name can be in both, and a tensor have several.

    A value has one name. A further name for an output is a copy. A name that an input cannot have,
    because an output has it, is in `input_aliases` with the name that the input got.
    """

    def __init__(self, signature: Any, names: Names) -> None:
        inputs, self._outputs = (
            {text(entry.Name()): entry.TensorIndex() for entry in tables(signature, side)}
            if signature
            else {}
            for side in ("Inputs", "Outputs")
        )
        self._granted = {name: names.fresh(name) for name in {**self._outputs, **inputs}}
        self._fed: dict[int, str] = {}
        for name, tensor in inputs.items():
            is_free = self._outputs.get(name, tensor) == tensor
            self._fed.setdefault(tensor, self._granted[name] if is_free else names.fresh(name))
        fed = ((name, self._fed[tensor]) for name, tensor in inputs.items())
        self.input_aliases = tuple((name, own) for name, own in fed if name != own)

    def tensor_names(self, variables: Iterable[int]) -> dict[int, str]:
        """By index. A variable is returned as it is after the run, so that output is a copy."""
        changing = set(variables)
        returned = {
            t: self._granted[name] for name, t in reversed(self._outputs.items()) if t not in changing
        }
        return returned | self._fed

    def outputs(self, returned: Sequence[int], values: Mapping[int, Value]) -> tuple[list[str], list[Node]]:
        """The names of the results in the subgraph's order, and the nodes that make the copies among them."""
        if not self._outputs:
            return [values[tensor].name for tensor in returned], []
        results, copies = [], []
        for tensor in dict.fromkeys((*returned, *self._outputs.values())):
            value = values[tensor]
            wanted = [self._granted[name] for name, its in self._outputs.items() if its == tensor]
            results += wanted or [value.name]
            copies += [
                Node(name, "tflite.copy", (value,), (value.renamed(name),))
                for name in wanted
                if name != value.name
            ]
        return results, copies
