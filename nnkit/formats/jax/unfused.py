"""Keeping products apart from the reductions after them, where the caller's `jit` would fuse them wrongly.

On a CPU, JAX 0.10 miscompiles a reduction of a product whose operand is one repeated number, and folding a
scale into weights can make such an operand. `nk.compile` turns that fusion off by a compiler option, but
`nk.to_jax` has no say in the options.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from nnkit.ir import OPS, Array, Op, Trait, is_float
from nnkit.ops import JaxArrays


def unfused_products() -> dict[str, Op]:
    """The ops to run in place of the core's own: none where XLA can be trusted."""
    if jax.__version_info__ >= (0, 12) or jax.default_backend() != "cpu":
        return {}
    return {
        name: dataclasses.replace(op, kernel=functools.partial(_fenced, op.kernel))
        for name, op in OPS.items()
        if op.core and op.kernel and Trait.PRODUCT in op.traits
    }


def _fenced(kernel: Callable[..., Array], xp: JaxArrays, *operands: Array, **attrs: Any) -> Array:
    """The fences on the operands come after the products of the backward pass."""
    return _fence(xp, kernel(xp, *(_fence(xp, x) for x in operands), **attrs))


def _fence(xp: JaxArrays, x: Array) -> Array:
    """Rounding to a float's own precision changes nothing, but ends a fusion. A barrier would not."""
    if not xp.is_traced(x) or not is_float(x.dtype):
        return x
    bits = xp.finfo(x.dtype)
    return xp.lax.reduce_precision(x, bits.nexp, bits.nmant)
