"""Convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkit.errors import ShapeError, UnsupportedError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import Ints, by_definition, fixed, if_late, ints, never_negative
from nnkit.formats.onnx.ops.movement import paired
from nnkit.formats.onnx.ops.reductions import reduce, widened
from nnkit.formats.onnx.ops.sources import positions
from nnkit.ir import Value, emit
from nnkit.ops import build
from nnkit.ops.define import require_choice, require_rank
from nnkit.ops.reductions import lowest_value
from nnkit.shapes import Shape, Size, maximum, product, require_same_shape, same_pads, window_count

lowers("conv", "onnx.CausalConvWithState")(by_definition)


@dataclass
class Windows:
    """The attributes that say where windows lie, with ONNX's defaults and automatic padding worked out."""

    space: Shape
    window: Shape
    strides: Any = None
    dilations: Any = None
    pads: Any = None
    auto_pad: str = "NOTSET"

    def __post_init__(self) -> None:
        rank = len(self.space)
        self.strides, self.dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        self.pads = paired(self.pads if self.pads and self.auto_pad != "VALID" else (0,) * 2 * rank)
        require_choice(self.auto_pad or "NOTSET", "auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
        for role in ("window", "strides", "dilations", "pads"):
            if len(getattr(self, role)) != rank:
                raise ShapeError(f"the {role} must cover each of the {rank} spatial axes of the input")
        if self.auto_pad.startswith("SAME"):
            self.pads = same_pads(
                self.space, self.window, self.strides, self.dilations, self.auto_pad == "SAME_LOWER"
            )

    @property
    def attrs(self) -> dict[str, Any]:
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    @property
    def reaches(self) -> list[Size]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.window, self.dilations, strict=True)]

    @property
    def counts(self) -> Shape:
        return tuple(map(window_count, self.space, self.window, self.strides, self.dilations, self.pads))

    def round_up(self) -> None:
        """`ceil_mode` as more padding: enough for a last, partial window, unless it starts in the padding."""
        pads = []
        for size, reach, stride, (before, after) in zip(
            self.space, self.reaches, self.strides, self.pads, strict=True
        ):
            if self.auto_pad.startswith("SAME") or not isinstance(reach, int):
                return
            most = min(after + stride - 1, reach - 1)
            unused = (size + before + most - reach) % stride if isinstance(size, int) else 0
            pads.append((before, max(most - unused, min(after, most))))
        self.pads = pads

    def cells(self) -> Value:
        """[places, cells of a window]: the flat index in the padded input of all that each window sees."""
        rank, index = len(self.space), build.constant(0, np.int64)
        for axis, (size, pad) in enumerate(zip(self.space, self.pads, strict=True)):
            place = positions(self.counts[axis], axis - 2 * rank) * self.strides[axis]
            cell = positions(self.window[axis], axis - rank) * self.dilations[axis]
            index = index * (size + sum(pad)) + place + cell
        return build.reshape(index, (product(self.counts), product(self.window)))


def filter_windows(x: Value, w: Value, kernel_shape: Ints | None = None, **attrs: Any) -> Windows:
    require_rank(x, "the input", 3)
    require_rank(w, "the filter", x.rank, x.rank)
    if kernel_shape:
        require_same_shape(w.shape[2:], tuple(kernel_shape), "the filter must have the size in kernel_shape")
    return Windows(x.shape[2:], w.shape[2:], **attrs)


@lowers("conv", "onnx.Conv")
def conv(x: Value, w: Value, b: Value | None = None, *, group: int = 1, **attrs: Any) -> Any:
    return emit("conv", x, w, *filter(None, [b]), groups=group, **filter_windows(x, w, **attrs).attrs)


@lowers("conv", "onnx.ConvTranspose")
def conv_transpose(
    x: Value, w: Value, b: Value | None = None, *, group: int = 1, auto_pad: str = "NOTSET",
    output_padding: Ints = (), output_shape: Ints = (), **attrs: Any,
) -> Any:  # fmt: skip
    windows, pads = filter_windows(x, w, **attrs), []
    for axis, (size, stride, reach) in enumerate(
        zip(windows.space, windows.strides, windows.reaches, strict=True)
    ):
        extra, (before, after) = output_padding[axis] if output_padding else 0, windows.pads[axis]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - len(windows.space)] if output_shape else size * stride
            total = (size - 1) * stride + reach + extra - wanted
            before = maximum(total if auto_pad == "SAME_UPPER" else total + 1, 0) // 2
            after = total - before
        pads.append((before, after - extra))
    windows.pads = pads
    return emit("conv_transpose", x, w, *filter(None, [b]), groups=group, **windows.attrs)


def pool_windows(x: Value, kernel_shape: Ints, ceil_mode: int = 0, **attrs: Any) -> tuple[Windows, Any]:
    """The windows, and how much of their padding the file asked for."""
    require_rank(x, "the input", 3)
    windows = Windows(x.shape[2:], tuple(kernel_shape), **attrs)
    asked = windows.pads
    if ceil_mode:
        windows.round_up()
    pairs = zip(asked, windows.pads, strict=True)
    return windows, [old if old == new else min(old, new) for old, new in pairs]


