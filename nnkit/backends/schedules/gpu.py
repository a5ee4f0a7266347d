"""Schedules for a GPU. A task is a work-group, and the lanes of a vector loop are its work-items.

So tasks are many and small, and neighbouring lanes should touch neighbouring elements.
"""

from __future__ import annotations

from functools import lru_cache

from nnkit.backends.schedules import products, winograd
from nnkit.backends.schedules.cpu import best_for_vectors, merged
from nnkit.backends.schedules.target import Target, Vectors, names_of
from nnkit.loops import Algorithm, Index, Schedule
from nnkit.loops.stages import CONSTANT

ITEMS = 64  # in a group: a whole number of the 32 or 64 that GPUs run in step
WORK_GROUP = Vectors("work-groups", 4 * ITEMS, 32)
_TILE_ROWS = 8


@lru_cache(maxsize=1024)
def gpu_schedule(algorithm: Algorithm, target: Target) -> Schedule:
    plain = Schedule.plain(algorithm)
    if winograd.is_winograd(algorithm):
        return winograd.schedule(plain, target).without("prefetch")
    if len(algorithm.stages) > 1:
        return _rows(plain)
    return _product(plain, target) or _one_stage(plain, target)


def _one_stage(schedule: Schedule, target: Target) -> Schedule:
    """A work-item for each result, or a group if the reduction is the better way through memory."""
    stage = schedule.algorithm.last
    schedule = merged(schedule, stage)
    along = best_for_vectors(schedule, stage, schedule.order, target)
    # Sorting puts the loop that walks memory best innermost.
    loops = sorted(schedule.order, key=lambda loop: loop is along)
    reduced = [loop for loop in loops if schedule.is_reduced(loop, stage)]
    free = [loop for loop in loops if loop not in reduced and loop not in stage.ordered]
    results, steps = (target.count(loop.extent for loop in part) for part in (free, reduced))
    is_shared = bool(reduced) and steps >= ITEMS // 2 and (along in reduced or results < ITEMS)
    outer, serial, inner = names_of(free), names_of(stage.ordered), names_of(reduced)
    if not (spread := inner if is_shared else outer):
        return schedule.reorder(*serial, *inner)
    schedule = _in_items(schedule.merge("item", *spread), "item")
    spread[:] = ["item0"]
    schedule = schedule.reorder(*outer, *serial, *inner, "item1").vectorize("item1")
    return schedule.parallel(outer[-1]) if outer else schedule


def _product(plain: Schedule, target: Target) -> Schedule | None:
    """A group takes a tile. Each work-item keeps the sums of a column or two, for several rows."""
    stage = plain.algorithm.last
    schedule = products.split_at_divisions(plain, stage)
    product = products.product_in(schedule, stage, target)
    if not product or not product.rows or (columns := target.count([product.column.extent])) < ITEMS // 2:
        return None
    rows = min(max(target.count(loop.extent for loop in product.rows), 1), _TILE_ROWS)
    vectors, column = 2 if columns >= 2 * ITEMS else 1, product.column.name
    schedule = schedule.merge("row", *names_of(product.rows)).split("row", rows)
    schedule = _in_items(schedule, column).split(f"{column}0", vectors)
    outer, tile = [*names_of(product.batch), "row0", f"{column}00"], ["row1", f"{column}01", f"{column}1"]
    schedule = products.tiled(schedule.reorder(*outer, *names_of(product.depth), *tile), tile)
    schedule = schedule.parallel(outer[-1])
    packs = product.b.role == CONSTANT and not product.b_is_in_order
    return schedule.pack(product.b.name) if packs else schedule


def _rows(schedule: Schedule) -> Schedule:
    """For norms, softmax and attention: a group takes a row, and its items share the work of each stage."""
    *earlier, last = stages = schedule.algorithm.stages
    rows = [axis for axis in last.axes if any(axis in stage.axes for stage in earlier)]
    axes = [{*stage.axes, *stage.reduced_axes} for stage in stages]
    spread: list[Index] = []
    for stage in stages[::-1]:
        for axis in [axis for axis in (*stage.reduced_axes, *stage.axes) if axis not in rows][-1:]:
            if not any(axis in own and own.intersection(spread) for own in axes):  # one for each stage
                spread.append(axis)
    for axis in spread:
        schedule = _in_items(schedule, axis.name)
    outer, lanes = names_of(rows), [f"{axis.name}1" for axis in spread]
    between = [loop.name for loop in schedule.order if loop.name not in (*outer, *lanes)]
    schedule = schedule.reorder(*outer, *between, *lanes).then(("vectorize", (name,)) for name in lanes)
    return schedule.parallel(outer[-1]) if outer else schedule


def _in_items(schedule: Schedule, name: str) -> Schedule:
    extent = next(loop.extent for loop in schedule.order if loop.name == name)
    return schedule.split(name, min(max(extent, 1), ITEMS) if isinstance(extent, int) else ITEMS)
