"""Control flow: ops that hold subgraphs. Whatever a subgraph needs from outside is passed as an input.

Under JAX these become XLA's own loops and branches if the subgraphs can be traced and keep their
shapes. Otherwise Python steers, and only the nodes inside run on the backend.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.ir import Array, Graph, Trait, Type, Value, data_symbol, raise_problems
from nnkit.ops.define import common_dtype, core_op, require_rank
from nnkit.ops.evaluate import Body
from nnkit.shapes import Size, evaluate, require_equal, same, substitute, symbols_of


def _require_arguments(body: Graph, count: int) -> None:
    raise_problems(body)
    if len(body.inputs) != count:
        raise ShapeError(f"the subgraph {body.name!r} takes {len(body.inputs)} inputs, but is given {count}")


def _join(options: Sequence[Value], inner: set[str], hint: str) -> Type:
    """The type of a value that is any one of `options`. `inner` symbols mean nothing outside."""
    first, dtype = options[0], common_dtype(*options)
    if any(v.sequence or v.shape is None or v.rank != first.rank for v in options):
        return Type(dtype, None, first.sequence)
    columns = zip(*(value.shape for value in options), strict=True)
    settled = ((c[0], all(same(c[0], s) for s in c) and inner.isdisjoint(symbols_of(c))) for c in columns)
    return Type(dtype, tuple(size if fixed else data_symbol(hint) for size, fixed in settled))


def _cond_type(index: Value, *arguments: Value, branches: Sequence[Graph]) -> list[Type]:
    if index.shape is not None:
        require_equal(index.size, 1, "the choice of branch must be a single element")
    for branch in branches:
        _require_arguments(branch, len(arguments))
    if len({len(branch.outputs) for branch in branches}) != 1:
        raise ShapeError("the branches must have the same number of outputs")
    inner = {name for branch in branches for name in branch.data_symbols}
    return [_join(options, inner, "branch") for options in zip(*(b.outputs for b in branches), strict=True)]


@core_op("cond", "control", _cond_type, traits=Trait.CONTROL, any_rank=True)
def cond(xp: Any, index: Array, *arguments: Array, branches: Sequence[Body]) -> tuple[Array, ...]:
    """Runs `branches[index]` on the other inputs. False is 0, true is 1, and the index is clamped."""
    index = index.reshape(())
    if not (xp.lax and xp.is_traced(index)):
        return tuple(branches[min(max(int(index), 0), len(branches) - 1)](xp, *arguments))
    paths = [lambda body=body: _checked(xp, body, *arguments) for body in branches]
    passed, results = xp.lax.switch(index.astype(np.int32), paths)
    xp.checks.append(passed)
    return tuple(results)


def _checked(xp: Any, body: Body, *arguments: Array) -> tuple[Array, list[Array]]:
    """A traced body's results, and whether its checks passed: they cannot leave it in any other way."""
    start = len(xp.checks)
    results = [xp.asarray(result) for result in body(xp, *arguments)]
    return xp.all_checks(start), results


def _is_tracing(xp: Any, body: Body) -> bool:
    return bool(xp.lax) and xp.tracing and body.traceable


def _carried_types(
    initial: Sequence[Value], taken: Sequence[Value], given: Sequence[Value], body: Graph
) -> Any:
    """The final types of carried values, and the symbols that change from one trip to the next."""
    inner = set(body.data_symbols)
    for first, inside in zip(initial, taken, strict=True):
        if not inside.sequence:
            inner |= symbols_of(inside.shape or ()) - symbols_of(first.shape or ())
    trips = zip(initial, taken, given, strict=True)
    # A list may start empty, so only the body's input tells the shape of its elements.
    return [
        values[1].type if values[1].sequence else _join(values, inner, "carried") for values in trips
    ], inner


def _stacked_types(rows: Sequence[Value], count: Size, inner: set[str]) -> list[Type]:
    types = [_join([row], inner, "row") for row in rows]
    return [Type(t.dtype, None if t.shape is None else (count, *t.shape)) for t in types]


def _stack(xp: Any, rows: Sequence[Sequence[Array]], values: Sequence[Value], body: Body) -> list[Array]:
    if rows:
        return [xp.stack(column) for column in zip(*rows, strict=True)]
    shapes = [[substitute(size, body.sizes) for size in value.shape or ()] for value in values]
    empty = [[evaluate(size, dict.fromkeys(symbols_of([size]), 0)) for size in shape] for shape in shapes]
    return [np.zeros((0, *shape), value.dtype) for shape, value in zip(empty, values, strict=True)]


