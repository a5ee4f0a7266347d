"""The backends that one program may use."""

from __future__ import annotations

from typing import Any, NamedTuple

from nnkit.backends import Backend
from nnkit.backends.registry import default_backend, find_backend
from nnkit.errors import InputError
from nnkit.ir import Graph, Node
from nnkit.runtime.options import Options
from nnkit.runtime.placing.pins import Key
from nnkit.runtime.placing.transfers import Transfer


class Lineup(NamedTuple):
    backends: dict[str, Backend]  # those of the list, then those that only pins name
    order: tuple[str, ...]
    pins: dict[Key, str]


def lineup(graph: Graph, options: Options) -> Lineup:
    backends: dict[str, Backend] = {}
    if options.mesh is not None:
        from nnkit.backends.xla.sharded import ShardedXLA

        backends["xla"] = ShardedXLA(graph, options.mesh, options.shard or {})
    chosen = options.backend
    if chosen is None:
        chosen = default_backend() if options.mesh is None else "xla"
    listed = list(chosen) if isinstance(chosen, list | tuple) else [chosen]

    def name_of(wanted: Any) -> str:
        if isinstance(wanted, str) and wanted in backends:
            return wanted
        found = find_backend(wanted, tuple(backends), options.threads)
        if backends.setdefault(found.name, found) is not found and wanted in listed:
            raise InputError(f"Two backends are called {found.name!r}. Give each its own name.")
        return found.name

    order = tuple(dict.fromkeys(map(name_of, listed)))
    pins = {
        key if isinstance(key, Node) else str(key): name_of(to)
        for key, to in (options.pin or {}).items()
        if not (isinstance(key, Node) and key.annotation(Transfer) is not None)  # copies place themselves
    }
    if options.mesh is not None and "xla" not in (*order, *pins.values()):
        raise InputError(f'mesh= is for the backend "xla", which is not among {list(order)}. Add it.')
    return Lineup(backends, order, pins)
