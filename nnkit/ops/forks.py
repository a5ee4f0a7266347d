"""A fork copies XLA's thread pools but not their threads, so work that is handed to them waits for ever."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from nnkit.errors import UnsupportedError

_inherited_xla = False


def forked_error(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} was started before this process was forked, and cannot run in it. Use threads, or start "
        'the workers with multiprocessing.get_context("spawn") and compile in each.'
    )


def require_own_xla() -> None:
    if _inherited_xla:
        raise forked_error("XLA")


def _note_fork() -> None:
    global _inherited_xla
    if "jax" in sys.modules:  # calling `get_backend` would start XLA, but its cache tells if anyone has
        _inherited_xla = import_module("jax.extend.backend").get_backend.cache_info().currsize > 0


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
