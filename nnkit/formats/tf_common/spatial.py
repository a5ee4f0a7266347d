"""What works on the spatial axes of images: padding rules, resizes, and moves between space and other axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.tf_common.dialect import lowers, numbers
from nnkit.formats.tf_common.movement import pairs, zero_of
from nnkit.ir import Late, Value, emit
from nnkit.ops import build, partial_sizes
from nnkit.ops.define import require_choice, require_rank
from nnkit.ops.windows import FIRST, LAST, data_perm
from nnkit.shapes import Pads, Shape, Size, equal, product, require, require_at_least, same_pads

LONGEST_TABLE = 2**16  # of the cells of one axis that a resize spells out

movement = functools.partial(lowers, "movement")


def window_pads(padding: str, space: Shape, window: Shape, strides: Any, dilations: Any) -> Pads:
    require_choice(padding, "the padding", ("SAME", "VALID"))
    for step in (*strides, *dilations):
        require_at_least(step, 1, "strides and dilations must be at least 1")
    return same_pads(space, window, strides, dilations) if padding == "SAME" else ((0, 0),) * len(window)


def transposed_pads(
    pads: Pads, space: Shape, target: Shape, window: Shape, strides: Any, dilations: Any
) -> Pads:
    """The crops that take a transposed conv to `target`, from the `pads` of the conv that it undoes."""
    axes = zip(pads, space, target, window, strides, dilations, strict=True)
    return tuple(
        (before, (size - 1) * stride + (width - 1) * gap + 1 - before - wanted)
        for (before, _), size, wanted, width, stride, gap in axes
    )


def resized_space(x: Value, size: Value) -> list[Size]:
    require_rank(x, "an image", 4, 4)
    sizes = partial_sizes(size)
    if None in sizes:
        raise Late((x.shape[0], *sizes, x.shape[3]))
    return sizes


@lowers("resize", "tf.ResizeBilinear tflite.RESIZE_BILINEAR")
def resize_bilinear(
    x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Any:
    coordinates = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    sizes = resized_space(x, size)
    return emit(
        "resize", build.cast(x, np.float32), axes=(1, 2), sizes=sizes, mode="linear", coordinates=coordinates
    )


@lowers("resize", "tf.ResizeNearestNeighbor tflite.RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(
    x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Any:
    """TensorFlow finds the cells in float32, which at some sizes are not those of exact arithmetic."""

    def cells(old: int, new: int, real: Any) -> Any:
        scale = real(old - 1) / real(new - 1) if align_corners and new > 1 else real(old) / real(new)
        at = np.round(((np.arange(new, dtype=real) + real(half_pixel_centers / 2)) * scale).astype(float), 9)
        return np.minimum(np.floor(at + align_corners / 2), old - 1).astype(np.int32)

    sizes = resized_space(x, size)
    axes = list(zip(x.shape[1:3], sizes, strict=True))
    if all(type(n) is int and 0 < n <= LONGEST_TABLE for ends in axes for n in ends):
        tables = [cells(*ends, np.float32) for ends in axes]
        if any((table != cells(*ends, float)).any() for table, ends in zip(tables, axes, strict=True)):
            return emit("gather", emit("gather", x, tables[0], axis=1), tables[1], axis=2)
    coordinates = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    rounding = "floor" if coordinates == "asymmetric" else "round_prefer_ceil"
    return emit("resize", x, axes=(1, 2), sizes=sizes, coordinates=coordinates, rounding=rounding)


def layout_of(data_format: str) -> str:
    require_choice(data_format, "data_format", ("NHWC", "NCHW", "NDHWC", "NCDHW"))
    return FIRST if data_format.startswith("NC") else LAST


def _in_blocks(size: Size, block: int) -> Size:
    require_at_least(block, 1, "a block must hold at least one cell")
    require(
        "an axis must hold a whole number of blocks", equal(size % block, 0), got=f"{size} / {block} is not"
    )
    return size // block


def _shuffle(x: Value, pieces: Shape, perm: Sequence[int], shape: Shape) -> Value:
    return build.reshape(build.transpose(build.reshape(x, pieces), perm), shape)


def _relaid(x: Value, data_format: str, to: str) -> Value:
    return build.transpose(x, data_perm(x.rank, to)) if layout_of(data_format) == FIRST else x


@movement("tf.DepthToSpace tflite.DEPTH_TO_SPACE")
def depth_to_space(x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    x, b = _relaid(x, data_format, LAST), block_size
    n, h, w, c = *x.shape[:3], _in_blocks(x.shape[3], b * b)
    return _relaid(
        _shuffle(x, (n, h, w, b, b, c), (0, 1, 3, 2, 4, 5), (n, h * b, w * b, c)), data_format, FIRST
    )


@movement("tf.SpaceToDepth tflite.SPACE_TO_DEPTH")
def space_to_depth(x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    x, b = _relaid(x, data_format, LAST), block_size
    n, h, w, c = x.shape[0], _in_blocks(x.shape[1], b), _in_blocks(x.shape[2], b), x.shape[3]
    return _relaid(
        _shuffle(x, (n, h, b, w, b, c), (0, 1, 3, 2, 4, 5), (n, h, w, b * b * c)), data_format, FIRST
    )


def _around_blocks(x: Value, amounts: Pads) -> Pads:
    if x.rank <= len(amounts):
        raise ShapeError(f"{len(amounts)} blocked axes and a batch do not fit a tensor of rank {x.rank}")
    return ((0, 0), *amounts, *[(0, 0)] * (x.rank - 1 - len(amounts)))


@movement("tf.SpaceToBatchND tflite.SPACE_TO_BATCH_ND")
def space_to_batch(x: Value, block_shape: Value, amounts: Value) -> Value:
    blocks = numbers(block_shape)
    x, m = emit("pad", x, pads=_around_blocks(x, tuple(pairs(amounts))), value=zero_of(x)), len(blocks)
    counts, rest = list(map(_in_blocks, x.shape[1:], blocks)), x.shape[m + 1 :]
    pieces = (
        x.shape[0],
        *(size for pair in zip(counts, blocks, strict=True) for size in pair),
        product(rest),
    )
    perm = (*range(2, 2 * m + 1, 2), 0, *range(1, 2 * m + 2, 2))
    return _shuffle(x, pieces, perm, (x.shape[0] * product(blocks), *counts, *rest))


@movement("tf.BatchToSpaceND tflite.BATCH_TO_SPACE_ND")
def batch_to_space(x: Value, block_shape: Value, crops: Value) -> Any:
    blocks, cuts = numbers(block_shape), _around_blocks(x, tuple((-a, -b) for a, b in pairs(crops)))
    m, batch = len(blocks), _in_blocks(x.shape[0], int(np.prod(blocks)))
    counts, rest = x.shape[1 : m + 1], x.shape[m + 1 :]
    perm = (m, *(axis for i in range(m) for axis in (m + 1 + i, i)), 2 * m + 1)
    shape = (batch, *(count * block for count, block in zip(counts, blocks, strict=True)), *rest)
    return emit("pad", _shuffle(x, (*blocks, batch, *counts, product(rest)), perm, shape), pads=cuts)
