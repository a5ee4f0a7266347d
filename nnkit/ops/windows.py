"""What convolutions and pools share: layouts, and windows that slide over the spatial axes.

`channels_first` data is [batch, channels, *space], and `channels_last` data is [batch, *space, channels].
`strides`, `dilations` and `pads` have one entry per spatial axis; a pad is a (before, after) pair.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from nnkit.errors import ShapeError
from nnkit.ir import Value
from nnkit.loops import Expr, Index, Operand, guarded, within
from nnkit.ops.define import require_choice, require_rank
from nnkit.shapes import Pads, Size, require_at_least

T = TypeVar("T")
FIRST, LAST = "channels_first", "channels_last"


def split_layout(shape: Sequence[T], layout: str) -> tuple[T, T, tuple[T, ...]]:
    """Batch, channels and the spatial dims."""
    return (
        (shape[0], shape[1], tuple(shape[2:]))
        if layout == FIRST
        else (shape[0], shape[-1], tuple(shape[1:-1]))
    )


def join_layout(batch: T, channels: T, space: Sequence[T], layout: str) -> tuple[T, ...]:
    return (batch, channels, *space) if layout == FIRST else (batch, *space, channels)


def split_filter(shape: Sequence[T], layout: str) -> tuple[T, T, tuple[T, ...]]:
    """A filter is [whole, per group, *window] with channels first, and [*window, per group, whole] last.

    `whole` counts the output channels of a conv, and the input channels of a transposed conv.
    """
    return (
        (shape[0], shape[1], tuple(shape[2:]))
        if layout == FIRST
        else (shape[-1], shape[-2], tuple(shape[:-2]))
    )


def data_perm(rank: int, to: str) -> tuple[int, ...]:
    """The transpose that takes data from the other layout to this one."""
    return (0, *range(2, rank), 1) if to == LAST else (0, rank - 1, *range(1, rank - 1))


def filter_perm(rank: int, to: str) -> tuple[int, ...]:
    return (*range(2, rank), 1, 0) if to == LAST else (rank - 1, rank - 2, *range(rank - 2))


def require_windows(x: Value, layout: str, pads: Pads, **per_axis: Sequence[int]) -> None:
    require_choice(layout, "the layout", (FIRST, LAST))
    require_rank(x, "the input", 3)
    for role, entries in {"pads": pads, **per_axis}.items():
        if len(entries) != x.rank - 2:
            raise ShapeError(f"{role} must have one entry for each of the {x.rank - 2} spatial axes")
    for role, numbers in per_axis.items():
        for number in numbers:
            require_at_least(number, 1, f"{role} must be at least 1")


def taps(
    window: Sequence[int], counts: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """For each cell of the window: its position, and the slices of the padded input that it sweeps."""
    for cell in itertools.product(*map(range, window)):
        axes = zip(cell, counts, strides, dilations, strict=True)
        yield cell, tuple(slice(i * gap, i * gap + (n - 1) * step + 1, step) for i, n, step, gap in axes)


def window_axes(window: Sequence[Size]) -> dict[str, Size]:
    """A loop for each axis of a window: `kh` and `kw` for an image."""
    names = [f"k{letter}" for letter in "dhw"[3 - len(window) :]] if len(window) <= 3 else []
    return dict(zip(names or [f"k{'_' * axis}w" for axis in range(len(window))], window, strict=True))


def window_cell(
    x: Operand, at: Sequence[Any], channel: Index, cell: Sequence[Index], padding: Expr | None = None, *,
    strides: Any, pads: Any, dilations: Any, layout: str, **_: Any,
) -> Expr:  # fmt: skip
    """What one cell of the window sees, for the result `at`."""
    batch, _, places = split_layout(at, layout)
    sizes = split_layout(x.shape, layout)[2]
    axes = zip(places, strides, cell, dilations, pads, strict=True)
    seen = [place * stride + tap * gap - before for place, stride, tap, gap, (before, _) in axes]
    guards = [within(i, size) for i, size, pad in zip(seen, sizes, pads, strict=True) if pad != (0, 0)]
    return guarded(guards, x[join_layout(batch, channel, seen, layout)], padding)
