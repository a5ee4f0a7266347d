"""The ops that only TensorFlow has, or spells in its own way."""

from __future__ import annotations

import functools
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnkit.errors import ShapeError, UnsupportedError
from nnkit.formats.checks import after, checked
from nnkit.formats.dialects import Lowering, lowers
from nnkit.formats.tensorflow.dialect import number, require_lowerable
from nnkit.formats.tensorflow.shared_ops import arithmetic, movement
from nnkit.formats.tensorflow.shared_ops.control import inline
from nnkit.formats.tensorflow.shared_ops.spatial import layout_of, transposed_pads, window_pads
from nnkit.ir import Graph, Late, Node, Value, current_builder, emit, find_op, is_float
from nnkit.ops import build, static
from nnkit.ops.define import require_rank
from nnkit.ops.windows import FIRST, LAST, filter_perm, join_layout, split_layout
from nnkit.shapes import Pads, Shape, broadcast_shapes, require_equal


def lower_node(lowering: Lowering, node: Node) -> Any:
    """Any op may count its operands in `N`. The reader keeps their dtypes only as an empty list."""
    require_lowerable(lowering, node, "N", "T", "Tin", "Tout")
    return lowering.call(node, out=node.output)


lowers("movement", "tf.Identity tf.IdentityN tf.Snapshot")(lambda *values: values)
lowers("movement", "tf.PreventGradient", ignores="message")(lambda x: x)
lowers("movement", "tf.PlaceholderWithDefault", ignores="dtype shape")(lambda x: x)
lowers("movement", "tf.StopGradient")(lambda x: emit("stop_gradient", x) if is_float(x.dtype) else x)
lowers("movement", "tf.ConcatV2")(lambda *operands: build.concat(operands[:-1], number(operands[-1])))
lowers("movement", "tf.Concat")(lambda axis, *parts: build.concat(parts, number(axis)))


# The reader has found which way the data goes. A Merge that only a run can settle became an If.
lowers("control", "tf.Switch", any_rank=True)(lambda x, predicate: (x, x))
lowers("control", "tf.Merge", any_rank=True)(lambda x, *, index: (x, build.constant(index, np.int32)))


@lowers("control", "tf.Assert", any_rank=True)
def assertion(condition: Value, *, message: str) -> Any:
    return checked(build.constant(True), condition, f"the model's assertion failed. {message}".strip())


@lowers("control", "tf.CheckNumerics tf.CheckNumericsV2", any_rank=True)
def check_numerics(x: Value, *, message: str = "") -> Any:
    cause = f"the model's CheckNumerics found NaN or infinity. {message}".strip()
    passed = checked(build.constant(True), emit("abs", x) < np.inf, cause)
    return after(x, passed), passed


@lowers("control", "tf.named_results", any_rank=True)
def named_results(*results: Value, names: Sequence[str]) -> Sequence[Value]:
    """A function picks results by their names, and only TensorFlow knows the order of a custom op's."""
    source = current_builder().producer(results[0])
    if source and not find_op(source.op):
        raise Late(*(result.shape for result in results))
    if len(names) > 1 or (source and len(source.outputs) > len(results)):
        raise UnsupportedError(
            f"it reads {' and '.join(map(repr, names))} from a custom op with several results, and the file "
            "does not give their order. Freeze the model so that the op is outside any function"
        )
    return results


@lowers("movement", "tf.EnsureShape")
def ensure_shape(x: Value, *, shape: Sequence[int] | None = None) -> Value:
    if shape is not None:
        require_rank(x, "the input", len(shape), len(shape))
        for size, wanted in zip(x.shape, shape, strict=True):
            require_equal(
                size, size if wanted < 0 else wanted, "the input must have the shape that is ensured"
            )
    return x


@lowers("movement", "tf.Split")
def split(axis: Value, x: Value, *, num_split: int) -> Any:
    return movement.split_evenly(axis, x, num_split)


@lowers(
    "control",
    "tf.PartitionedCall tf.StatefulPartitionedCall",
    ignores="config config_proto executor_type",
    any_rank=True,
)
def partitioned_call(*arguments: Value, f: Graph) -> list[Value]:
    return inline(f, arguments)


