"""The options of `nk.compile`, checked, with the backends that they name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnkit.backends import Backend
from nnkit.backends.registry import find_backend
from nnkit.backends.uploads import Uploads
from nnkit.errors import InputError, suggest
from nnkit.ir import Graph, Node, Op
from nnkit.passes import Rule
from nnkit.runtime.costs import Costs
from nnkit.runtime.pins import Key
from nnkit.runtime.transfers import Transfer


@dataclass(frozen=True)
class Options:
    backends: Mapping[str, Backend]  # those of the list, then those that only pins name
    order: tuple[str, ...]
    pins: Mapping[Key, str]
    rules: Sequence[Rule]
    strategy: str
    target_rules: Mapping[str, Sequence[Rule]]  # by backend
    kept_values: frozenset[str]  # no rewrite may remove these, because `shard=` names them
    scheduler: str
    costs: Costs | None
    sizes: Mapping[str, int]
    expected_sizes: Callable[[], Mapping[str, int]]
    executor: str
    planner: str
    exact: bool
    precision: str
    jit_after: int
    ops: Mapping[str, Op]
    uploads: Uploads = field(default_factory=Uploads)


def require_choice(option: str, choice: object, choices: Iterable[str]) -> None:
    if choice not in list(choices):
        raise InputError(f"There is no {option} {choice!r}. {suggest(choice, choices)}")


def resolve_backends(
    graph: Graph, backend: Any, pin: Any, mesh: Any, shard: Any, threads: int | None
) -> tuple[dict[str, Backend], tuple[str, ...], dict[Key, str]]:
    """The backends by name, the order of the list, and the name of each pin's backend."""
    backends: dict[str, Backend] = {}
    for option, given in (("pin", pin), ("shard", shard)):
        if not isinstance(given, Mapping):
            raise InputError(f"{option}= must be a dict by name, not {type(given).__name__}.")
    if mesh is not None:
        from nnkit.backends.xla.sharded import ShardedXLA

        backends["xla"] = ShardedXLA(graph, mesh, shard)
    elif shard:
        raise InputError('shard= needs a mesh to name axes of. Add one, such as mesh={"data": 4}.')
    listed = list(backend) if isinstance(backend, list | tuple) else [backend]
    if not listed:
        raise InputError('backend= is empty. Name at least one, such as "xla".')

    def name_of(wanted: Any) -> str:
        if isinstance(wanted, str) and wanted in backends:
            return wanted
        found = find_backend(wanted, tuple(backends), threads)
        if backends.setdefault(found.name, found) is not found and wanted in listed:
            raise InputError(f"Two backends are called {found.name!r}. Give each its own name.")
        return found.name

    order = tuple(dict.fromkeys(map(name_of, listed)))
    pins = {
        key if isinstance(key, Node) else str(key): name_of(to)
        for key, to in pin.items()
        if not (isinstance(key, Node) and key.annotation(Transfer) is not None)  # copies place themselves
    }
    if mesh is not None and "xla" not in (*order, *pins.values()):
        raise InputError(f'mesh= is for the backend "xla", which is not among {list(order)}. Add it.')
    return backends, order, pins
