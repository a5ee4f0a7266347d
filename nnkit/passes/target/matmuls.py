"""Which side of a matrix product the weights go on.

On each call XLA's CPU kernel first copies its right operand into panels 64 columns wide. With few rows,
copying the weights is a large part of the work; computing `(wᵀ @ xᵀ)ᵀ` copies the small `x` instead.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnkit.ir import OPS, Array, Node, Op, Type, Value, emit, register
from nnkit.ops import Arrays, build
from nnkit.ops.activations import activate
from nnkit.ops.linear import linear
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import Answer, Declined, family
from nnkit.shapes import product

rule = family("target")

_GOOD_ROWS, _LEAST_WEIGHTS = (64, 128), 2**17


@rule("linear", "matmul", example="(x: f32[n, 512]) { w: f32[512, 512] = const; y = linear(x, w) }")
def weights_on_the_left(graph: Neighbourhood, node: Node, forced: bool = False) -> Answer:
    """With 64 or 128 rows, large weights become the left operand, which XLA need not copy."""
    x, w, *bias = node.inputs
    rows, tied = product(x.shape[:-1]), graph.producer(w)  # a tied embedding table comes through a transpose
    stored = tied.inputs[0] if tied and tied.op == "transpose" and tied.attrs["perm"] == (1, 0) else w
    if not stored.is_constant or w.rank != 2 or w.dtype != np.float32:
        return Declined(f"{w.name!r} is not a constant float32 matrix")
    if not forced and stored.data.size < _LEAST_WEIGHTS:
        return Declined(f"it pays from {_LEAST_WEIGHTS:,} weights up, and {w.name!r} has {w.size:,}")
    if not forced and isinstance(rows, int) and rows not in _GOOD_ROWS:
        return Declined(f"it pays with {' or '.join(map(str, _GOOD_ROWS))} rows, not {rows}")
    swapped = build.constant(w.data.T, name=f"{w.name}/transposed") if stored is w else stored
    attrs = {"rows": None if forced else _GOOD_ROWS, "activation": node.attrs.get("activation")}
    return emit("xla.linear", x, w, swapped, *bias, **attrs)


def _infer(x: Value, w: Value, swapped: Value, *bias: Value, **attrs: Any) -> Type:
    return Type(x.dtype, (*x.shape[:-1], w.shape[1]))


def _kernel(
    xp: Arrays, x: Array, w: Array, swapped: Array, b: Array = None, *, rows: Any, activation: Any
) -> Array:
    count = math.prod(x.shape[:-1])
    if not xp.lax or (rows is not None and count not in rows):
        return linear(xp, x, w, b, activation=activation)
    keep = xp.lax.optimization_barrier  # or XLA would undo the transposes
    y = keep(swapped @ keep(x.reshape(count, w.shape[0]).T))
    y = activate(xp, y if b is None else y + b[:, None], activation)
    return y.T.reshape(*x.shape[:-1], w.shape[1])


def _plain(x: Value, w: Value, swapped: Value, *bias: Value, rows: Any, activation: Any) -> Value:
    return emit("linear", x, w, *bias, activation=activation)


register(
    Op(
        "xla.linear",
        "matmul",
        "`linear`, with the weights given both ways round. A compiled size reads, and stores, only one.",
        _infer,
        _kernel,
        flops=OPS["linear"].flops,
        decompose=_plain,
    )
)
