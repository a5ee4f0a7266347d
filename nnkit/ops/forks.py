"""A fork copies XLA's thread pools but not their threads, so work that is handed to them waits for ever."""

from __future__ import annotations

import os
import sys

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
    # JAX's own query takes a lock, which a thread that the fork left behind may hold.
    _inherited_xla = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)
