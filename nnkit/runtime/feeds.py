"""A model's inputs: accepting what a caller gives, and making some up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.errors import InputError, suggest
from nnkit.ir import Array, DType, Graph, Value, dtype_name, is_float, is_integer
from nnkit.shapes import evaluate, substitute
from nnkit.shapes.legal import check_sizes, legal_sizes, read_sizes

GUESSED_SIZE = 64
"""Stands for a size that depends on data, until a run has found it."""
_KNOB_ELEMENTS = 4


def accept(graph: Graph, feeds: Any) -> list[Array]:
    """The graph's inputs in order, from a mapping by name, as read-only arrays of the right dtypes."""
    return list(map(as_input, graph.inputs, from_names(graph, feeds)))


def from_names(graph: Graph, feeds: Any) -> list[Any]:
    """What a mapping by name gives for each input, in order."""
    names = {value.name: None for value in graph.inputs}
    if type(feeds) is dict and feeds.keys() == names.keys():  # as in most calls, which count microseconds
        return [feeds[name] for name in names]
    if not isinstance(feeds, Mapping):
        raise InputError(
            f"Feeds must be a dict of arrays by input name, not {type(feeds).__name__}. "
            f"{graph.name!r} takes {_inputs_text(graph)}."
        )
    if aliases := dict(graph.metadata.get("input_aliases", ())):  # a signature's names that an output has too
        feeds = {n if str(n) in names else aliases.get(str(n), n): array for n, array in feeds.items()}
    for name in map(str, feeds):
        if name not in names:
            raise InputError(f"{graph.name!r} has no input {name!r}. {suggest(name, names)}")
    feeds = {**graph.defaults, **{str(name): array for name, array in feeds.items()}}
    if missing := [repr(name) for name in names if name not in feeds]:
        raise InputError(f"No feed for {', '.join(missing)}. {graph.name!r} takes {_inputs_text(graph)}.")
    return [feeds[name] for name in names]


