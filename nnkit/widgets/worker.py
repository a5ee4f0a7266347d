"""Runs slow work off the kernel's thread, so that the controls, and the Stop button, stay alive."""

from __future__ import annotations

import ctypes
import threading
import traceback
from collections.abc import Callable

Job = Callable[[], object]


class Stopped(BaseException):
    """Raised inside the job that is running. Like KeyboardInterrupt, no `except Exception` catches it."""


class Worker:
    """Does jobs in order. A job that is still waiting gives way to a newer one of the same name."""

    def __init__(self, started: Callable[[str], None], ended: Callable[[BaseException | None], None]) -> None:
        self._started, self._ended = started, ended
        self._waiting: dict[object, tuple[str, Job]] = {}
        self._thread: threading.Thread | None = None
        self._stoppable = False
        self._lock = threading.Lock()

    @property
    def has_more(self) -> bool:
        return bool(self._waiting)

    def submit(self, title: str, job: Job, name: str | None = None) -> None:
        with self._lock:
            self._waiting[name or object()] = title, job
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="nnkit workbench", daemon=True)
                self._thread.start()

    def wait(self) -> None:
        thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def stop(self) -> None:
        """Drop the waiting jobs and interrupt the running one, as soon as it is back in Python code."""
        with self._lock:
            self._waiting.clear()
            if self._stoppable and self._thread and self._thread.ident:
                self._stoppable = False
                _raise_in(self._thread.ident, Stopped)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                title, job = self._waiting.pop(next(iter(self._waiting)))
            try:
                self._ended(self._attempt(title, job))
            except (Exception, Stopped):  # the thread must live to take the next job
                traceback.print_exc()

    def _attempt(self, title: str, job: Job) -> BaseException | None:
        try:
            try:
                self._stoppable = True
                self._started(title)
                job()
            finally:
                with self._lock:
                    self._stoppable = False
        except (Exception, Stopped) as error:
            return error
        return None


def _raise_in(thread: int, exception: type[BaseException]) -> None:
    # Signals reach only the main thread, so this is the one way to interrupt any other.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(exception))
