"""Equations that print, call back or check: each runs on the host, once per call and in the traced order.

A graph keeps only what its outputs need. So each such node takes a token from the one before it and gives
one on, and the first output waits for the last token.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from nnkit.errors import InputError
from nnkit.formats.jax.dialect import Equation, opaque_types, run_opaque
from nnkit.ir import DTYPES, OPS, Array, Op, Trait, Type, Value, register
from nnkit.ops import Arrays

TOKEN = Type(DTYPES["bool"], ())
AFTER = "jax.effect.after"


def effect_op(primitive: str) -> str:
    """The name of the op whose inputs and outputs are the primitive's, and then a token."""
    name = f"jax.effect.{primitive}"
    if name not in OPS:
        doc = "A primitive of JAX that prints, calls back or checks, or that holds one which does."
        register(Op(name, "opaque", doc, _types, _run, traits=Trait.OPAQUE, pure=False, on_host=True))
    return name


def _types(*inputs: Value, **attrs: Any) -> list[Type]:
    return [*opaque_types(**attrs), TOKEN]


def _run(xp: Arrays, *arrays: Array, equation: Equation, sizes: Sequence[int]) -> tuple[Array, ...]:
    def run() -> tuple[Array, ...]:
        return run_opaque(xp, *arrays[:-1], equation=equation, sizes=sizes)

    if xp.lax and xp.tracing:  # under `nk.to_jax`, the effects are the caller's
        return (*run(), np.True_)
    checks = any(type(effect).__name__ == "ErrorEffect" for effect in equation.eqn.effects)
    if checks and not equation.eqn.params.get("debug"):  # JAX too skips a `debug_check` unless it is asked
        with jax.enable_x64(equation.x64):
            failure, results = checkify.checkify(run)()
        if message := failure.get():
            raise InputError(message)
    else:
        results = run()
    jax.effects_barrier()
    return (*results, np.True_)


def _after(xp: Arrays, x: Array, token: Array) -> Array:
    return x


register(
    Op(
        AFTER,
        "opaque",
        "`x`, once the effects have run.",
        lambda x, token: x.type,
        _after,
        traits=Trait.OPAQUE,
        pure=False,
    )
)
