"""Convolution by three methods, the rule that chooses among them, and transposed convolution."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnkit.backends.opencl.elementwise import ACTIVATIONS, apply, copy, reshape
from nnkit.backends.opencl.matmul import multiply, pack, pack_array, packed_shape
from nnkit.backends.opencl.movement import Pads, overlap
from nnkit.backends.opencl.recipe import Recipe, factory, source
from nnkit.backends.opencl.view import View
from nnkit.backends.opencl.windows import channels_last, padded, patches, slide
from nnkit.ir import Array, Node
from nnkit.ops.windows import FIRST, LAST, filter_perm, split_filter, split_layout
from nnkit.shapes import product

METHODS = ("direct", "gemm", "winograd")

# Below these, Winograd's transforms and its four times larger filter cost more than it saves.
_WINOGRAD_CHANNELS, _WINOGRAD_CELLS = 32, 100

_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
"""Winograd F(4x4, 3x3) turns a filter g into G g Gt."""


@dataclass(frozen=True)
class Method:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"method {self.name}: {self.reason}"


def choose_method(node: Node, hint: str | None, exact: bool) -> Method:
    """The hinted method if it is valid, else the first of the default rule that fits."""
    obstacle = _why_not_winograd(node, exact)
    if hint and not (hint == "winograd" and obstacle):
        return Method(hint, "as hinted")
    made, per_group, window = split_filter(node.inputs[1].shape, node.attrs["layout"])
    cells = product(split_layout(node.output.shape, node.attrs["layout"])[2])
    is_large = not isinstance(cells, int) or cells >= _WINOGRAD_CELLS
    if per_group == 1 and node.attrs["groups"] > 1:
        name, case = "direct", "a depthwise conv"
    elif product(window) == 1:
        name, case = "gemm", "a window of one cell"
    elif not obstacle and min(made, per_group) >= _WINOGRAD_CHANNELS and is_large:
        name, case = "winograd", f"a 3x3 conv with many channels and {_WINOGRAD_CELLS} output cells or more"
    else:
        name, case = "direct", "a conv that neither gemm nor winograd would speed up"
    refused = f" (winograd was hinted, but {obstacle})" if hint else ""
    return Method(name, f"the default for {case}{refused}")


def _why_not_winograd(node: Node, exact: bool) -> str | None:
    window = split_filter(node.inputs[1].shape, node.attrs["layout"])[2]
    if window != (3, 3):
        return f"it needs a 3x3 window, not {'x'.join(map(str, window))}"
    for role in ("strides", "dilations"):
        if tuple(node.attrs[role]) != (1, 1):
            return f"it needs {role} of 1, not {node.attrs[role]}"
    if node.attrs["groups"] != 1:
        return f"it needs one group, not {node.attrs['groups']}"
    if not node.inputs[1].is_constant:
        return "it needs a constant filter"
    return "it spreads NaNs and outliers over a tile, so it needs exact=False" if exact else None


def _filter_last(w: Any, layout: str) -> Any:
    return w.transpose(filter_perm(w.ndim, LAST)) if layout == FIRST else w


def _by_group(recipe: Recipe, x: View, groups: int) -> View:
    """[..., channels] as [groups, ..., channels of one group]."""
    x = reshape(recipe, x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    return x.transpose([x.ndim - 2, *range(x.ndim - 2), x.ndim - 1])


@factory("conv")
def _conv(
    recipe: Recipe, y: View, x: View, w: View, b: View | None = None, *, strides: Any, pads: Pads,
    dilations: Any, groups: int, layout: str, activation: str | None,
) -> None:  # fmt: skip
    """`direct` reads each window where it lies. `gemm` first copies the windows into rows of a matrix."""
    y, x = channels_last(y, layout), channels_last(x, layout)
    if recipe.conv_method == "winograd":
        _winograd(recipe, y, x, w, b, pads, layout, activation)
        return
    made, per_group, window = split_filter(w.shape, layout)
    is_depthwise = per_group == 1 and groups > 1 and recipe.conv_method == "direct"
    if any(map(any, pads)) or (layout == FIRST and not is_depthwise):
        x = padded(recipe, x, pads, 0, layout if is_depthwise else LAST)
    seen = _by_group(recipe, patches(x, y.shape[1:-1], window, strides, dilations), groups)
    y, b = _by_group(recipe, y, groups), b and _by_group(recipe, b, groups)
    if is_depthwise:
        _depthwise(recipe, y, seen, _by_group(recipe, _filter_last(w, layout), groups), b, activation)
        return
    depth = per_group * math.prod(window)
    if recipe.conv_method == "gemm":
        seen = reshape(recipe, seen, (*y.shape[:-1], depth))

    def as_matrices(w: Any, reshape: Any) -> Any:
        return reshape(_filter_last(w, layout), (depth, groups, made // groups)).transpose((1, 0, 2))

    multiply(
        recipe, y, seen, pack(recipe, w, f"{layout} filter, groups={groups},", as_matrices), b, activation
    )


def _depthwise(recipe: Recipe, y: View, seen: View, w: View, b: View | None, activation: str | None) -> None:
    """Each operand has the groups as its first axis. A group reads one channel, and may write several."""
    cells = range(1, y.ndim - 1)
    y = y.transpose([*cells, 0, y.ndim - 1])
    seen = seen.transpose([*cells, 0, seen.ndim - 1, *range(y.ndim - 1, seen.ndim - 1)])
    w = w.transpose([0, w.ndim - 1, *range(1, w.ndim - 2)])
    slide(recipe, "weighted", y, seen.broadcast(y.shape + w.shape[2:]), w, b, activation)


def _winograd(
    recipe: Recipe, y: View, x: View, w: View, b: View | None, pads: Pads, layout: str, activation: str | None
) -> None:
    """Each tile of 4x4 results takes 36 products per pair of channels, where the other methods take 144."""

    def transformed(filters: Array) -> Array:
        spread = np.tensordot(np.kron(_G, _G).reshape(36, 3, 3), _filter_last(filters, layout))
        return pack_array(spread.astype(np.float32))

    taken, made = x.shape[-1], y.shape[-1]
    filters = recipe.arranged(w, f"{layout} Winograd filter", transformed, packed_shape((36, taken, made)))
    grid = math.ceil(y.shape[2] / 4), math.ceil(y.shape[1] / 4), y.shape[0]
    cells, products = (recipe.temporary((36, math.prod(grid), channels)) for channels in (taken, made))
    before = pads[0][0], pads[1][0]
    recipe.launch(
        source("winograd_input"), grid, cells, cells.strides[0], x, *x.shape[1:], *x.strides, *before
    )
    multiply(recipe, products, cells, filters)
    bias = (b or recipe.constant(0)).broadcast([made])
    kernel = source("winograd_output", activation=ACTIVATIONS[activation])
    recipe.launch(
        kernel, grid, products, products.strides[0], y, *y.shape[1:], *y.strides, bias, *bias.strides
    )


@factory("conv_transpose")
def _conv_transpose(
    recipe: Recipe, y: View, x: View, w: View, b: View | None = None, *, strides: Any, pads: Pads,
    dilations: Any, groups: int, layout: str, activation: str | None,
) -> None:  # fmt: skip
    """One product gives what each cell of the window adds to the result, and those are summed in turn."""
    y, x = channels_last(y, layout), channels_last(x, layout)
    taken, per_group, window = split_filter(w.shape, layout)
    width = math.prod(window) * per_group

    def as_matrices(w: Any, reshape: Any) -> Any:
        return reshape(_filter_last(w, layout), (width, groups, taken // groups)).transpose((1, 2, 0))

    parts = recipe.temporary((groups, *x.shape[:-1], width))
    filters = pack(recipe, w, f"{layout} transposed filter, groups={groups},", as_matrices)
    multiply(recipe, parts, _by_group(recipe, x, groups), filters)

    pads = ((0, 0), *pads, (0, 0))
    whole = recipe.temporary([size + sum(pad) for size, pad in zip(y.shape, pads, strict=True)])
    copy(recipe, whole, recipe.constant(0))
    places = _by_group(recipe, patches(whole, x.shape[1:-1], window, strides, dilations), groups)
    parts = reshape(recipe, parts, places.shape)
    for cell in itertools.product(*map(range, window)):
        place, part = places, parts
        for axis, index in enumerate(cell, x.ndim):
            place, part = (view.sliced(axis, slice(index, index + 1)) for view in (place, part))
        apply(recipe, place, "a + b", place, part)

    bias = b or recipe.constant(0)
    inside, whole = overlap(y, whole, pads)
    if inside.size < y.size:
        copy(recipe, y, bias)
    apply(recipe, inside, "a + b", whole, bias)
    if activation:
        apply(recipe, y, ACTIVATIONS[activation], y)
