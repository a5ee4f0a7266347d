"""Making a failed check show in traced code, which cannot raise."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.errors import InputError
from nnkit.ir import Array, is_float


def marked(outputs: list[Any], passed: Array, name: str) -> list[Any]:
    """Unless `passed`: NaN for floats and their gradients, and beside those the lowest int32 or int64.

    Where an output has no value to spare for that, a callback raises the error.
    """
    dtypes = [y.dtype for y in jax.tree.leaves(outputs)]
    inexact = [dtype for dtype in dtypes if is_float(dtype) or dtype.kind == "c"]
    if not inexact or not {*dtypes} <= {*inexact, np.dtype(np.int32), np.dtype(np.int64)}:
        passed = _or_raise(passed, name)

    def mark(y: Array) -> Array:
        if y.dtype in inexact:  # a product, since `where` would give a gradient of 0
            return y * jnp.where(passed, 1, np.nan).astype(y.dtype)
        return jnp.where(passed, y, np.asarray(y.dtype != bool and np.iinfo(y.dtype).min, y.dtype))

    return list(jax.tree.map(mark, outputs))


def _or_raise(passed: Array, name: str) -> Array:
    def insist(flags: Array) -> Array:
        if not np.all(flags):
            raise InputError(f"An index is out of range in {name!r}. Call it without jit to see which.")
        return flags

    def ask_host(flag: Array) -> Array:
        return jax.pure_callback(insist, jax.ShapeDtypeStruct((), bool), flag, vmap_method="expand_dims")

    return jax.lax.cond(passed, lambda flag: flag, ask_host, passed)
