"""Executors: in which order tasks start, on which threads, and from when a task is surely over."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from threading import Condition, Thread

from nnkit.runtime.stages import Task
from nnkit.stopping import stop_if_asked

EXECUTORS = ("linear", "dataflow", "parallel")


def dataflow_order(tasks: Sequence[Task], weight: Callable[[Task], float]) -> list[Task]:
    """Of the tasks whose inputs are ready, always the one with the longest way still to go.

    That choice does not depend on the data, so it is made once, and the memory plan can count on it.
    """
    followers = _followers(tasks)
    ranks: dict[Task, float] = {}
    for task in reversed(tasks):
        ranks[task] = weight(task) + max((ranks[follower] for follower in followers[task]), default=0)
    priority = {task: (-ranks[task], index) for index, task in enumerate(tasks)}
    missing = {task: len(task.needs) for task in tasks}
    ready, order = sorted(priority[task] for task in tasks if not task.needs), []
    while ready:
        order.append(tasks[heapq.heappop(ready)[1]])
        for follower in followers[order[-1]]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, priority[follower])
    return order


def horizons(tasks: Sequence[Task], parallel: bool) -> dict[Task, Mapping[str, int]]:
    """For each task and backend: the step from which that backend's tasks start only after the task ends.

    On one thread that is the next step. Workers each keep their own order, but beyond that they wait
    only for their inputs.
    """
    backends = dict.fromkeys(task.backend for task in tasks)
    if not parallel:
        return {task: dict.fromkeys(backends, step + 1) for step, task in enumerate(tasks)}
    steps, followers = {task: step for step, task in enumerate(tasks)}, _followers(tasks)
    found: dict[Task, Mapping[str, int]] = {}
    next_in_lane: dict[str, list[Task]] = {}
    for task in reversed(tasks):
        after = followers[task] + next_in_lane.get(task.backend, [])
        found[task] = {
            name: min((steps[t] if t.backend == name else found[t][name] for t in after), default=len(tasks))
            for name in backends
        }
        next_in_lane[task.backend] = [task]
    return found


def run_in_order(tasks: Sequence[Task], run: Callable[[Task], None]) -> None:
    for task in tasks:
        stop_if_asked()
        run(task)


def run_in_parallel(tasks: Sequence[Task], run: Callable[[Task], None]) -> None:
    """One worker per backend. After an error or an interrupt, each ends its current task and stops."""
    changed = Condition()
    done: set[Task] = set()
    failures: list[BaseException] = []

    def fail(error: BaseException) -> None:
        with changed:
            failures.append(error)
            changed.notify_all()

    def work(backend: str) -> None:
        try:
            for task in (task for task in tasks if task.backend == backend):
                with changed:
                    while not failures and not done.issuperset(task.needs):
                        changed.wait()
                if failures:
                    return
                stop_if_asked()
                run(task)
                with changed:
                    done.add(task)
                    changed.notify_all()
        except BaseException as error:
            fail(error)

    workers = [
        Thread(target=copy_context().run, args=(work, backend), name=f"nnkit {backend}", daemon=True)
        for backend in dict.fromkeys(task.backend for task in tasks)
    ]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive():
                worker.join(0.05)  # a wait without end would not notice an interrupt on every platform
    except BaseException as interrupt:
        fail(interrupt)
        for worker in filter(Thread.is_alive, workers):
            worker.join()
        raise
    if failures:
        raise failures[0]


def _followers(tasks: Sequence[Task]) -> dict[Task, list[Task]]:
    followers: dict[Task, list[Task]] = {task: [] for task in tasks}
    for task in tasks:
        for earlier in task.needs:
            followers[earlier].append(task)
    return followers
