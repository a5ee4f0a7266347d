"""Lowering the JAX primitives that make or rearrange arrays, and control flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.formats.dialects import lowers
from nnkit.ir import Graph, Node, Value, current_builder, emit, rebuild
from nnkit.ops import build
from nnkit.ops.movement import with_size
from nnkit.shapes import Pads, Shape, Size, maximum


def spread(x: Value, axes: Sequence[int], rank: int) -> Value:
    """`x` with its axes at these ascending positions, and axes of size 1 between and after them."""
    sizes = dict(zip(axes, x.shape, strict=True))
    return build.reshape(x, [sizes.get(axis, 1) for axis in range(min(axes, default=rank), rank)])


@lowers("jax", "jax.broadcast_in_dim")
def _broadcast(x: Value, *, shape: Shape, broadcast_dimensions: Any) -> Any:
    x = build.transpose(x, np.argsort(broadcast_dimensions).tolist())
    sizes = dict(zip(sorted(broadcast_dimensions), x.shape, strict=True))
    if all(sizes.get(axis, 1) == size for axis, size in enumerate(shape)):
        return build.reshape(x, shape)
    return build.broadcast(spread(x, list(sizes), len(shape)), shape)


@lowers("jax", "jax.reshape jax.squeeze", ignores="new_sizes")
def _reshape(x: Value, *, node: Node, dimensions: Any) -> Any:
    if node.op == "jax.reshape" and dimensions is not None:
        x = build.transpose(x, dimensions)
    return build.reshape(x, node.output.shape)


@lowers("jax", "jax.transpose")
def _transpose(x: Value, *, node: Node, permutation: Any) -> Any:
    if x.rank > 1 and x.shape[permutation[0]] == 1 and sorted(permutation[1:]) == list(permutation[1:]):
        return build.reshape(x, node.output.shape)  # `vmap` over one group, as in dot_product_attention
    return build.transpose(x, permutation)


@lowers("jax", "jax.rev")
def _reverse(x: Value, *, dimensions: Any) -> Any:
    return flip(x, dimensions)


def flip(x: Value, axes: Sequence[int]) -> Any:
    ends = (None,) * len(axes)
    return emit("slice", x, axes=axes, starts=ends, stops=ends, steps=(-1,) * len(axes))


@lowers("jax", "jax.slice")
def _slice(x: Value, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return cut(x, start_indices, limit_indices, strides)


def cut(x: Value, starts: Shape, stops: Shape, steps: Sequence[int] | None = None) -> Any:
    """A slice that names only the axes that it shortens."""
    spans = enumerate(zip(starts, stops, steps or (1,) * x.rank, strict=True))
    changed = [(axis, *span) for axis, span in spans if span != (0, x.shape[axis], 1)]
    columns = zip(("axes", "starts", "stops", "steps"), zip(*changed, strict=True), strict=True)
    return emit("slice", x, **dict(columns)) if changed else x


@lowers("jax", "jax.concatenate")
def _concatenate(*parts: Value, dimension: int) -> Any:
    return build.concat(parts, dimension)


@lowers("jax", "jax.stack")
def _stack(*parts: Value, axis: int) -> Any:
    return build.stack(parts, axis)


@lowers("jax", "jax.split")
def _split(x: Value, *, sizes: Shape, axis: int) -> Any:
    return emit("split", x, axis=axis, sizes=sizes)


@lowers("jax", "jax.unstack")
def _unstack(x: Value, *, axis: int) -> Any:
    return [build.squeeze(part, axis) for part in emit("split", x, axis=axis, sizes=(1,) * x.shape[axis])]


@lowers("jax", "jax.tile")
def _tile(x: Value, *, reps: Shape) -> Any:
    return emit("tile", x, repeats=reps)


@lowers("jax", "jax.pad")
def _pad(x: Value, fill: Value, *, padding_config: Any) -> Any:
    pads, gaps = tuple(entry[:2] for entry in padding_config), [entry[2] for entry in padding_config]
    if fill.is_constant:
        return pad(x, pads, gaps, fill.data.item())
    return emit("where", pad(build.full(x.shape, 1, np.int32), pads, gaps) > 0, pad(x, pads, gaps), fill)


def pad(x: Value, pads: Pads, gaps: Sequence[int], value: float = 0) -> Any:
    """Padding around each axis, and `gaps` cells between its elements."""
    for axis, gap in enumerate(gaps):
        if gap:
            size = x.shape[axis]
            after = [(0, gap if other == axis + 1 else 0) for other in range(x.rank + 1)]
            rows = emit("pad", build.unsqueeze(x, axis + 1), pads=after, value=value)
            x = build.reshape(rows, with_size(x.shape, axis, size * (gap + 1)))
            x = build.slice_axis(x, axis, 0, maximum(size * (gap + 1) - gap, 0))
    return emit("pad", x, pads=pads, value=value) if any(pair != (0, 0) for pair in pads) else x


@lowers("jax", "jax.iota", ignores="dtype")
def _iota(*, node: Node, shape: Shape, dimension: int) -> Any:
    numbers = emit("iota", size=shape[dimension], dtype=node.output.dtype)
    return build.broadcast(spread(numbers, [dimension], len(shape)), shape)


@lowers("jax", "jax.empty jax.empty2", ignores="shape dtype memory_space")
def _empty(*_: Value, node: Node) -> Any:
    return build.full(node.output.shape, 0, node.output.dtype)


@lowers("jax", "jax.dim_as_value")
def _dim_as_value(*, node: Node, dim: Size) -> Any:
    return build.sizes(dim, node.output.dtype)


def _lowered(subgraph: Graph) -> Graph:
    return rebuild(subgraph, parent=current_builder())


@lowers("jax", "jax.cond")
def _cond(*inputs: Value, branches: Sequence[Graph]) -> Any:
    return emit("cond", *inputs, branches=tuple(map(_lowered, branches)))


@lowers("jax", "jax.scan", passes_on="carried scanned length reverse")
def _scan(*inputs: Value, body: Graph, **attrs: Any) -> Any:
    return emit("scan", *inputs, body=_lowered(body), **attrs)


@lowers("jax", "jax.while")
def _while(*inputs: Value, body: Graph, carried: int) -> Any:
    return emit("loop", np.int64(np.iinfo(np.int64).max), *inputs, body=_lowered(body), carried=carried)
