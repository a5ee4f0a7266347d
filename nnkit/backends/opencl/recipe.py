"""A recipe: the kernel launches that run one node at one size. Writing one needs no device."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from string import Template
from typing import Any, TypeVar

import numpy as np

from nnkit.backends.opencl.view import View
from nnkit.ir import DTYPES, Array, DType, Node, Value

FLOAT = DTYPES["f32"]
ALIGNMENT = 128
"""In bytes. Packed weights are read as aligned vectors, and OpenCL's widest vector has this size."""

Function = TypeVar("Function", bound=Callable[..., None])
Check = Callable[[Node], str | None]


@dataclass(frozen=True)
class Source:
    """A kernel's name and its whole program. No name or number from a model is ever part of it."""

    kernel: str
    shared: tuple[str, ...]
    body: str

    @property
    def text(self) -> str:
        return "\n".join((*self.shared, self.body))


@functools.lru_cache(maxsize=1024)
def source(
    kernel: str, *includes: str, types: Sequence[str] = ("float",), tensors: int = 0, **blanks: Any
) -> Source:
    """The template `kernels/<kernel>.cl`, filled in, after the files and definitions that it needs."""
    defined = "".join(f"DEFINE_LANES({name})\n" for name in dict.fromkeys(types))
    defined += f"#define TENSORS {tensors}\n" if tensors else ""
    shared = (_read("lanes"), defined, *map(_read, includes))
    return Source(kernel, shared, Template(_read(kernel)).substitute(blanks))


@functools.cache
def _read(name: str) -> str:
    return (files(__package__) / "kernels" / f"{name}.cl").read_text(encoding="utf-8")


@dataclass(frozen=True)
class Launch:
    """A view is passed as a buffer and a start, an array as a table of longs, and a number as itself."""

    source: Source
    grid: tuple[int, ...]
    arguments: tuple[View | Array | int | float, ...]


class Recipe:
    """The slots are the node's inputs, then its outputs, the scratch memory, and `constants`."""

    def __init__(self, node: Node, conv_method: str = "") -> None:
        self.node, self.conv_method = node, conv_method
        self.launches: list[Launch] = []
        self.sources: dict[Source, None] = {}
        self.constants: list[Array] = []  # small arrays that the recipe itself made
        self.layouts: dict[int, tuple[str, Callable[[Array], Array]]] = {}  # by input
        self.index_checks: list[tuple[int, int]] = []  # an input that holds indices, and their bound
        self.scratch_slot, self.scratch_bytes = len(node.inputs) + len(node.outputs), 0
        views = [View.dense(slot, v.dtype, v.shape) for slot, v in enumerate((*node.inputs, *node.outputs))]
        inputs, outputs = views[: len(node.inputs)], views[len(node.inputs) :]
        FACTORIES[node.op].write(self, outputs if node.op == "split" else outputs[0], *inputs, **node.attrs)

    def launch(self, kernel: Source, grid: Sequence[int], *arguments: Any) -> None:
        self.sources[kernel] = None
        if all(grid):  # OpenCL refuses an empty grid
            self.launches.append(Launch(kernel, tuple(grid), arguments))

    def temporary(self, shape: Sequence[int], dtype: DType = FLOAT) -> View:
        view = View.dense(self.scratch_slot, dtype, shape, self.scratch_bytes // dtype.itemsize)
        self.scratch_bytes += math.ceil(view.size * dtype.itemsize / ALIGNMENT) * ALIGNMENT
        return view

    def constant(self, data: Any, dtype: DType = FLOAT) -> View:
        """Numbers go to kernels as data, so that nodes which differ only in them share one build."""
        with np.errstate(all="ignore"):
            self.constants.append(np.asarray(data).astype(dtype))
        return View.dense(self.scratch_slot + len(self.constants), dtype, np.shape(data))

    def is_constant(self, view: View) -> bool:
        return view.slot < len(self.node.inputs) and self.node.inputs[view.slot].is_constant

    def arranged(
        self, view: View, layout: str, arrange: Callable[[Array], Array], shape: Sequence[int]
    ) -> View:
        """Ask for a constant input in another layout, which is made once, when it goes to the device."""
        self.layouts[view.slot] = layout, arrange
        return View.dense(view.slot, view.dtype, shape)

    @property
    def text(self) -> str:
        """Each kernel that the node runs, in order, and then the definitions that they share."""
        shared = dict.fromkeys(part for kernel in self.sources for part in kernel.shared)
        bodies = (kernel.body for kernel in self.sources)
        return "\n".join(
            (*bodies, "// ---- Placed before each kernel, as far as it needs them ----\n", *shared)
        )


@dataclass(frozen=True)
class Factory:
    check: Check
    """The validator: None if the node can run, else the reason why not."""
    write: Callable[..., None]
    """`write(recipe, output, *inputs, **attrs)` adds the launches."""


FACTORIES: dict[str, Factory] = {}


def dtypes_among(allowed: Sequence[str], values: Sequence[Value], op: str) -> str | None:
    dtypes = [DTYPES[name] for name in allowed]
    for value in values:
        if value.dtype not in dtypes:
            return f"its {op} kernel takes {', '.join(allowed)}, but {value.name!r} is {value.type}"
    return None


def only_float32(node: Node) -> str | None:
    return dtypes_among(("f32",), (*node.inputs, *node.outputs), node.op)


def factory(*ops: str, check: Check = only_float32) -> Callable[[Function], Function]:
    """Register the function that writes the recipe of these ops."""

    def register(write: Function) -> Function:
        FACTORIES.update(dict.fromkeys(ops, Factory(check, write)))
        return write

    return register