@lowers("matmul", "tf.MatMul", ignores="grad_a grad_b")
def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    require_rank(a, "the left matrix", 2, 2)
    require_rank(b, "the right matrix", 2, 2)
    return arithmetic.batch_matmul(a, b, adj_x=transpose_a, adj_y=transpose_b)


@lowers("matmul", "tf.Einsum")
def einsum(*operands: Value, equation: str) -> Any:
    """The core has no ellipsis, so its axes are broadcast and get letters of their own."""
    given, _, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [
        x.shape[term.index("...") :][: x.rank - len(term) + 3] if "..." in term else ()
        for term, x in zip(terms, operands, strict=True)
    ]
    common = broadcast_shapes(*hidden)
    letters = "".join(letter for letter in string.ascii_uppercase if letter not in equation)[: len(common)]
    stretched, spelled = [], []
    for term, x, own in zip(terms, operands, hidden, strict=True):
        at, skipped = max(term.find("..."), 0), len(common) - len(own)
        stretched.append(build.broadcast(x, (*x.shape[:at], *common[skipped:], *x.shape[at + len(own) :])))
        spelled.append(term.replace("...", letters[skipped:]))
    return emit("einsum", *stretched, equation=f"{','.join(spelled)}->{result.replace('...', letters)}")


@lowers("elementwise", "tf.BiasAdd")
def bias_add(x: Value, bias: Value, *, data_format: str = "NHWC") -> Any:
    require_rank(bias, "the bias", 1, 1)
    axis = 1 if layout_of(data_format) == FIRST else x.rank - 1
    require_equal(x.shape[axis], bias.shape[0], "the bias must hold one value per channel")
    return x + build.unsqueeze(bias, *range(1, x.rank - axis))


@lowers(
    "norm", "tf.FusedBatchNorm tf.FusedBatchNormV2 tf.FusedBatchNormV3", ignores="U exponential_avg_factor"
)
def fused_batch_norm(
    x: Value, scale: Value, offset: Value, mean: Value, variance: Value, *, epsilon: float = 1e-4,
    data_format: str = "NHWC", is_training: bool = True,
) -> Any:  # fmt: skip
    """In training, the statistics are those of the batch, and only the first result can be read."""
    axis = 1 if layout_of(data_format) == FIRST else x.rank - 1
    wide = build.cast(x, scale.dtype)
    if is_training:
        others = [other for other in range(x.rank) if other != axis]
        deviation = wide - emit("reduce_mean", wide, axes=others, keepdims=True)
        mean, variance = (emit("reduce_mean", y, axes=others) for y in (wide, deviation * deviation))
    y = build.cast(
        emit("batch_norm", wide, scale, offset, mean, variance, axis=axis, epsilon=epsilon), x.dtype
    )
    return y if is_training else (y, mean, variance)


@lowers("norm", "tf.LRN")
def local_response(
    x: Value, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5
) -> Any:
    return arithmetic.local_response(x, depth_radius, bias, alpha, beta)


