"""`nk.compare`: two graphs or programs, value by value."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkit.diagnose.probing import (
    CANNOT_RUN,
    SEED,
    difference,
    has_nan,
    read,
    run_nodes,
    start,
    tolerance_for,
)
from nnkit.errors import InputError
from nnkit.ir import Array, Drawable, Graph, Value, is_float, raise_problems
from nnkit.ir.lowering import up_to_date
from nnkit.runtime import Program
from nnkit.runtime.feeds import generate

_ROWS_SHOWN = 12


@dataclass(frozen=True)
class Row:
    """One value that both sides have, with the second side's node that writes it.

    Each error is the largest difference as a share of the value's largest magnitude. `own` is what the
    node adds when both sides give it equal inputs, and `inherited` is what its inputs bring along. They are
    None where the first side cannot run on the second's values.
    """

    name: str
    node: str
    op: str
    own: float | None
    inherited: float | None
    total: float
    has_nan: tuple[bool, bool]
    is_output: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Drawable):
    """Where two graphs or programs part ways. `rows` are in the order in which `graph`, the second, runs."""

    names: tuple[str, str]
    graph: Graph
    rows: tuple[Row, ...]
    tolerance: float

    @property
    def matches(self) -> bool:
        """Whether the outputs agree to within the tolerance."""
        return all(row.total <= self.tolerance for row in self.rows if row.is_output)

    @property
    def first_difference(self) -> Row | None:
        return next((row for row in self.rows if row.total > self.tolerance), None)

    @property
    def first_nan(self) -> Row | None:
        """The first value that holds a NaN, on either side."""
        return next((row for row in self.rows if any(row.has_nan)), None)

    @property
    def worst(self) -> Row | None:
        """The value whose node adds the most error of its own, if any adds some."""
        return max((row for row in self.rows if row.own), key=lambda row: row.own or 0, default=None)

    def __getitem__(self, name: str) -> Row:
        return {row.name: row for row in self.rows}[name]

    def __repr__(self) -> str:
        verdict = "agree" if self.matches else "differ"
        error = max((row.total for row in self.rows if row.is_output), default=0)
        lines = [
            f"The outputs of {self.names[0]} and {self.names[1]} {verdict}: error {error:.2g}, "
            f"tolerance {self.tolerance:.2g}, {len(self.rows)} values compared."
        ]
        if row := self.first_difference:
            lines.append(f"First difference: {row.name!r}, from node {row.node!r} ({row.op}).")
        if row := self.first_nan:
            sides = " and ".join(name for name, found in zip(self.names, row.has_nan, strict=True) if found)
            lines.append(f"First NaN: {row.name!r}, from node {row.node!r} ({row.op}), in {sides}.")
        largest = sorted((row for row in self.rows if row.own), key=lambda row: -(row.own or 0))[:_ROWS_SHOWN]
        shown = {*largest, self.first_difference, *[row for row in self.rows if row.is_output][:_ROWS_SHOWN]}
        lines.append(f"{'own':>9} {'inherited':>9} {'total':>9}  value")
        for row in filter(shown.__contains__, self.rows):
            errors = (
                "?" if error is None else f"{error:.2g}" for error in (row.own, row.inherited, row.total)
            )
            lines.append(f"{' '.join(text.rjust(9) for text in errors)}  {row.name} ({row.op})")
        return "\n".join(lines)


def compare(
    a: Graph | Program,
    b: Graph | Program,
    feeds: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
) -> Comparison:
    """Run two graphs or programs on the same feeds, and line up the values that have the same name.

    A graph runs on NumPy as it is. Inputs and outputs whose names differ are paired in order. Without
    `feeds`, legal ones are made up. The default `tolerance` is 1e-4, or more for 16-bit outputs.
    """
    first, second = _Side(a), _Side(b)
    feeds = generate(first.graph) if feeds is None else feeds
    inputs, sizes = start(first.graph, feeds)
    ends = _paired(first.graph.outputs, second.graph.outputs, "outputs")
    inner = [v for node in second.graph.nodes for v in node.outputs if first.gives(v) and second.gives(v)]
    twins = {v: first.graph[v] for v in inner if v not in ends and v.dtype == first.graph[v].dtype} | ends
    ours = first.values(inputs, list(twins.values()))
    fed = _paired(first.graph.inputs, second.graph.inputs, "inputs")
    theirs = second.values({v.name: inputs[twin.name] for v, twin in fed.items()}, list(twins))
    # Two rewritten graphs may have given one name to unrelated values.
    twins = {v: twin for v, twin in twins.items() if v in ends or _same_rank(ours[twin], theirs[v])}
    swayed = _forced(first.graph, inputs, sizes, {twin: theirs[v] for v, twin in twins.items()})
    steady = ours if first.program is None else _forced(first.graph, inputs, sizes, ours)
    position = {node: index for index, node in enumerate(second.graph.nodes)}
    rows = []
    for value in sorted(twins, key=lambda v: position.get(second.graph.producer(v), -1)):  # type: ignore[arg-type]
        twin, node = twins[value], second.graph.producer(value)
        x, y = ours[twin], theirs[value]
        own, inherited = _split_error(x, y, steady.get(twin), swayed.get(twin) if node else x)
        source = (node.name, node.op) if node else ("", "constant" if value.is_constant else "input")
        nans = has_nan(x), has_nan(y)
        rows.append(Row(value.name, *source, own, inherited, difference(x, y), nans, value in ends))
    if tolerance is None:
        tolerance = max(tolerance_for(value.dtype) for value in second.graph.outputs)
    names = (
        (first.name, second.name)
        if first.name != second.name
        else (f"{first.name} (a)", f"{second.name} (b)")
    )
    return Comparison(names, second.graph, tuple(rows), tolerance)


class _Side:
    def __init__(self, subject: Graph | Program) -> None:
        if not isinstance(subject, Graph | Program):
            raise InputError(f"nk.compare takes two graphs or programs, not a {type(subject).__name__}.")
        self.program = subject if isinstance(subject, Program) else None
        # A backend's change of layout renames every value on the way, so line up what it was given.
        self.graph = subject.placed_graph if isinstance(subject, Program) else up_to_date(subject)
        raise_problems(self.graph)
        self.name = self.graph.name + (f" on {' + '.join(self.program.backends)}" if self.program else "")

    def gives(self, value: Value) -> bool:
        program = self.program
        fetchable = program is None or value in program.source_graph or value in program.graph
        return fetchable and self.graph.producer(value) is not None

    def values(self, feeds: dict[str, Array], wanted: list[Value]) -> dict[Value, Array]:
        if self.program:
            found = self.program.run(feeds, outputs=list(dict.fromkeys(map(str, wanted))), seed=SEED)
        else:
            found, sizes = start(self.graph, feeds)
            run_nodes(self.graph.nodes, found, sizes)
        return {value: read(value, found) for value in wanted}


def _paired(first: tuple[Value, ...], second: tuple[Value, ...], what: str) -> dict[Value, Value]:
    """For the second's ends, those of the first that stand for the same."""
    by_name = {value: value for value in first}
    spare = [value for value in first if value not in second]
    unmatched = [value for value in second if value not in by_name]
    pairs = {value: by_name[value] for value in second if value in by_name}
    if len(spare) == len(unmatched):
        return pairs | dict(zip(unmatched, spare, strict=True))
    if not pairs:
        raise InputError(
            f"Cannot pair the {what} {list(map(str, first))} with {list(map(str, second))}. "
            f"Give both the same {what}, with nk.load(path, {what}=...)."
        )
    return pairs


