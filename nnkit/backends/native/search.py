"""For `tune=True`: the schedules that are worth trying on a kernel, and how to time one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np

from nnkit.backends.context import Context
from nnkit.backends.kernel import Kernel
from nnkit.backends.native.building import build
from nnkit.backends.native.plan import Workspace
from nnkit.backends.schedules import cpu, products, winograd
from nnkit.backends.schedules.target import Target
from nnkit.loops import Schedule
from nnkit.loops.stages import INPUT, OUTPUT

USUAL = "the default"
_TILES = 4
_WINDOW_TILES = (4, 2), (6, 1), (7, 1), (8, 1), (3, 2)


def candidates(usual: Schedule, target: Target) -> dict[str, Schedule]:
    """By name: tiles of rows × vectors, and for a product both orders of the loops around them."""
    plain, found = usual[:0], {usual: USUAL}
    by_size = sorted(products.tiles(target.vectors), key=lambda tile: tile.cycles / math.prod(tile))
    if winograd.is_winograd(usual.algorithm):
        ways = {f"{tile}": winograd.schedule(plain, target, tile) for tile in by_size[:_TILES]}
    elif len(usual.algorithm.stages) > 1:
        ways = {}
    elif products.schedule(plain, target):
        orders = {"rows outermost": True, "columns outermost": False}
        ways = {
            f"{tile}, {order}": products.schedule(plain, target, tile, by_rows) or usual
            for tile in by_size[:_TILES]
            for order, by_rows in orders.items()
        }
    else:
        tiles = (products.Tile(*tile) for tile in _WINDOW_TILES)
        ways = {f"{tile}": cpu.one_stage(plain, target, tile) for tile in tiles}
    for name, schedule in ways.items():
        found.setdefault(schedule, name)
    return {name: schedule for schedule, name in found.items()}


def alone(
    kernel: Kernel, schedule: Schedule, context: Context, sizes: Mapping[str, int]
) -> Callable[[], None]:
    """What runs one kernel by itself, on inputs of 1."""
    ends = list({value: None for each, value in kernel.memory.items() if each.role in (INPUT, OUTPUT)})
    own = dataclasses.replace(context, constants={}, _held=[])  # so that a loser's packed weights are freed
    steps, _ = build([dataclasses.replace(kernel, schedules=(schedule,))], ends, own)
    workspace = Workspace(steps)
    workspace.follow(steps.plan(sizes))
    arrays = [np.ones(shape, value.dtype) for value, shape in zip(ends, workspace.plan.shapes, strict=True)]
    workspace.point_at(arrays)
    return lambda kept_alive=arrays: workspace.run()  # type: ignore[misc]
