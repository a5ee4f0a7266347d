"""Three methods for a conv, and the rule that chooses among them. `direct` is the op's own element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nnkit.backends.fusion import Start
from nnkit.backends.fusion.group import axes_of, shape_of
from nnkit.backends.schedules import winograd
from nnkit.backends.schedules.target import Target
from nnkit.ir import Node
from nnkit.loops import At, Expr, Operand, stored
from nnkit.loops.values import F32
from nnkit.ops.elements import ELEMENTS, Place
from nnkit.ops.windows import join_layout, split_filter, split_layout, window_axes, window_cell
from nnkit.shapes import product

METHODS = ("direct", "gemm", "winograd")

# Below these, Winograd's transforms and its larger filter cost more than it saves.
_WINOGRAD_CHANNELS, _WINOGRAD_CELLS = 32, 100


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
    made, taken, window = split_filter(node.inputs[1].shape, node.attrs["layout"])
    if window != (3, 3):
        return f"it needs a 3x3 window, not {'x'.join(map(str, window))}"
    for role in ("strides", "dilations"):
        if tuple(node.attrs[role]) != (1, 1):
            return f"it needs {role} of 1, not {node.attrs[role]}"
    if node.attrs["groups"] != 1:
        return f"it needs one group, not {node.attrs['groups']}"
    if not node.inputs[1].is_constant:
        return "it needs a constant filter"
    if node.output.dtype != F32:
        return "it needs float32"
    sides = split_layout(shape_of(node.output), node.attrs["layout"])[2]
    if min(made, taken) < 2 or any(side in (0, 1, 2) for side in sides):
        return "it needs 2 channels or more, and a result of 3x3 cells or more"
    return "it may turn an infinity into NaN, so it needs exact=False" if exact else None


def start(method: str, node: Node, operands: Sequence[Operand], target: Target) -> Start | None:
    """The method's own formula, if it has one. A window of one cell is a row of a matrix already."""
    window = split_filter(operands[1].shape, node.attrs["layout"])[2]
    if method == "winograd":
        return winograd.start(node, operands, target, is_checked=False)
    return _by_rows(node, *operands) if method == "gemm" and product(window) != 1 else None


def _by_rows(node: Node, x: Operand, w: Operand, *bias: Operand) -> Start:
    """Each window is copied to a row, which the conv then reads as an image that its filter just covers."""
    layout, shape = node.attrs["layout"], shape_of(node.output)
    at, window = Place(axes_of(node, shape), shape), split_filter(w.shape, layout)[2]
    batch, channels, _ = split_layout(x.shape, layout)
    axes = {f"{name}_in": size for name, size in window_axes(window).items()} | {"c_in": channels}
    rows = stored("rows", axes, lambda *cell: window_cell(x, at, cell[-1], cell[:-1], **node.attrs))

    def read(place: At) -> Expr:
        _, channel, cell = split_layout(place, layout)
        return rows(*cell, channel)

    rank, image = len(window), Operand(x.dtype, join_layout(batch, channels, window, layout), read)
    in_place = {"strides": (0,) * rank, "pads": ((0, 0),) * rank, "dilations": (1,) * rank}
    return Start(at, at, ELEMENTS["conv"].formula(at, image, w, *bias, **{**node.attrs, **in_place}))
