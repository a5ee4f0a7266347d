"""A large batch goes through a stage a few samples at a time, so that its values stay in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from nnkit.backends.kernel import Kernel
from nnkit.backends.native.plan import Plan
from nnkit.ir import Graph, leaves
from nnkit.loops import Index, Stage, Tensor, flattened
from nnkit.loops.index import quotient
from nnkit.loops.stages import LOCAL, TABLE
from nnkit.loops.terms import Term
from nnkit.shapes import Dim, product, symbols_of

CACHED = 8 << 20  # bytes that a last-level cache keeps while the weights stream through it


def samples_at_once(plan: Plan, batch: int, weights: int) -> int:
    """Each part reads all the weights again, so it must write and read at least as much itself."""
    if plan.arena <= 2 * CACHED:
        return batch
    fitting, paying = CACHED * batch // plan.arena, math.ceil(weights * batch / (2 * plan.sizes.sum()))
    return math.ceil(batch / max(batch // max(fitting, paying, 1), 1))


def batch_symbol(piece: Graph, kernels: Iterable[Kernel]) -> str | None:
    """The symbol that leads all results, if the loops prove that no sample has to do with another."""
    batch = piece.outputs[0].shape[0] if piece.outputs and piece.outputs[0].shape else None
    if not isinstance(batch, Dim) or not batch.name:
        return None
    for value in (*piece.inputs, *piece.outputs):
        leads = value.shape[:1] == (batch,)
        if batch.name in symbols_of(value.shape[leads:]) or not (leads or value in piece.inputs):
            return None
    stages = (stage for kernel in kernels for each in kernel.schedules for stage in each.algorithm.stages)
    return batch.name if all(_keeps_samples_apart(stage, batch) for stage in stages) else None


def _keeps_samples_apart(stage: Stage, batch: Dim) -> bool:
    """One axis walks the samples, and does nothing but step evenly through each tensor that holds them."""
    walking = [axis for axis in stage.axes if batch.name in symbols_of([axis.extent])]
    axis = walking[0] if walking else None
    if len(walking) > 1 or axis in stage.ordered or (axis and not _is_multiple(axis.extent, batch)):
        return False
    loads = [term for term in stage.terms if term.op == "load"]
    accesses = [*(load.args[1:3] for load in loads), *(write[:2] for write in stage.writes)]
    rests: list[Any] = [_without(axis, source, at, batch) for source, at in accesses if source.role != LOCAL]
    tables = [source for source, _ in accesses if source.role == TABLE]
    if None in rests or any(table.name == "sizes" or symbols_of(table.shape) for table in tables):
        return False
    rests += stage.reduced_axes
    rests += [term.args[1] for term in stage.terms if term.op in ("within", "position", "pick")]
    sizes = [term.args[2] for term in stage.terms if term.op == "within"]
    for term in _indices_in(rests):
        sizes += leaves(term.args)
    return batch.name not in symbols_of(sizes)


def _without(axis: Index | None, source: Tensor, at: Sequence[Index], batch: Dim) -> Index | None:
    """The place inside one step of the axis."""
    place, size = flattened(at, source.shape), product(source.shape)
    if batch.name not in symbols_of([size]):
        return place
    step = quotient(size, axis.extent) if axis else None
    return place - axis * step if axis and step is not None else None


def _is_multiple(size: Dim | int, batch: Dim) -> bool:
    rest = quotient(size, batch)
    return rest is not None and batch.name not in symbols_of([rest])


def _indices_in(roots: Sequence[Term]) -> Iterable[Index]:
    """Not those inside an integer that is read from a tensor, whose load has its own turn."""
    for index in roots:
        if isinstance(index, Index) and index.op != "read":
            yield index
            yield from _indices_in(index.parts)