@lowers("quantization", "tf.FakeQuantWithMinMaxVars tf.FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False) -> Any:
    if not static(low).any() and not static(high).any():  # a range that training has not set yet
        return build.full(x.shape, 0, x.dtype)
    return arithmetic.fake_quantize(x, static(low), static(high), num_bits, narrow_range)


@lowers("quantization", "tf.FakeQuantWithMinMaxArgs")
def fake_quant_args(
    x: Value, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Any:
    return arithmetic.fake_quantize(x, min, max, num_bits, narrow_range)


def _spatial(entries: Sequence[Any], layout: str, neutral: Any = 1) -> tuple[Any, ...]:
    """TensorFlow lists strides and the like for every axis."""
    batch, channels, space = split_layout(entries, layout)
    if batch != neutral or channels != neutral:
        raise UnsupportedError(
            f"windows cannot move along the batch or the channels, as {list(entries)} asks"
        )
    return space


def _windows(
    shape: Shape, window: Shape, layout: str, strides: Any, dilations: Any, padding: str, explicit: Any
) -> dict[str, Any]:
    if len(shape) != len(window) + 2:
        raise ShapeError(f"the input must have rank {len(window) + 2}, but has rank {len(shape)}")
    strides, dilations = _spatial(strides, layout), _spatial(dilations or [1] * len(shape), layout)
    pads: Pads
    if padding == "EXPLICIT":
        pads = _spatial(list(zip(explicit[::2], explicit[1::2], strict=True)), layout, (0, 0))
    else:
        pads = window_pads(padding, split_layout(shape, layout)[2], window, strides, dilations)
    return {"strides": strides, "pads": pads, "dilations": dilations, "layout": layout}


def _filter(w: Value, layout: str) -> Value:
    """TensorFlow's filters have their channels last under either data format."""
    return w if layout == LAST else movement.transposed(w, filter_perm(w.rank, FIRST))


def _conv(
    is_depthwise: bool, x: Value, w: Value, *, strides: Sequence[int], padding: str,
    data_format: str = "NHWC", dilations: Sequence[int] = (), explicit_paddings: Sequence[int] = (),
) -> Any:  # fmt: skip
    layout = layout_of(data_format)
    attrs = _windows(x.shape, w.shape[:-2], layout, strides, dilations, padding, explicit_paddings)
    channels = split_layout(x.shape, layout)[1]
    if is_depthwise:
        groups, shape = w.shape[-2], (*w.shape[:-2], 1, w.shape[-2] * w.shape[-1])
        w = (
            build.constant(w.data.reshape(shape), name=f"{w}/grouped")
            if w.is_constant
            else build.reshape(w, shape)
        )
    else:
        groups = max(channels // w.shape[-2], 1) if type(channels) is int else 1
    return emit("conv", x, _filter(w, layout), groups=groups, **attrs)


lowers("conv", "tf.Conv2D tf.Conv3D", ignores="use_cudnn_on_gpu")(functools.partial(_conv, False))
lowers("conv", "tf.DepthwiseConv2dNative")(functools.partial(_conv, True))


@lowers("conv", "tf.Conv2DBackpropInput tf.Conv3DBackpropInputV2", ignores="use_cudnn_on_gpu")
def conv_transpose(
    sizes: Value, w: Value, x: Value, *, strides: Sequence[int], padding: str, data_format: str = "NHWC",
    dilations: Sequence[int] = (), explicit_paddings: Sequence[int] = (),
) -> Any:  # fmt: skip
    layout, window, shape = layout_of(data_format), w.shape[:-2], tuple(movement.shape_operand(sizes))
    if len(shape) == len(window):  # only the height and the width are given
        shape = join_layout(x.shape[0], w.shape[-2], shape, layout)
    attrs = _windows(shape, window, layout, strides, dilations, padding, explicit_paddings)
    (_, channels, target), space = split_layout(shape, layout), split_layout(x.shape, layout)[2]
    attrs["pads"] = transposed_pads(
        attrs["pads"], space, target, window, attrs["strides"], attrs["dilations"]
    )
    return emit("conv_transpose", x, _filter(w, layout), groups=channels // w.shape[-2], **attrs)


def _pool(
    op: str, x: Value, *, ksize: Sequence[int], strides: Sequence[int], padding: str,
    data_format: str = "NHWC", explicit_paddings: Sequence[int] = (),
) -> Any:  # fmt: skip
    layout = layout_of(data_format)
    window = _spatial(ksize, layout)
    return emit(
        op, x, window=window, **_windows(x.shape, window, layout, strides, (), padding, explicit_paddings)
    )


lowers("pool", "tf.MaxPool tf.MaxPool3D")(functools.partial(_pool, "max_pool"))
lowers("pool", "tf.AvgPool tf.AvgPool3D")(functools.partial(_pool, "avg_pool"))


@lowers("indexing", "tf.MatrixBandPart")
def band_part(x: Value, below: Value, above: Value) -> Any:
    """Keeps that many diagonals on each side of the main one, or all of them for a negative count."""
    offset = emit("iota", size=x.shape[-1]) - build.unsqueeze(emit("iota", size=x.shape[-2]), 1)
    for reach, distance in ((number(below), -offset), (number(above), offset)):
        x = x if reach < 0 else emit("where", distance <= reach, x, np.zeros((), x.dtype))
    return x
