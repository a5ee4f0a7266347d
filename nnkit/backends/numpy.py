"""The reference backend: each op's kernel, run at once by NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from nnkit.backends.base import Backend
from nnkit.backends.context import Call, Context, Runner
from nnkit.backends.function import detached
from nnkit.ir import Graph, Node, Trait, find_op, has_trait
from nnkit.ops import Arrays, JaxArrays, needs_host, run_node


def with_subgraphs(node: Node) -> list[Node]:
    return [node, *(inner for subgraph in node.subgraphs for inner in subgraph.walk())]


def needs_jax(node: Node) -> bool:
    return any(has_trait(inner, Trait.OPAQUE) for inner in with_subgraphs(node))


def missing_kernel(node: Node) -> str | None:
    """Why no backend that uses the ops' own kernels can run the node, if that is so."""
    for inner in with_subgraphs(node):
        op = find_op(inner.op)
        if op is None or not (op.kernel or op.lower):
            return f'{inner.op} has no kernel: give it a JAX function with @nk.op("{inner.op}")'
    return None


class NumPy(Backend):
    name = "numpy"

    def check(self, node: Node, context: Context) -> str | None:
        return missing_kernel(node) or (
            "it holds a primitive that only JAX runs" if needs_jax(node) else None
        )

    def create(self, node: Node, context: Context) -> Callable[..., Any]:
        xp, sizes = Arrays(ops=context.ops), dict(context.sizes)
        return lambda *arrays: tuple(run_node(xp, node, arrays, sizes))

    def runner(self, piece: Graph, context: Context) -> Runner:
        return HostRunner(piece, context) if needs_host(piece.nodes[0]) else super().runner(piece, context)


class HostRunner:
    """Runs a node that needs real arrays and the call's state: it finds a size, draws, or is lowered late."""

    def __init__(self, piece: Graph, context: Context) -> None:
        (self.node,), self.inputs, self.backend = piece.nodes, piece.inputs, context.backend
        self.needs_jax = needs_jax(self.node)

    def __call__(self, tensors: Sequence[Any], call: Call) -> Sequence[Any]:
        fed = {v.name: self.backend.download(t) for v, t in zip(self.inputs, tensors, strict=True)}
        arrays = [value.data if value.is_constant else fed[value.name] for value in self.node.inputs]
        sizes = call.sizes.copy()  # other workers may add to the call's own meanwhile
        results = self.run(arrays, sizes, call.xp)
        call.sizes.update(sizes)
        slots = (call.slots.get(value.name) for value in self.node.outputs)
        return [
            self.backend.upload(detached(result) if slot is None else result, slot)
            for result, slot in zip(results, slots, strict=True)
        ]

    def run(self, arrays: Sequence[Any], sizes: dict[str, int], xp: Arrays) -> list[Any]:
        if not self.needs_jax:
            return run_node(xp, self.node, arrays, sizes)
        eager = JaxArrays(xp.seed, ops=xp.ops)
        with eager.jax.enable_x64(True):
            return run_node(eager, self.node, arrays, sizes)
