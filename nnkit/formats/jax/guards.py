"""A traced function's tests of a size become constraints.

JAX answers `x.shape[0] == 1` with False for a symbol, so the graph holds only the branch for other sizes.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import Any

from nnkit.ops.tracing import from_jax_size, is_symbolic
from nnkit.ops.user import result_types
from nnkit.shapes import Constraint, at_least, equal

OTHER_BRANCH = "the function takes another branch at that size; trace it again with numbers for it"


@contextmanager
def size_guards(symbols: list[str]) -> Iterator[list[Constraint]]:
    """Afterwards the list holds `a != b` for each pair of sizes that the code inside was told differ."""
    guards: list[Constraint] = []
    asked: list[tuple[Any, Any, str]] = []
    debugger = sys.gettrace()

    def on_call(frame: FrameType, *event: Any) -> Any:
        if frame.f_code.co_name in ("__eq__", "__ne__") and (caller := frame.f_back):
            size, other = frame.f_locals.get("self"), frame.f_locals.get("other")
            library = caller.f_globals.get("__name__", "").partition(".")[0]
            if library not in ("jax", "nnkit") and is_symbolic(size) and not _inside_an_op(caller):
                asked.append(
                    (size, other, f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}")
                )
        return debugger(frame, *event) if debugger else None

    sys.settrace(on_call if symbols else debugger)  # JAX has no hook for a comparison
    try:
        yield guards
    finally:
        sys.settrace(debugger)
    ranges = dict.fromkeys(symbols, (1, math.inf))
    for size, other, line in asked:
        if (is_symbolic(other) or hasattr(other, "__index__")) and size != other:
            a, b = from_jax_size(size), from_jax_size(other)
            options = [o for o in (at_least(a, b + 1), at_least(b - 1, a)) if o.decide(ranges) is not False]
            guard = Constraint(tuple(options), "", f"at {line}, {OTHER_BRANCH}")
            if equal(a, b).decide(ranges) is None and guard.symbols <= set(symbols) and guard not in guards:
                guards.append(guard)


def _inside_an_op(frame: FrameType) -> bool:
    """A user's op stays one node, and its function runs again at each size."""
    return any(outer.f_code is result_types.__code__ for outer, _ in walk_stack(frame))
