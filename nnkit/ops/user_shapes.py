"""The shape rule of a user's op: found by tracing its function, or declared, or both and compared."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from nnkit.errors import NNKitError, ShapeError
from nnkit.ir import Type, Value, data_symbol, leaves, map_leaves
from nnkit.ir.text.parser import spec
from nnkit.ops.tracing import atoms_of, from_jax_size, to_jax_shape
from nnkit.shapes import Dim, at_least, known, parse_shape, require_at_least, same
from nnkit.shapes.dim import Atom

_PROBES = (1, 2, 64, 360)  # sizes at which to try a function that JAX cannot trace with symbols


def width_of(arrays: Iterable[Any]) -> Any:
    """64-bit mode only for 64-bit inputs, so that a function gives the dtypes that its author sees."""
    return jax.enable_x64(
        any(array.dtype.itemsize >= (16 if array.dtype.kind == "c" else 8) for array in arrays)
    )


def infer_types(function: Any, shape: Any, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> list[Type]:
    if shape is None:
        return _traced_types(function, inputs, attrs)
    declared, traced = declared_types(function, shape, inputs, attrs), None
    if function:
        with contextlib.suppress(Exception):  # then each run checks it
            traced = _Tracing(function, inputs, attrs).symbolic(allow_zero=False)
    if traced:
        check_declared(declared, traced)
    return [Type(t.dtype, tuple(data_symbol("size") if n is None else n for n in t.shape)) for t in declared]


def declared_types(
    function: Any, shape: Any, inputs: Sequence[Value], attrs: Mapping[str, Any]
) -> list[Type]:
    """What `shape=` says. A dim that depends on data is None."""
    answer = shape
    if callable(shape):
        own = inspect.signature(function).parameters.values() if function else ()
        attrs = {p.name: p.default for p in own if p.kind is p.KEYWORD_ONLY} | dict(attrs)
        wanted = inspect.signature(shape).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
        try:
            answer = shape(
                *inputs, **{key: item for key, item in attrs.items() if takes_all or key in wanted}
            )
        except NNKitError:
            raise
        except Exception as error:
            raise ShapeError(f"its shape= raised {type(error).__name__}: {error}") from error
    is_several = isinstance(answer, tuple | list) and answer and not any(map(_is_size, answer))
    dtype = inputs[0].dtype if inputs else np.dtype(np.float32)
    return [_as_type(item, dtype) for item in (answer if is_several else [answer])]


def _is_size(item: Any) -> bool:
    return item is None or isinstance(item, Dim) or (isinstance(item, int | np.integer) and int(item) >= 0)


def _as_type(answer: Any, dtype: Any) -> Type:
    if isinstance(answer, str):
        answer = spec(answer) if "[" in answer.strip()[1:] else parse_shape(answer)
    shape = getattr(answer, "shape", answer)
    if not isinstance(shape, tuple | list) or not all(map(_is_size, shape)):
        raise ShapeError(f"its shape= must give a tuple of dims or a spec, like x.shape, not {answer!r}")
    sizes = tuple(int(size) if isinstance(size, np.integer) else size for size in shape)
    return Type(np.dtype(getattr(answer, "dtype", dtype)), sizes)


def check_declared(declared: Sequence[Type], found: Sequence[Type]) -> None:
    """Refuse what the function contradicts. Formulas that may yet be equal are left to a run."""

    def differ(a: Any, b: Any) -> bool:
        return (
            a is not None and not same(a, b) and all(atom.kind == "symbol" for atom in atoms_of([(a - b,)]))
        )

    if len(declared) != len(found) or any(
        a.dtype != b.dtype or len(a.shape) != len(b.shape) or any(map(differ, a.shape, b.shape))
        for a, b in zip(declared, found, strict=True)
    ):
        said, made = (", ".join(map(str, types)) for types in (declared, found))
        raise ShapeError(f"its shape= declares {said}, but its function gives {made}. Correct one of them")


def _traced_types(function: Any, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> list[Type]:
    """The most that tracing can tell: formulas for all sizes, or for sizes from 1, or else only the ranks."""
    tracing = _Tracing(function, inputs, attrs)
    with contextlib.suppress(Exception):
        return tracing.symbolic(allow_zero=True)
    try:
        types = tracing.symbolic(allow_zero=False)
    except Exception as error:
        for size in _PROBES if tracing.atoms else ():
            with contextlib.suppress(Exception):
                types = tracing.run(dict.fromkeys(tracing.atoms, size).__getitem__, {})
                return [Type(t.dtype, tuple(data_symbol("size") for _ in t.shape)) for t in types]
        hint = "\nIf it needs real arrays, declare its result with shape=."
        untraceable = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        raise ShapeError(
            f"its function raised {type(error).__name__}: {error}{hint * untraceable}"
        ) from error
    for atom in tracing.atoms:
        require_at_least(atom.dim, 1, "the op's function can be traced only for sizes of at least 1")
    return types


class _Tracing:
    def __init__(self, function: Any, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> None:
        self.function, self.inputs, self.attrs = function, inputs, attrs
        self.atoms = atoms_of([*(value.shape for value in inputs), tuple(leaves(attrs.values()))])

    def symbolic(self, allow_zero: bool) -> list[Type]:
        """JAX's variables are at least 1, so a size that may be 0 is given to it as a variable minus 1."""
        scope = jax.export.SymbolicScope()
        sizes, meanings = {}, {}
        for index, atom in enumerate(self.atoms):
            shift = int(allow_zero and not known(at_least(atom.dim, 1)))
            name = f"size{index}"
            sizes[atom] = jax.export.symbolic_shape(name, scope=scope)[0] - shift
            meanings[name] = atom.dim + shift
        return self.run(sizes.__getitem__, meanings)

    def run(self, size_of: Callable[[Atom], Any], meanings: Mapping[str, Any]) -> list[Type]:
        def sized(leaf: Any) -> Any:
            return to_jax_shape((leaf,), size_of)[0] if isinstance(leaf, Dim) else leaf

        attrs = {key: map_leaves(item, sized) for key, item in self.attrs.items()}
        specs = [jax.ShapeDtypeStruct(to_jax_shape(v.shape, size_of), v.dtype) for v in self.inputs]
        with width_of(specs):
            results = jax.tree.leaves(jax.eval_shape(lambda *arrays: self.function(*arrays, **attrs), *specs))
        if not results:
            raise ShapeError("it returns no array")
        return [
            Type(r.dtype, tuple(from_jax_size(n, meanings.__getitem__) for n in r.shape)) for r in results
        ]
