"""The OpenCL backend as the runtime sees it: a validator, a function factory and device memory."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence

from nnkit.backends.base import Backend
from nnkit.backends.context import Context
from nnkit.backends.opencl.conv import METHODS, Method, choose_method  # this imports all the factories
from nnkit.backends.opencl.device import Tensor, open_device
from nnkit.backends.opencl.function import Function, Scratch
from nnkit.backends.opencl.recipe import ALIGNMENT, FACTORIES, Recipe
from nnkit.errors import InputError, suggest
from nnkit.ir import Array, DType, Node
from nnkit.ops.windows import LAST
from nnkit.passes import Rule
from nnkit.passes.target import transpose_weights_once

_DIVIDING = ("div", "sqrt", "reduce_mean", "avg_pool")  # whose results may be meant to be whole


class OpenCL(Backend):
    """Runs nodes as OpenCL kernels, on the device with this index.

    `conv` hints a method, "direct", "gemm" or "winograd": one for all convs, or a dict by node name.
    A hint that does not fit a conv gives way to the default rule, and the node's placement says why.
    """

    layout = LAST
    alignment = ALIGNMENT
    writes_in_place = True

    def __init__(self, device: int = 0, conv: str | Mapping[str, str] | None = None) -> None:
        self._hints = dict(conv) if isinstance(conv, Mapping) else {}
        self._hint = None if isinstance(conv, Mapping) else conv
        for hint in (self._hint, *self._hints.values()):
            if hint is not None and hint not in METHODS:
                raise InputError(f"There is no conv method {hint!r}. {suggest(hint, METHODS)}")
        self._device = open_device(device)
        self._scratch = Scratch(self._device)
        self.name = f"opencl:{device}" if device else "opencl"
        self.memory = f"opencl:{device}"

    def check(self, node: Node, context: Context) -> str | None:
        if node.op not in FACTORIES:
            return f"it has no kernel for {node.op}"
        if node.op in _DIVIDING and context.exact and not self._device.divides_exactly:
            return "the device does not round quotients and roots correctly, which only exact=False allows"
        flushing = None if self._device.keeps_subnormals else context.flushing_refusal(node)
        return FACTORIES[node.op].check(node) or flushing

    def remark(self, node: Node, context: Context) -> str:
        return str(self._method(node, context)) if node.op == "conv" else ""

    def arrange(
        self, node: Node, index: int, context: Context
    ) -> tuple[str, Callable[[Array], Array]] | None:
        return self._recipe(node, context).layouts.get(index)

    def create(self, node: Node, context: Context) -> Function:
        self._warn_of_idle_hints(context)
        return Function(self._recipe(node, context), self._device, self._scratch, self.remark(node, context))

    def rules(self, exact: bool) -> list[Rule]:
        return [*super().rules(exact), transpose_weights_once]

    def allocate(self, size: int) -> object:
        return self._device.allocate(size)

    def view(self, block: object, offset: int, shape: Sequence[int], dtype: DType) -> Tensor:
        return Tensor(block, offset, tuple(shape), dtype)

    def upload(self, array: Array, out: Tensor | None = None) -> Tensor:
        return self._device.upload(array, out)

    def download(self, tensor: Tensor) -> Array:
        return self._device.download(tensor)

    def wait(self) -> None:
        self._device.wait()

    def _method(self, node: Node, context: Context) -> Method:
        return choose_method(node, self._hints.get(node.name, self._hint), context.exact)

    def _warn_of_idle_hints(self, context: Context) -> None:
        if not self._hints or "conv hints" in context.warnings:
            return
        context.warnings.add("conv hints")
        convs = [node.name for node in context.nodes if node.op == "conv"]
        for name in sorted(self._hints.keys() - set(convs), key=str):
            message = f"The hint for {name!r} has no effect: {self.name} runs no conv of that name."
            warnings.warn(f"{message} {suggest(name, convs)}", stacklevel=2)

    def _recipe(self, node: Node, context: Context) -> Recipe:
        return Recipe(node, self._method(node, context).name if node.op == "conv" else "")

    def __repr__(self) -> str:
        return f"<Backend {self.name} on {self._device.name}>"