def from_call(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """The same, from arguments like the traced function's, or from a file's inputs in order."""
    if graph.signature is not None:
        args, kwargs = graph.signature.flatten(args, kwargs), {}
    elif len(args) == 1 and isinstance(args[0], Mapping):
        raise InputError("A program is called with its inputs in order. For a dict, use program.run(feeds).")
    if len(args) == len(graph.inputs) and not kwargs:
        return args
    required = [value for value in graph.inputs if value.name not in graph.defaults]
    order = required + [value for value in graph.inputs if value.name in graph.defaults]
    if len(args) > len(order):
        raise InputError(f"{graph.name!r} takes {_inputs_text(graph)}, but got {len(args)} arguments.")
    feeds = {value.name: array for value, array in zip(order, args, strict=False)}
    if twice := feeds.keys() & kwargs.keys():
        raise InputError(f"Input {min(twice)!r} is given both by position and by name. Give it once.")
    return from_names(graph, {**feeds, **kwargs})


def as_input(value: Value, given: Any) -> Any:
    """A read-only NumPy array of the input's dtype, or a list of them."""
    if not value.sequence:
        return _as_array(value, given)
    if not isinstance(given, list | tuple):
        raise InputError(f"Input {value.name!r} must be a list of arrays, not {type(given).__name__}.")
    return [_as_array(value, item) for item in given]


def _as_array(value: Value, given: Any) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        hint = (
            "Inside jit, vmap or grad, use nk.to_jax(graph)." if "Tracer" in type(given).__name__ else error
        )
        raise InputError(f"Input {value.name!r} cannot be read as an array of {value.type}. {hint}") from None
    array = array.view() if array.dtype == value.dtype else _converted(value, array, hasattr(given, "dtype"))
    array.setflags(write=False)
    return array


def _converted(value: Value, array: Array, typed: bool) -> Array:
    """Floats may be rounded. Anything else must come through unchanged."""
    have, want = array.dtype, value.dtype
    misfit = f"Input {value.name!r} must hold {want.name}, but holds {have.name}"
    if not (is_float(have) or have.kind in "biuc") or (have.kind == "c" and want.kind != "c"):
        raise InputError(f"{misfit}. Give an array of {dtype_name(want)} numbers.")
    inexact = is_float(want) or want.kind == "c"
    # Bytes for floats are pixels that were not scaled; floats for bytes are values that were not quantised.
    # Of floats for wider integers, only NumPy's default is likely to be meant, as in a mask of np.ones.
    if inexact:
        confused = typed and is_integer(have) and have.itemsize == 1
    else:
        confused = is_float(have) and (have != np.float64 or (is_integer(want) and want.itemsize == 1))
    if confused and array.size:
        raise InputError(
            f"{misfit}. If the values are already right, convert them with x.astype('{want.name}')."
        )
    with np.errstate(all="ignore"):
        converted = array.astype(want)
        if inexact and not is_integer(have):
            lost = np.isinf(converted) & np.isfinite(array)
        else:
            lost = (converted.real.astype(have) != array) | ((converted.real < 0) != (array < 0))
    if lost.any():
        raise InputError(f"{misfit}, and {want.name} cannot hold its value {array[lost].flat[0]}.")
    return converted


def input_sizes(graph: Graph, arrays: Sequence[Array]) -> dict[str, int]:
    """The symbols' values in a call, which is refused if they break a constraint."""
    sizes: dict[str, int] = {}
    fed = zip(graph.inputs, arrays, strict=True)
    read_sizes([(value.name, value.shape, array.shape) for value, array in fed if not value.sequence], sizes)
    check_sizes(graph.constraints, sizes)
    return sizes


def example_sizes(
    graph: Graph, sizes: Mapping[str, int] | None = None, batch: int = 1, other: int = 128
) -> dict[str, int]:
    """Legal sizes: those given, else near `batch` for a symbol that only leads shapes, else near `other`."""
    given = dict(sizes or {})
    for name, size in given.items():
        if name not in graph.symbols:
            raise InputError(f"{graph.name!r} has no input size {name!r}. {suggest(name, graph.symbols)}")
        if not isinstance(size, int | np.integer) or size < 0:
            raise InputError(f"The size {name} must be a whole number from 0 up, not {size!r}.")
    check_sizes(graph.constraints, given)
    inner = {str(size) for value in graph.inputs for size in (value.shape or ())[1:]}
    leading = {str(value.shape[0]) for value in graph.inputs if value.shape} - inner
    wish = {name: batch if name in leading else other for name in graph.symbols if name not in given}
    found = legal_sizes([constraint.substituted(given) for constraint in graph.constraints], wish)
    if found is None:
        demands = ", ".join(map(str, graph.constraints))
        raise InputError(f"Found no sizes for {graph.name!r} that meet {demands}. Give the sizes yourself.")
    return {name: int({**found, **given}[name]) for name in graph.symbols}


def generate(graph: Graph, sizes: Mapping[str, int] | None = None, seed: int = 0) -> dict[str, Any]:
    """Random inputs that the model accepts. Symbols that `sizes` leaves open get small legal values."""
    known, rng = example_sizes(graph, sizes, batch=2, other=13), np.random.default_rng(seed)
    feeds = {}
    for value in graph.inputs:
        if value.name in graph.defaults:
            continue
        if value.shape is None and not value.sequence:
            raise InputError(f"Cannot make up input {value.name!r}, whose rank is not known. Give feeds.")
        shape = tuple(evaluate(size, known) for size in ((2,) if value.shape is None else value.shape))
        array = random_array(rng, shape, value.dtype, index_limit(graph, value, known))
        feeds[value.name] = [array, array.copy()] if value.sequence else array
    return feeds


def random_array(
    rng: np.random.Generator, shape: Sequence[int], dtype: DType, limit: int | None = None
) -> Array:
    """Integers stay below `limit`. With none, they suit a mask, a length or an index alike."""
    if is_float(dtype) or dtype.kind == "c":
        array = rng.standard_normal(shape)
        knob = len(shape) < 2 and np.size(array) <= _KNOB_ELEMENTS  # a scale or a rate, most likely
        return np.asarray(np.abs(array) / 2 + 0.25 if knob else array).astype(dtype)
    if limit is not None:
        return rng.integers(0, min(limit, np.iinfo(dtype).max), shape, dtype)
    if is_integer(dtype) and dtype.itemsize == 1:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    array = np.asarray(rng.random(shape) < 0.75).astype(dtype)
    array[(..., slice(1)) if shape else ...] = 1  # no row is masked out whole
    return array


def index_limit(graph: Graph, value: Value, sizes: Mapping[str, int]) -> int | None:
    """The length of the shortest table that the value indexes, if it indexes one."""
    lengths, waiting = [], [value] if is_integer(value.dtype) else []
    while waiting:
        indices = waiting.pop()
        for node in graph.consumers(indices):
            if node.op in ("reshape", "cast", "identity", "transpose", "where"):
                waiting.append(node.output)
            elif node.op in ("gather", "gather_elements") and node.inputs[1] == indices:
                shape = node.inputs[0].shape
                length = substitute(shape[node.attrs["axis"]], sizes) if shape else 1
                lengths.append(length if isinstance(length, int) else 1)
    return max(min(lengths), 1) if lengths else None


def _inputs_text(graph: Graph) -> str:
    shown = [repr(value) for value in graph.inputs if value.name not in graph.defaults]
    return ", ".join(shown[:12]) + (" and more" if len(shown) > 12 else "") or "no inputs"