def _same_rank(x: Array, y: Array) -> bool:
    return getattr(x, "ndim", None) == getattr(y, "ndim", None)


def _forced(
    graph: Graph, inputs: dict[str, Array], sizes: dict[str, int], given: Mapping[Value, Array]
) -> dict[Value, Array]:
    """What the graph computes for each given value if it finds all the earlier ones as given."""
    values, sizes, computed = dict(inputs), dict(sizes), {}
    for node in graph.nodes:
        with contextlib.suppress(*CANNOT_RUN):
            run_nodes([node], values, sizes)
        for value in node.outputs:
            if value in given:
                computed[value], values[value.name] = values.get(value.name), given[value]
    return computed


def _split_error(x: Array, y: Array, steady: Array, swayed: Array) -> tuple[float | None, float | None]:
    """Own and inherited error. NumPy made `steady` of the inputs of `x`, and `swayed` of those of `y`."""
    if steady is None or swayed is None:
        return None, None
    inherited = difference(steady, swayed)
    if not inherited:
        return difference(x, y), 0.0
    if x is not steady and np.isfinite(inherited) and not isinstance(x, list) and is_float(x.dtype):
        with np.errstate(all="ignore"):  # keep the share of the first side's own backend
            swayed = np.where(np.isfinite(steady), swayed + (x - steady), swayed)
    return difference(swayed, y), inherited
