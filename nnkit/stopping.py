"""Lets one thread ask another to give up long work, at points where that leaves nothing half done."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event
from typing import Any, TypeVar

T = TypeVar("T")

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


def stoppable(function: Callable[..., T]) -> Callable[..., T]:
    """A user's function, which may loop for ever, with a `stop_if_asked` before each line of its file."""
    code = getattr(inspect.unwrap(function), "__code__", None)

    def at_line(*_: Any) -> Any:
        stop_if_asked()
        return at_line

    def run(*args: Any) -> T:
        if code is None or _request.get() is None:  # nobody can ask, so a debugger keeps its place
            return function(*args)
        tracer = sys.gettrace()
        sys.settrace(lambda frame, *_: at_line if frame.f_code.co_filename == code.co_filename else None)
        try:
            return function(*args)
        finally:
            sys.settrace(tracer)

    return run
