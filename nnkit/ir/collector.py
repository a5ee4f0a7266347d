"""Pausing Python's cycle collector while a graph is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Nodes and values form no cycles, and scanning them again and again costs a quarter of the time."""
    if not gc.isenabled():  # whoever paused it will resume it
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
