"""The options of `nk.compile`, as one object that is valid once it exists."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from nnkit.backends import Backend
from nnkit.errors import InputError, suggest
from nnkit.passes.engine import STRATEGIES
from nnkit.runtime.executors import EXECUTORS
from nnkit.runtime.placing.costs import Costs
from nnkit.runtime.planners import PLANNERS

SCHEDULERS = ("manual", "heft")
MOST_THREADS = 1024


def _one_of(choices: Iterable[str], default: str) -> Any:
    return field(default=default, metadata={"choices": list(choices)})


def _of_type(kinds: Any, wanted: str, default: Any = None, within: range | None = None) -> Any:
    return field(default=default, metadata={"kinds": kinds, "wanted": wanted, "within": within})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Those without a check here name backends, devices, rules or nodes, and are checked on lookup."""

    backend: str | Backend | Sequence[str | Backend] | None = None
    optimize: bool = _of_type(bool, "True or False (passes= chooses the passes)", True)
    passes: Any = None
    skip: Iterable[Any] = ()
    strategy: str = _one_of(STRATEGIES, "saturate")
    pin: Mapping[Any, str | Backend] | None = _of_type(Mapping | None, "a dict by name")
    scheduler: str = _one_of(SCHEDULERS, "manual")
    costs: Costs | str | os.PathLike[str] | None = _of_type(
        Costs | str | os.PathLike | None, "program.costs or the path of a saved table"
    )
    sizes: Mapping[str, int] | None = _of_type(Mapping | None, "a dict by symbol")
    executor: str = _one_of(EXECUTORS, "linear")
    planner: str = _one_of(PLANNERS, "wic")
    exact: bool = _of_type(bool, "True or False", True)
    precision: str = _one_of(("float32", "tf32", "bfloat16"), "float32")
    tune: bool | str | os.PathLike[str] = _of_type(
        bool | str | os.PathLike, "True or the path of a cache", False
    )
    jit_after: int | None = _of_type(int | None, "a number of calls, such as 2", within=range(2**63))
    mesh: Any = None
    shard: Mapping[str, Any] | None = _of_type(Mapping | None, "a dict by name")
    threads: int | None = _of_type(
        int | None, f"a whole number from 1 to {MOST_THREADS}", within=range(1, MOST_THREADS + 1)
    )
    schedules: Mapping[Any, Any] | None = _of_type(Mapping | None, "a dict by node name")
    unfused: bool | Iterable[Any] = ()

    def __post_init__(self) -> None:
        for option in fields(self):
            _check(option.name, given := getattr(self, option.name), **option.metadata)
            if isinstance(given, Iterator):  # a compile may read it more than once
                object.__setattr__(self, option.name, tuple(given))
        if not self.optimize and self.passes is not None:
            raise InputError("passes= chooses rewrites, so it needs optimize=True.")
        if self.shard and self.mesh is None:
            raise InputError('shard= needs a mesh to name axes of. Add one, such as mesh={"data": 4}.')
        if isinstance(self.backend, list | tuple) and not self.backend:
            raise InputError('backend= is empty. Name at least one, such as "xla".')


def _check(
    name: str,
    given: Any,
    choices: Sequence[str] = (),
    kinds: Any = object,
    wanted: str = "",
    within: range | None = None,
) -> None:
    if choices and given not in choices:
        raise InputError(f"There is no {name} {given!r}. {suggest(given, choices)}")
    is_outside = within and given is not None and (type(given) is not int or given not in within)
    if not isinstance(given, kinds) or is_outside:
        raise InputError(f"{name}= must be {wanted}, not {given!r:.60}.")
