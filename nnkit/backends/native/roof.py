"""This machine's limits, measured with two kernels that do nothing else."""

from __future__ import annotations

import time
from functools import cache
from typing import NamedTuple

import numpy as np

from nnkit.backends.native.building import prepared
from nnkit.backends.native.cpu import Cpu
from nnkit.backends.native.plan import Launch
from nnkit.backends.schedules.products import tiles
from nnkit.loops import Algorithm, Expr, Schedule, Stage, Write, total, variable
from nnkit.loops.routine import routine_of
from nnkit.loops.stages import INPUT, OUTPUT, tensor
from nnkit.loops.values import F32, At

_STEPS = 200_000
_BYTES = 256 << 20  # more than a cache holds
_RUNS = 7


class Roof(NamedTuple):
    """Per second: float32 operations, and bytes read from main memory."""

    flops: float
    bytes: float


@cache
def roof(cpu: Cpu, threads: int) -> Roof:
    lanes, (rows, vectors) = cpu.vectors.lanes(F32), tiles(cpu.vectors)[0]
    task, i, j = variable("task", 8 * threads), variable("i", rows), variable("j", vectors * lanes)
    a, b = tensor(INPUT, "a", F32, [rows]), tensor(INPUT, "b", F32, [j.extent])
    products = _plain((task, i, j), total({"k": _STEPS}, lambda k: a.load([i]) * b.load([j])))
    products = products.split("j", lanes).reorder("k", "i", "j0", "j1").unroll("i").unroll("j0")
    flops = 2 * 8 * threads * rows * vectors * lanes * _STEPS

    length = _BYTES // (8 * threads * 4 * 64) * 64
    x = tensor(INPUT, "x", F32, [task.extent, length])
    reads = _plain((task,), total({"k": length}, lambda k: x.load([task, k]))).split("k", 64)
    return Roof(
        flops / _seconds(products.vectorize("j1"), cpu, threads),
        8 * threads * length * 4 / _seconds(reads.vectorize("k1"), cpu, threads),
    )


def _plain(at: At, value: Expr) -> Schedule:
    y = tensor(OUTPUT, "y", F32, [axis.extent for axis in at])
    return Schedule.plain(Algorithm(Stage(at, (Write(y, at, value),))))


def _seconds(schedule: Schedule, cpu: Cpu, threads: int) -> float:
    routine = routine_of(schedule.parallel("task").loops)
    arrays = {each: np.ones(each.shape, F32) for each in routine.tensors}
    run, times = prepared([Launch(routine, routine.tensors)], arrays, cpu, threads), []
    for _ in range(_RUNS):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return min(times)
