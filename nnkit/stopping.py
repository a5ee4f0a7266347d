"""Lets one thread ask another to give up long work, at points where that leaves nothing half done."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event

_request: ContextVar[Event | None] = ContextVar("request to stop", default=None)


class Stopped(BaseException):
    """Like KeyboardInterrupt, no `except Exception` catches it."""


@contextmanager
def stopped_by(request: Event) -> Iterator[None]:
    """Once `request` is set, the work in this block raises `Stopped` at its next `stop_if_asked`."""
    token = _request.set(request)
    try:
        yield
    finally:
        _request.reset(token)


def stop_if_asked() -> None:
    request = _request.get()
    if request and request.is_set():
        raise Stopped
