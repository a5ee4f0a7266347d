"""From kernels to steps that can run: compile them, and pack their constants."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.backends.context import Context
from nnkit.backends.fusion.group import memory_order
from nnkit.backends.kernel import Kernel
from nnkit.backends.native.cpu import Cpu
from nnkit.backends.native.plan import Launch, Steps, Workspace, allocated
from nnkit.backends.native.pool import aligned
from nnkit.backends.native.routine import LINE, routine_of
from nnkit.ir import Array, Value
from nnkit.loops import Loops, Tensor


def build(kernels: Sequence[Kernel], ends: Sequence[Value], context: Context) -> tuple[Steps, list[Kernel]]:
    """The steps, and the kernel that each belongs to."""
    launches, owners, packing = [], [], {}
    for kernel in kernels:
        for loops in (schedule.loops for schedule in kernel.schedules):
            held: dict[Tensor, Any] = dict(kernel.memory)
            for copy, setup in loops.setup:
                (source,) = {held[each] for each in routine_of(setup).tensors if each is not copy}
                held[copy] = source.name, setup.body
                packing[held[copy]] = copy, _launch(setup, held)
            launches.append(_launch(loops, held))
            owners.append(kernel)
    backend: Any = context.backend
    with context.lock:
        _pack({key: job for key, job in packing.items() if key not in context.constants}, context)
    arrays = {**_constants(launches), **{key: context.constants[key] for key in packing}}
    return Steps(launches, ends, arrays, backend.cpu, backend.threads), owners


def _launch(loops: Loops, held: Mapping[Tensor, Hashable]) -> Launch:
    routine = routine_of(loops)
    return Launch(routine, tuple(held.get(each, each) for each in routine.tensors))


def _constants(launches: Sequence[Launch]) -> dict[Any, Array]:
    values = {
        held for launch in launches for held in launch.tensors if isinstance(held, Value) and held.is_constant
    }
    return {
        value: np.require(value.data.transpose(memory_order(value.data)), requirements="C")
        for value in values
    }


def _pack(jobs: Mapping[Any, tuple[Tensor, Launch]], context: Context) -> None:
    """All copies lie in one block, in the order of their use, which the system can give large pages."""
    if not jobs:
        return
    backend: Any = context.backend
    sizes = [-(-math.prod(copy.shape) * copy.dtype.itemsize // LINE) * LINE for copy, _ in jobs.values()]
    block, starts = allocated(aligned, sum(sizes)), itertools.accumulate(sizes, initial=0)
    copies = {
        key: np.ndarray(c.shape, c.dtype, block, at)
        for (key, (c, _)), at in zip(jobs.items(), starts, strict=False)
    }
    launches = [launch for _, launch in jobs.values()]
    prepared(launches, {**_constants(launches), **copies}, backend.cpu, backend.threads)()
    context.constants.update(copies)


def prepared(
    launches: Sequence[Launch], arrays: Mapping[Any, Array], cpu: Cpu, threads: int
) -> Callable[[], None]:
    """What runs launches of fixed sizes, all of whose tensors are among the arrays."""
    steps = Steps(launches, (), arrays, cpu, threads)
    plan, workspace = steps.plan({}, lambda claims: []), Workspace(steps)
    workspace.follow(plan)
    return workspace.run