def _loop_type(limit: Value, go: Value, *arguments: Value, body: Graph, carried: int) -> list[Type]:
    _require_arguments(body, 1 + len(arguments))
    ends = slice(1, 1 + carried)
    types, inner = _carried_types(arguments[:carried], body.inputs[ends], body.outputs[ends], body)
    rows = body.outputs[1 + carried :]
    return types + _stacked_types(rows, data_symbol("trips") if rows else 0, inner)


@core_op("loop", "control", _loop_type, traits=Trait.CONTROL, any_rank=True)
def loop(xp: Any, limit: Array, go: Array, *arguments: Array, body: Body, carried: int) -> tuple[Array, ...]:
    """Runs `body` while `go` holds, at most `limit` times.

    The first `carried` arguments change and the rest stay. `body(trip, *arguments)` gives the next `go`,
    the next carried values, and any further values, whose rows are stacked.
    """
    state, fixed = list(arguments[:carried]), arguments[carried:]
    limit, go = limit.reshape(()), go.reshape(())
    counter, rows_out = body.graph.inputs[0].dtype, body.graph.outputs[1 + carried :]
    if not rows_out and _is_tracing(xp, body):

        def trip(now: Any) -> Any:
            passed, (more, *values) = _checked(xp, body, now[0], *now[3], *fixed)
            return now[0] + 1, more.reshape(()), now[2] & passed, values

        start = xp.zeros((), counter), xp.asarray(go), xp.asarray(True), list(map(xp.asarray, state))
        *_, passed, state = xp.lax.while_loop(lambda now: (now[0] < limit) & now[1] & now[2], trip, start)
        xp.checks.append(passed)
        return tuple(state)
    rows: list[list[Array]] = []
    while len(rows) < limit and go:
        go, *values = body(xp, np.asarray(len(rows), counter), *state, *fixed)
        state = values[:carried]
        rows.append(values[carried:])
    return (*state, *_stack(xp, rows, rows_out, body))


def _scan_type(
    *arguments: Value, body: Graph, carried: int, scanned: int, length: Size, reverse: bool = False
) -> list[Type]:
    _require_arguments(body, len(arguments))
    for value in arguments[carried : carried + scanned]:
        require_rank(value, "a scanned input", 1)
        require_equal(value.shape[0], length, "each scanned input must have one row per step")
    types, inner = _carried_types(arguments[:carried], body.inputs[:carried], body.outputs[:carried], body)
    return types + _stacked_types(body.outputs[carried:], length, inner)


def _scan_flops(node: Any) -> Size:
    from nnkit.ir.cost import flops

    return node.attrs["length"] * sum(map(flops, node.attrs["body"].nodes))


@core_op("scan", "control", _scan_type, traits=Trait.CONTROL, flops=_scan_flops)
def scan(
    xp: Any, *arguments: Array, body: Body, carried: int, scanned: int, length: int, reverse: bool
) -> tuple[Array, ...]:
    """Runs `body` `length` times, like `jax.lax.scan`.

    The arguments are `carried` values, then `scanned` ones, of which each step sees one row, then fixed
    ones. `body` gives the next carried values, and any further values, whose rows are stacked.
    """
    state, fixed = list(arguments[:carried]), arguments[carried + scanned :]
    tables = list(arguments[carried : carried + scanned])
    if _is_tracing(xp, body):

        def step(now: Any, row: Any) -> Any:
            passed, values = _checked(xp, body, *now[1], *row, *fixed)
            return (now[0] & passed, values[:carried]), values[carried:]

        start = xp.asarray(True), list(map(xp.asarray, state))
        (passed, state), stacked = xp.lax.scan(step, start, tables, length, reverse)
        xp.checks.append(passed)
        return (*state, *stacked)
    rows = []
    for index in reversed(range(length)) if reverse else range(length):
        values = body(xp, *state, *(table[index, ...] for table in tables), *fixed)
        state = values[:carried]
        rows.append(values[carried:])
    return (*state, *_stack(xp, rows[::-1] if reverse else rows, body.graph.outputs[carried:], body))
