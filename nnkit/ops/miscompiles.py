"""Each thing that XLA is known to get wrong, beside its guard.

Two larger faults have a file each: `fences` keeps it from doing algebra on floats, and `subnormals` finds
the nodes that it must decline. `nk.compile` can guard by compiler options. `nk.to_jax` cannot, since the
caller's `jit` compiles it, so there the guard must be in the traced code.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from nnkit.ir import OPS, Array, Graph, Op, Trait, find_op, is_float
from nnkit.ops.arrays import Arrays, JaxArrays


def compiler_options(platform: str, piece: Graph, lowered: Any) -> dict[str, Any]:
    """For one stage, which JAX has lowered."""
    if platform != "cpu":
        return {"xla_allow_excess_precision": False}  # or it skips casts that round
    return {"xla_cpu_prefer_vector_width": _vector_bits(piece, lowered), **_without_fused_reductions()}


def _jax_is_before(*version: int) -> bool:
    return bool(import_module("jax").__version_info__ < version)


# A quotient is not rounded as IEEE 754 says, so that `41 / 41` is less than 1.


def divide(xp: Arrays, a: Array, b: Array) -> Array:
    if xp.platform == "gpu" and a.dtype.itemsize <= 4:
        # Its float32 division is approximate. This is nearer to the quotient than any rounding boundary.
        return (a.astype(np.float64) * (1 / b.astype(np.float64))).astype(a.dtype)
    # XLA multiplies by the reciprocal of a divisor that is stretched. One that depends on `a` is not.
    return xp.divide(a, xp.where(xp.isnan(a), a, b))


# The multiplication that made `x` is fused into `x - max(x)`, unrounded. The maximum then misses 0 by up to
# half an ulp, which for a softmax's large logits overflows `exp`.


def minus_maximum(xp: Arrays, x: Array, maximum: Array) -> Array:
    return xp.where(x > maximum, maximum, x) - maximum  # the `where` keeps the two apart


# Before JAX 0.12, a CPU's `atan` is wrong on vectors from 256 or 512 bits up, depending on the build.


def atan(xp: Arrays, x: Array) -> Array:
    return xp.arctan2(x * 2, np.asarray(2, x.dtype)) if _jax_is_before(0, 12) else xp.arctan(x)


def _vector_bits(piece: Graph, lowered: Any) -> int:
    """The widest, unless a user's op or an opaque primitive calls JAX's own `atan`."""
    ops = (find_op(node.op) for node in piece.walk())
    is_exposed = _jax_is_before(0, 12) and any(op is None or not op.core for op in ops)
    return 128 if is_exposed and "atan" in lowered.as_text() else 512


# Before JAX 0.12, a CPU gets a reduction wrong that it fuses with a product by one repeated number. Folding
# a scale into weights can make such an operand.


def _without_fused_reductions() -> dict[str, str]:
    """XLA's library of kernels gets only single convs and products."""
    if not _jax_is_before(0, 12):
        return {}
    kinds = "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    return {"xla_cpu_experimental_ynn_fusion_type": kinds}


def unfused_products() -> dict[str, Op]:
    """For `nk.to_jax`: the ops to run in place of the core's own."""
    if not _jax_is_before(0, 12) or import_module("jax").default_backend() != "cpu":
        return {}
    return {
        name: dataclasses.replace(op, kernel=functools.partial(_unfused, op.kernel))
        for name, op in OPS.items()
        if op.core and op.kernel and Trait.PRODUCT in op.traits
    }


def _unfused(kernel: Callable[..., Array], xp: JaxArrays, *operands: Array, **attrs: Any) -> Array:
    """In the backward pass, it is the operands that come after products."""
    return _end_fusion(xp, kernel(xp, *(_end_fusion(xp, x) for x in operands), **attrs))


def _end_fusion(xp: JaxArrays, x: Array) -> Array:
    """Rounding to a float's own precision changes nothing, but ends a fusion. A barrier would not."""
    if not xp.is_traced(x) or not is_float(x.dtype):
        return x
    bits = xp.finfo(x.dtype)
    return xp.lax.reduce_precision(x, bits.nexp, bits.nmant)
