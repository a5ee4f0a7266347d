"""A table of measured times, which `heft` schedules by."""

from __future__ import annotations

import bisect
import json
import math
import os
from collections.abc import Iterable, Mapping

from nnkit.drawable import Drawable
from nnkit.errors import FormatError, InputError
from nnkit.formats.files import as_path, replacing
from nnkit.ir import Node, Value, dtype_name
from nnkit.ir.cost import flops
from nnkit.shapes import Size, evaluate, symbols_of
from nnkit.shapes.legal import GUESSED_SIZE

FORMAT, VERSION = "nnkit costs", 1


def number(size: Size, sizes: Mapping[str, int]) -> int:
    """A formula's value, with a guess for any symbol that only a run can tell."""
    return evaluate(size, {name: sizes.get(name, GUESSED_SIZE) for name in symbols_of([size])})


def value_bytes(value: Value, sizes: Mapping[str, int]) -> int:
    return math.prod(number(size, sizes) for size in value.shape or ()) * value.dtype.itemsize


def moved_bytes(node: Node, sizes: Mapping[str, int]) -> int:
    read = sum(value_bytes(value, sizes) for value in node.inputs)
    written = sum(value_bytes(value, sizes) for value in node.outputs)
    return 2 * written if node.op in ("gather", "slice") else read + written  # these read only what they give


def work(node: Node, sizes: Mapping[str, int]) -> int:
    """One number for how large a node is. A byte counts as eight FLOPs, about what it costs on a CPU."""
    return number(flops(node), sizes) + 8 * moved_bytes(node, sizes)


def kind(node: Node) -> str:
    return f"{node.op} {dtype_name((*node.inputs, node.output)[0].dtype)}"


def copy_kind(source: str) -> str:
    return f"copy from {source}"


class Costs(Drawable):
    """Seconds by backend, op and amount of work, from rows such as `("xla", "conv f32", 2_000_000, 1e-4)`.

    A copy is the op `copy from <backend>`, and its work is its bytes. Rows for the same work are averaged.
    """

    def __init__(self, rows: Iterable[tuple[str, str, int, float]] = ()) -> None:
        samples: dict[tuple[str, str, int], list[float]] = {}
        for row in rows:
            match row:
                case [str(backend), str(op), int(size), int() | float() as seconds] if (
                    0 <= size < 2**128 and 0 <= seconds < 1e9
                ):
                    samples.setdefault((backend, op, size), []).append(seconds)
                case _:
                    raise InputError(f"A row of costs must be (backend, op, work, seconds), not {row!r:.80}.")
        self.rows = tuple((*key, math.fsum(times) / len(times)) for key, times in sorted(samples.items()))
        self._curves: dict[tuple[str, str], list[tuple[int, float]]] = {}
        for backend, op, size, seconds in self.rows:
            self._curves.setdefault((backend, op), []).append((size, seconds))

    def seconds(self, backend: str, op: str, work: int) -> float | None:
        """On the line between the two nearest rows, or outside them in proportion. None with no rows."""
        curve = self._curves.get((backend, op))
        if not curve:
            return None
        index = bisect.bisect_left(curve, (work,))
        if index in (0, len(curve)):
            size, seconds = curve[min(index, len(curve) - 1)]
            return seconds * max(work, 1) / max(size, 1)
        (low, low_seconds), (high, high_seconds) = curve[index - 1], curve[index]
        return low_seconds + (high_seconds - low_seconds) * (work - low) / (high - low)

    def save(self, path: str | os.PathLike[str]) -> None:
        rows = ",\n".join(map(json.dumps, self.rows))
        with replacing(path) as temporary:
            temporary.write_text(f'{{"format": "{FORMAT}", "version": {VERSION}, "rows": [\n{rows}\n]}}\n')

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Costs:
        def refuse(cause: object, fix: str = "Write one with program.costs.save(path).") -> FormatError:
            return FormatError(f"Cannot load the cost table {str(path)!r}: {str(cause).rstrip('.')}. {fix}")

        try:
            saved = json.loads(as_path(path).read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise refuse(getattr(error, "strerror", error)) from None
        match saved:
            case {"format": "nnkit costs", "version": int(version)} if version > VERSION:
                raise refuse(f"it has version {version}, and this nnkit reads {VERSION}", "Upgrade nnkit.")
            case {"format": "nnkit costs", "version": 1, "rows": list(rows)}:
                try:
                    return Costs(rows)
                except InputError as error:
                    raise refuse(error) from None
        raise refuse("it is not a cost table")

    def __repr__(self) -> str:
        lines = [
            f"{backend:10} {op:24} {size:>15,} {time * 1e6:12,.1f} µs"
            for backend, op, size, time in self.rows
        ]
        head = f"{'backend':10} {'op':24} {'work':>15} {'time':>15}"
        return "\n".join([head, *lines[:40], *[f"and {len(lines) - 40} more rows"] * (len(lines) > 40)])