@lowers("pool", "onnx.MaxPool")
def max_pool(x: Value, *, storage_order: int = 0, outputs: int, **attrs: Any) -> list[Value]:
    windows, _ = pool_windows(x, **attrs)
    y = emit("max_pool", x, window=windows.window, **windows.attrs)
    return [y] if outputs == 1 else [y, _max_indices(x, y, windows, storage_order)]


def _max_indices(x: Value, y: Value, windows: Windows, column_major: int) -> Value:
    def seen(source: Value, fill: Any) -> Any:
        padded = emit("pad", source, pads=((0, 0), (0, 0), *windows.pads), value=fill)
        return emit("gather", build.reshape(padded, (*x.shape[:2], product(padded.shape[2:]))), cells, axis=2)

    cells, index = windows.cells(), emit("iota", size=x.size)
    if column_major:
        index = build.reshape(index, (*x.shape[:2], *x.shape[:1:-1]))
        index = build.transpose(index, (0, 1, *range(x.rank - 1, 1, -1)))
    sources = seen(build.reshape(index, x.shape), -1)
    wins = emit("equal", seen(x, lowest_value(x.dtype)), build.reshape(y, (*sources.shape[:3], 1))) & (
        sources >= 0
    )
    first = emit("argmax", build.cast(wins, np.uint8), axis=3, keepdims=True)
    return build.reshape(emit("gather_elements", sources, first, axis=3), y.shape)


@lowers("pool", "onnx.AveragePool")
def average_pool(x: Value, *, count_include_pad: int = 0, **attrs: Any) -> Any:
    windows, asked = pool_windows(x, **attrs)
    if count_include_pad and asked != windows.pads and max(windows.dilations) > 1:
        raise UnsupportedError(
            "with dilations and count_include_pad, ONNX and ONNX Runtime disagree on whether the cells that "
            "ceil_mode adds are counted. Export the pool with explicit pads instead of ceil_mode"
        )
    counted = asked if count_include_pad and any(pair != (0, 0) for pair in asked) else None
    return emit("avg_pool", x, window=windows.window, counted_pads=counted, **windows.attrs)


@lowers("pool", "onnx.LpPool")
def lp_pool(x: Value, *, p: int = 2, **attrs: Any) -> Any:
    windows, _ = pool_windows(x, **attrs)
    powers = emit("pow", emit("abs", widened(x)), p)
    mean = emit("avg_pool", powers, window=windows.window, counted_pads=windows.pads, **windows.attrs)
    return build.cast(emit("pow", mean * product(windows.window), 1 / p), x.dtype)


@lowers("pool", "onnx.GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return reduce("mean", x, range(2, x.rank))


lowers("pool", "onnx.GlobalMaxPool")(lambda x: reduce("max", x, range(2, x.rank)))


@lowers("pool", "onnx.GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Any:
    total = reduce("sum", emit("pow", emit("abs", widened(x)), p), range(2, x.rank))
    return build.cast(emit("pow", total, 1 / p), x.dtype)


@lowers("pool", "onnx.MaxUnpool")
def max_unpool(
    x: Value, indices: Value, output_shape: Value | None = None, *, kernel_shape: Ints, **attrs: Any
) -> Value:
    if output_shape is None:
        windows = Windows(x.shape[2:], tuple(kernel_shape), **attrs)
        axes = zip(windows.space, windows.strides, kernel_shape, windows.pads, strict=True)
        shape = [*x.shape[:2], *((size - 1) * stride + width - sum(pad) for size, stride, width, pad in axes)]
    else:
        with if_late((*x.shape[:2], *[None] * (x.rank - 2))):
            shape = ints(output_shape)
    flat = [build.reshape(value, (x.size,)) for value in (never_negative(indices), x)]
    return build.reshape(
        emit("scatter_elements", build.full((product(shape),), 0, x.dtype), *flat, axis=0), shape
    )


@lowers("movement", "onnx.Col2Im")
def col2im(x: Value, image_shape: Value, block_shape: Value, **attrs: Any) -> Any:
    """Adding each column into its window is a transposed convolution with a filter that picks one cell."""
    require_rank(x, "the input", 3, 3)
    with if_late((x.shape[0], *[None] * (1 + image_shape.shape[0]))):
        windows = Windows(tuple(ints(image_shape)), tuple(fixed(block_shape)), **attrs)
    cells = math.prod(fixed(block_shape))
    channels = x.shape[1] // cells
    columns = build.reshape(x, (x.shape[0] * channels, cells, *windows.counts))
    picks = build.reshape(emit("equal", positions(cells, -2), positions(cells)), (cells, 1, *windows.window))
    axes = zip(windows.space, windows.counts, windows.strides, windows.reaches, windows.pads, strict=True)
    windows.pads = [
        (pad[0], (n - 1) * stride + reach - pad[0] - size) for size, n, stride, reach, pad in axes
    ]
    image = emit("conv_transpose", columns, build.cast(picks, x.dtype), **windows.attrs)
    return build.reshape(image, (x.shape[0], channels, *windows.space))
