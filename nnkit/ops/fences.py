"""Keeping XLA from doing algebra on floats.

XLA joins the constants of `(x + a) + b`, takes `log(exp(x))` to be `x`, and so on. That holds for real
numbers, but not where a float rounds, overflows or is NaN. A barrier between the two ops hides one from the
other. It costs nothing on a CPU, but ends a fusion on a GPU, so it goes only between the pairs listed here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nnkit.ir import Array, Op, Trait, is_float

_CONSTANT, _MASK = "a constant", "booleans as numbers"
_JOINED_WITH = {
    "add": {_CONSTANT},
    "sub": {_CONSTANT},
    "mul": {_CONSTANT, _MASK, "exp", "rsqrt"},
    "div": {_CONSTANT, "div", "exp", "pow"},
    "log": {"exp", "pow", "sqrt", "rsqrt"},
    "pow": {"exp", "mul", "pow"},
    "sqrt": {"mul", "pow"},
    "rsqrt": {"div", "pow"},
}
"""By op: the sources of an operand that XLA would merge with it."""


class Fences:
    """For one trace: where each traced array came from."""

    def __init__(self) -> None:
        import jax

        self._tracer = jax.core.Tracer
        self._barrier: Callable[[Array], Array] = jax.lax.optimization_barrier
        self._sources: dict[int, tuple[str, Array]] = {}  # the array is held, so that its id stays its own

    def before(self, op: Op, operands: Sequence[Array]) -> Sequence[Array]:
        """The operands, with a barrier on each that XLA must not look into."""
        joined = _JOINED_WITH.get(op.name)
        if not joined or not is_float(operands[0].dtype):
            return operands
        return [self._barrier(x) if self._source(x) in joined else x for x in operands]

    def after(self, op: Op, operands: Sequence[Array], results: Sequence[Array]) -> None:
        sources = list(map(self._source, operands))
        if set(sources) <= {_CONSTANT}:
            source = _CONSTANT
        elif op.name == "cast" and operands[0].dtype == bool:
            source = _MASK
        elif Trait.MOVES in op.traits or op.name == "cast":  # XLA sees through these
            source = sources[0]
        else:
            source = op.name
        self._sources.update((id(x), (source, x)) for x in results if isinstance(x, self._tracer))

    def _source(self, x: Array) -> str:
        return self._sources.get(id(x), ("",))[0] if isinstance(x, self._tracer) else _CONSTANT
