"""From what a caller gives to a model's inputs, or to an error that names what is wrong with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnkit.errors import InputError, suggest
from nnkit.ir import Array, Graph, Value, dtype_name, is_float, is_integer
from nnkit.shapes.legal import check_sizes, read_sizes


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


def _inputs_text(graph: Graph) -> str:
    shown = [repr(value) for value in graph.inputs if value.name not in graph.defaults]
    return ", ".join(shown[:12]) + (" and more" if len(shown) > 12 else "") or "no inputs"
