"""`nk.trace`: from a JAX function and examples of its arguments to a graph."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from nnkit.errors import InputError, NNKitError, ShapeError
from nnkit.formats.jax import jaxprs, naming
from nnkit.formats.jax.derivatives import OwnDerivatives
from nnkit.formats.jax.guards import size_guards
from nnkit.formats.jax.idioms import condense, prune
from nnkit.formats.jax.reader import Reader
from nnkit.formats.jax.signature import Parameter, TracedSignature
from nnkit.ir import Graph, History, Step, Type, rebuild
from nnkit.ops.tracing import atoms_of, from_jax_size, is_symbolic, to_jax_shape
from nnkit.shapes import Constraint, at_least, parse_relations, symbol

_FLAX_FIXES = {
    "CallCompactUnboundModuleError": "write nk.trace(model.apply, variables, spec, const_argnums=0)",
    "TraceContextError": "call model.eval() first, or pass the model as an argument",
}


def trace(
    function: Callable[..., Any],
    /,
    *args: Any,
    const_argnums: int | Sequence[int] = (),
    constraints: str | Sequence[str] = (),
    **kwargs: Any,
) -> Graph:
    """The graph of what `function(*args, **kwargs)` computes.

    Arguments are pytrees of `nk.spec(...)`, example arrays and numbers, which become inputs. Other leaves,
    such as booleans and strings, are settings that the graph keeps. The arrays in the arguments that
    `const_argnums` names become constants. `constraints`, like `"seq <= 512"`, are what the function may
    take for granted about symbolic sizes; JAX itself takes each to be at least 1.
    """
    if not callable(function):
        raise InputError(
            f"nk.trace needs a function, not {type(function).__name__}. For a file, use nk.load."
        )
    name = naming.function_name(function)
    constraints = [constraints] if isinstance(constraints, str) else list(constraints)
    call = _FlatFunction(function, args, kwargs, const_argnums)
    demands = _demands(call.symbols, constraints)
    try:
        with size_guards(call.symbols) as guards:
            closed, results = jax.make_jaxpr(lambda *arrays: call(arrays), return_shape=True)(
                *call.examples(constraints)
            )
    except NNKitError:
        raise
    except Exception as error:
        raise _failure(name, call, error) from error
    started = time.perf_counter()
    source = dataclasses.replace(
        _read(name, call, closed, results), raw_constraints=(*demands, *guards), is_source=True
    )
    lowered = prune(rebuild(source))
    step = Step("lower", time.perf_counter() - started, lambda: source, lambda: lowered)
    return dataclasses.replace(lowered, history=History((step,)))


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """An array among the arguments: its name in the graph, and its spec or example."""

    name: str
    given: Any
    is_constant: bool


class _FlatFunction:
    """A call of the function, as a function of the arrays among its arguments."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any], const_argnums: Any) -> None:
        self.function, self.keywords = function, list(kwargs)
        self.leaves: list[_Leaf] = []
        self.parameters: list[Parameter] = []
        names = [*naming.argument_names(function, len(args), self.keywords), *kwargs]
        self.constant = {names[place] for place in _places(const_argnums, len(args))}
        for name, argument in zip(names, [*args, *kwargs.values()], strict=True):
            self._add(name, argument)
        self.symbols = list(dict.fromkeys(s for leaf in self.leaves for s in _symbols(leaf.given)))

    def _add(self, name: str, argument: Any) -> None:
        leaves, tree = jax.tree.flatten_with_path(argument)
        is_constant, settings = name in self.constant, {}
        for place, (path, leaf) in enumerate(leaves):
            if is_constant and isinstance(leaf, Type | jax.ShapeDtypeStruct):
                raise InputError(f"Argument {name!r} is in const_argnums, so it needs arrays, not {leaf}.")
            if isinstance(leaf, str) and re.fullmatch(r"(bool|b?[fiuc]\d+)\[.*\]", leaf):
                raise InputError(f"Argument {name!r} is the string {leaf!r}. Write nk.spec({leaf!r}).")
            is_number = type(leaf) in (int, float, complex) and not is_constant
            if is_number or (
                hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)
            ):
                label = naming.path_text(path, "" if self.constant == {name} else name) or name
                self.leaves.append(_Leaf(label, leaf, is_constant))
            else:
                settings[place] = leaf
        self.parameters.append(Parameter(name, tree, settings))

    def examples(self, constraints: Sequence[str]) -> list[Any]:
        """What JAX traces with: each spec as a shape and a dtype, and the other arrays as they are."""
        scope = jax.export.SymbolicScope(constraints)

        def example(leaf: _Leaf) -> Any:
            if not isinstance(leaf.given, Type):
                return leaf.given
            dtype, shape = leaf.given.dtype, leaf.given.shape
            if shape is None or any(atom.kind != "symbol" for atom in atoms_of([shape])):
                raise InputError(
                    f"Cannot trace {leaf.name!r} as {leaf.given}. Give each dim a number or a name."
                )
            if jax.dtypes.canonicalize_dtype(dtype) != dtype:
                raise InputError(
                    f"{leaf.name!r} is {leaf.given}, which JAX would narrow to 32 bits. "
                    "Trace inside `with jax.enable_x64(True):`, or use a 32-bit dtype."
                )
            sizes = to_jax_shape(shape, lambda atom: jax.export.symbolic_shape(atom.text, scope=scope)[0])
            return jax.ShapeDtypeStruct(sizes, dtype)

        return list(map(example, self.leaves))

    def __call__(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        arguments = [
            p.tree.unflatten(
                [p.settings[i] if i in p.settings else next(rest) for i in range(p.tree.num_leaves)]
            )
            for p in self.parameters
        ]
        count = len(arguments) - len(self.keywords)
        return self.function(*arguments[:count], **dict(zip(self.keywords, arguments[count:], strict=True)))


def _places(const_argnums: Any, count: int) -> list[int]:
    places = list(const_argnums) if isinstance(const_argnums, Sequence) else [const_argnums]
    if not all(type(place) is int and -count <= place < count for place in places):
        raise InputError(
            f"const_argnums is {const_argnums!r}, but must be positions among {count} arguments."
        )
    return [place % count for place in places]


def _symbols(given: Any) -> list[str]:
    shape = [from_jax_size(n) if is_symbolic(n) else n for n in getattr(given, "shape", None) or ()]
    return [name for atom in atoms_of([tuple(shape)]) for name in sorted(atom.symbols)]


def _demands(symbols: Sequence[str], constraints: Sequence[str]) -> tuple[Constraint, ...]:
    stated = [
        Constraint(parse_relations(text), "", "the function was traced for this") for text in constraints
    ]
    for constraint in stated:
        if unknown := sorted(constraint.symbols - set(symbols)):
            raise InputError(
                f"The constraint {constraint} names {unknown[0]!r}, which is in no argument's spec."
            )
    reason = "JAX traces for sizes of at least 1"
    return (*(Constraint((at_least(symbol(name), 1),), "", reason) for name in symbols), *stated)


def _failure(name: str, call: _FlatFunction, error: Exception) -> NNKitError:
    shown = [f"{leaf.name}: {leaf.given}" for leaf in call.leaves if isinstance(leaf.given, Type)]
    message = f"JAX cannot trace {name}({', '.join(shown[:6])}): {type(error).__name__}: {error}"
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return InputError(f"{message}\nFix: use jax.lax.cond or jnp.where, or bind that argument beforehand.")
    if fix := _FLAX_FIXES.get(type(error).__name__):
        return InputError(f"{message}\nFix: {fix}.")
    if not isinstance(error, core.InconclusiveDimensionOperation) and "shape" not in str(error):
        return InputError(message)
    if call.symbols:
        message += (
            f"\nIf it works at fixed sizes, give numbers for {', '.join(call.symbols)}, "
            f'or say what holds, like constraints="{call.symbols[-1]} <= 512".'
        )
    return ShapeError(message)


def _read(name: str, call: _FlatFunction, closed: Any, results: Any) -> Graph:
    """The graph in the `jax` dialect."""
    reader = Reader(call.symbols, naming.captured_paths(call.function))
    jaxpr, arrays = jaxprs.opened(closed)
    operands = [
        reader.constant(leaf.name, leaf.given, v) if leaf.is_constant else reader.value(leaf.name, v)
        for leaf, v in zip(call.leaves, jaxpr.invars, strict=True)
    ]
    labels = [reader.names.fresh(naming.output_name(path)) for path, _ in jax.tree.leaves_with_path(results)]
    if not labels:
        raise InputError(f"{name} returns no array, so there is nothing to compute. Return its result.")
    inputs = tuple(value for value in operands if not value.is_constant)
    outputs = reader.distinct(reader.after_effects(reader.inline(closed, operands)))
    graph = prune(condense(Graph(name, inputs, tuple(reader.nodes), outputs)))
    graph = naming.with_layer_scopes(graph, reader.callers)
    graph = naming.named(graph, reader.names, dict(zip(outputs, labels, strict=True)))
    parameters = tuple(p for p in call.parameters if p.name not in call.constant)
    captured = map(reader.capture, arrays, jaxpr.constvars)
    own = OwnDerivatives(closed, (*captured, *operands), jax.enable_x64.value)
    signature = TracedSignature(parameters, results, own if reader.has_own_derivatives else None)
    # Rewrites merge and split products, so the graph as a whole keeps the most that any asked for.
    metadata = {"matmul_precision": max(reader.precisions)} if reader.precisions else {}
    return dataclasses.replace(graph, signature=signature, metadata=metadata)
