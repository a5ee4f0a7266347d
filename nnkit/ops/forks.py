"""A fork copies XLA's thread pools but not their threads, so work that is handed to them waits for ever."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from nnkit.errors import UnsupportedError

_used_xla = _inherited_xla = False


def forked_error(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} was started before this process was forked, and cannot run in it. Use threads, or start "
        'the workers with multiprocessing.get_context("spawn") and compile in each.'
    )


def require_own_xla() -> None:
    global _used_xla
    if _inherited_xla:
        raise forked_error("XLA")
    _used_xla = True


def _someone_asked_for_a_backend() -> bool:
    """Asking JAX would itself start XLA, so count the calls. `jax.clear_caches` forgets them."""
    return "jax" in sys.modules and import_module("jax.extend.backend").get_backend.cache_info().misses > 0


def _note_fork() -> None:
    global _inherited_xla
    _inherited_xla = _used_xla or _someone_asked_for_a_backend()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
