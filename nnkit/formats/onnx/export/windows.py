"""Convolutions and pools. ONNX knows only channels first, and only numbers as pads."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.errors import UnsupportedError
from nnkit.formats.onnx.export.writer import Writer, exports
from nnkit.formats.onnx.ops.windows import Windows
from nnkit.ir import DTYPES, Node, Value, emit, is_integer, leaves
from nnkit.ops.build import concat, full, move_axis, reshape, slice_axis, transpose, unsqueeze
from nnkit.ops.reductions import lowest_value
from nnkit.ops.windows import FIRST, LAST, data_perm, filter_perm
from nnkit.shapes import Dim, Pads, same_pads, same_shape

_NO_PAD = ((0, 0), (0, 0))  # for batch and channels


@exports("conv", "conv_transpose", "max_pool", "avg_pool")
def _channels_last(w: Writer, node: Node) -> Any:
    if node.attrs["layout"] == FIRST:
        return None
    x, *rest = node.inputs
    if rest:
        rest[0] = transpose(rest[0], filter_perm(x.rank, FIRST))
    y = node.replace(transpose(x, data_perm(x.rank, FIRST)), *rest, layout=FIRST)
    return transpose(y, data_perm(x.rank, LAST))


def _are_plain(pads: Pads) -> bool:
    return all(isinstance(amount, int) and amount >= 0 for amount in leaves(pads))


def _flat(pads: Pads) -> tuple[Any, ...] | None:
    return tuple(pair[side] for side in (0, 1) for pair in pads) if any(leaves(pads)) else None


def _steps(node: Node) -> dict[str, Any]:
    return {key: node.attrs[key] for key in ("strides", "dilations") if set(node.attrs[key]) != {1}}


def _auto_pad(node: Node, window: Any) -> str | None:
    """The name of pads that keep `ceil(size / stride)` windows, where runtimes agree on what it means."""
    space, strides, dilations = node.inputs[0].shape[2:], node.attrs["strides"], node.attrs["dilations"]
    if set(dilations) != {1} or any(size < stride for size, stride in zip(window, strides, strict=True)):
        return None
    for name, odd_first in (("SAME_UPPER", False), ("SAME_LOWER", True)):
        wanted = same_pads(space, window, strides, dilations, odd_first)
        if same_shape(list(leaves(wanted)), list(leaves(node.attrs["pads"]))):
            return name
    return None


def _padded_first(node: Node, fill: Any, **attrs: Any) -> Any:
    """The node without pads, behind a pad op."""
    x, *rest = node.inputs
    x = emit("pad", x, pads=(*_NO_PAD, *node.attrs["pads"]), value=fill)
    return node.replace(x, *rest, pads=((0, 0),) * (x.rank - 2), **attrs)


def _taps(node: Node, window: Any) -> list[Value]:
    """For each cell of the window, the input cells that it sweeps."""
    x = emit("pad", node.inputs[0], pads=(*_NO_PAD, *node.attrs["pads"]))
    strides, dilations, taps = node.attrs["strides"], node.attrs["dilations"], []
    for cell in itertools.product(*map(range, window)):
        starts = [i * gap for i, gap in zip(cell, dilations, strict=True)]
        stops = [(i + 1 - k) * gap or None for i, k, gap in zip(cell, window, dilations, strict=True)]
        taps.append(emit("slice", x, axes=range(2, x.rank), starts=starts, stops=stops, steps=strides))
    return taps


def with_bias(y: Value, bias: Sequence[Value]) -> Value:
    return y + unsqueeze(bias[0], *range(1, y.rank - 1)) if bias else y


@exports("conv")
def _conv(w: Writer, node: Node) -> Any:
    x, filter_ = node.inputs[:2]
    window = filter_.shape[2:] if Dim not in map(type, filter_.shape[2:]) else None
    if window and x.dtype not in (DTYPES["f16"], DTYPES["f32"]):
        return _conv_as_matmul(node, window)
    if is_integer(x.dtype):
        return None
    attrs = window_attrs(node, window)
    return _padded_first(node, 0) if attrs is None else w.add("Conv", *node.inputs, **attrs)


def window_attrs(node: Node, window: Any) -> dict[str, Any] | None:
    """A conv's attributes in ONNX's terms, or None if its pads have no such spelling."""
    pads, groups = node.attrs["pads"], node.attrs["groups"]
    attrs = {**_steps(node), "group": groups if groups > 1 else None, "kernel_shape": window}
    if _are_plain(pads):
        return {**attrs, "pads": _flat(pads)}
    auto_pad = window and _auto_pad(node, window)
    return {**attrs, "auto_pad": auto_pad} if auto_pad else None


def _conv_as_matmul(node: Node, window: Any) -> Value:
    """Exact in the dtypes that Conv lacks."""
    (_, filter_, *bias), groups = node.inputs, node.attrs["groups"]
    batch, made, *space = node.output.shape
    depth = filter_.shape[1] * math.prod(window)
    columns = concat([unsqueeze(tap, 2) for tap in _taps(node, window)], 2)
    columns = reshape(columns, (batch, groups, depth, math.prod(space)))
    y = reshape(filter_, (groups, made // groups, depth)) @ columns
    return with_bias(reshape(y, node.output.shape), bias)


@exports("conv_transpose")
def _conv_transpose_of_integers(w: Writer, node: Node) -> Any:
    """ConvTranspose takes only floats. This is a conv of the spread-out input, with the filter flipped."""
    (x, filter_, *bias), groups = node.inputs, node.attrs["groups"]
    if not is_integer(x.dtype):
        return None
    taken, made, *window = filter_.shape
    filter_ = move_axis(reshape(filter_, (groups, taken // groups, made, *window)), 2, 1)
    filter_, pads = reshape(filter_, (groups * made, taken // groups, *window)), []
    steps = zip(window, *map(node.attrs.__getitem__, ("strides", "dilations", "pads")), strict=True)
    for axis, (width, stride, dilation, (before, after)) in enumerate(steps, 2):
        gaps = [(0, stride - 1 if other == axis + 1 else 0) for other in range(x.rank + 1)]
        spread = emit("pad", unsqueeze(x, axis + 1), pads=gaps)
        x = reshape(spread, (*x.shape[:axis], x.shape[axis] * stride, *x.shape[axis + 1 :]))
        filter_, reach = slice_axis(filter_, axis, step=-1), (width - 1) * dilation
        pads.append((reach - before, reach - after - (stride - 1)))
    attrs = {"strides": (1,) * len(window), "dilations": node.attrs["dilations"], "groups": groups}
    return emit("conv", x, filter_, *bias, pads=pads, **attrs)


@exports("conv_transpose")
def _conv_transpose(w: Writer, node: Node) -> Any:
    (x, filter_, *bias), pads, strides = node.inputs, node.attrs["pads"], node.attrs["strides"]
    if all(isinstance(amount, int) for amount in leaves(pads)):
        crops = tuple((before, max(after, 0)) for before, after in pads)
        extra = tuple(max(-after, 0) for _, after in pads)
        if _are_plain(crops) and all(n < stride for n, stride in zip(extra, strides, strict=True)):
            attrs = {"pads": _flat(crops), "output_padding": extra if any(extra) else None}
            return w.add("ConvTranspose", *node.inputs, group=node.attrs["groups"], **attrs, **_steps(node))
    y = node.replace(x, filter_, pads=((0, 0),) * len(pads))
    return with_bias(emit("pad", y, pads=(*_NO_PAD, *((-before, -after) for before, after in pads))), bias)


@exports("max_pool", "avg_pool")
def _pool(w: Writer, node: Node) -> Any:
    (x,), window, pads = node.inputs, node.attrs["window"], node.attrs["pads"]
    if Dim in map(type, window):
        raise UnsupportedError("the window must have a fixed size; fix it with g.bind(...)")
    if node.op == "max_pool":
        if (attrs := _pool_attrs(node)) is None:
            return _padded_first(node, lowest_value(x.dtype))
        return w.add("MaxPool", x, **attrs)
    native = x.dtype != np.float64 and (w.opset >= 19 or "dilations" not in _steps(node))
    if native and (attrs := _pool_attrs(node)) is not None:
        return w.add("AveragePool", x, **attrs)
    counted = node.attrs["counted_pads"] or ((0, 0),) * len(pads)
    if counted == pads:
        if native:
            return _padded_first(node, 0, counted_pads=None)
        return functools.reduce(Value.__add__, _taps(node, window)) / math.prod(window)
    # The mean over whole windows, divided by the share of each window that counts.
    cells = full(
        (1, 1, *(size + sum(pair) for size, pair in zip(x.shape[2:], counted, strict=True))), 1, x.dtype
    )
    rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(pads, counted, strict=True))
    return node.replace(counted_pads=pads) / node.replace(cells, pads=rest, counted_pads=rest)


def _pool_attrs(node: Node) -> dict[str, Any] | None:
    """A pool's attributes in ONNX's terms, or None if its pads have no such spelling."""
    window, pads, counted = node.attrs["window"], node.attrs["pads"], node.attrs.get("counted_pads")
    counted = counted if counted and any(amount != 0 for amount in leaves(counted)) else None
    attrs = {**_steps(node), "kernel_shape": window, "count_include_pad": 1 if counted else None}

    def fit(pads: Any) -> bool:
        return _are_plain(pads) and all(max(pair) < size for pair, size in zip(pads, window, strict=True))

    if counted in (None, pads):
        if fit(pads):
            return {**attrs, "pads": _flat(pads)}
        if auto_pad := _auto_pad(node, window):
            return {**attrs, "auto_pad": auto_pad}
    if counted and fit(counted):  # the rest of the padding may be what `ceil_mode` adds
        windows = Windows(
            node.inputs[0].shape[2:], window, node.attrs["strides"], node.attrs["dilations"], _flat(counted)
        )
        windows.round_up()
        if tuple(windows.pads) == pads:
            return {**attrs, "pads": _flat(counted), "ceil_mode": 1}
    return None
