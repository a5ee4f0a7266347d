"""Inputs on which a wrong rewrite shows: both signs, zeros, ties, large numbers, and sizes of 0 and 1."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from nnkit.diagnose.probing import CANNOT_RUN, impatient_arrays
from nnkit.errors import InputError
from nnkit.ir import Array, Graph, Value, is_float, is_integer
from nnkit.ir.cost import flops
from nnkit.ops import run_graph
from nnkit.runtime.examples import example_sizes, generate, index_limit
from nnkit.runtime.feeds import accept
from nnkit.shapes import evaluate, symbols_of

_ROUND_NUMBERS = (0, 1, -1, 2, -2, 0.5, -0.5, 3, -3)
_MOST_BOUNDS = 16
_LARGE = 40  # beyond where activations level off, and short of where exp overflows
_THRESHOLD_OPS = ("clip", "minimum", "maximum", "less", "less_equal")
_FARTHEST = 2**15  # half as much again still fits a float16
_CHEAP_FLOPS, _CHEAP_NODES = 10**7, 100
_ROUNDS = 6  # for a cheap graph, whose few elements may miss a case in one draw
_EMPTY_OR_SINGLE = 3  # how many symbols are made 0 and 1 by themselves

Draw: TypeAlias = Callable[[Value, Array], Array]


def ordinary_feeds(graph: Graph) -> Iterator[Mapping[str, Array]]:
    """What any model should take, at two sizes."""
    yield generate(graph)
    if graph.symbols:
        yield generate(graph, example_sizes(graph, batch=1, other=32), seed=1)


def edge_feeds(graph: Graph) -> Iterator[Mapping[str, Array]]:
    """A model may refuse any of these. They are all finite."""
    usual = example_sizes(graph, batch=2, other=13)
    cheap = _is_cheap(graph, usual)
    base = usual if cheap else example_sizes(graph, batch=1, other=13)
    for seed in range(_ROUNDS if cheap else 1):
        # Equal sizes hide a mix-up of axes.
        unequal = {name: 3 + (seed + index) % 7 for index, name in enumerate(graph.symbols)}
        for draw in _Draws(graph, seed).all(cheap):
            yield from _feeds(graph, base, unequal if cheap and seed else {}, seed, draw)
    for number in (*_numbers(graph), *_past_far_thresholds(graph)) if cheap else ():
        yield from _feeds(graph, base, {}, 0, partial(_filled, number))
    for size in (1, 0):
        alone = [{name: size} for name in graph.symbols[:_EMPTY_OR_SINGLE]] if len(graph.symbols) > 1 else []
        for wish in [dict.fromkeys(graph.symbols, size), *alone] if graph.symbols else []:
            yield from _feeds(graph, base, wish, size, _Draws(graph, size).signed)


def negative_feeds(graph: Graph, ordinary: Mapping[str, Array]) -> Iterator[Mapping[str, Array]]:
    """The same feeds, with a negative draw for each input that had no negative number, if the model takes it.

    A large model's integers are tokens and masks, and stay as they are.
    """
    usual = example_sizes(graph, batch=2, other=13)
    whole = _is_cheap(graph, usual)
    signed = (v for v in graph.inputs if is_float(v.dtype) or (whole and v.dtype.kind == "i"))
    arrays = {v.name: ordinary[v.name] for v in signed if v.name in ordinary and not v.sequence}
    names = [name for name, array in arrays.items() if not (array < 0).any()]
    for drawn in _feeds(graph, usual, {}, 0, _Draws(graph, 0).negative) if names else ():
        feeds = {**ordinary, **{name: drawn[name] for name in names}}
        if _runs(graph, feeds):
            yield feeds


def _is_cheap(graph: Graph, sizes: Mapping[str, int]) -> bool:
    counts = [flops(node) for node in graph.nodes]
    known = (evaluate(count, sizes) for count in counts if symbols_of([count]) <= sizes.keys())
    return len(counts) <= _CHEAP_NODES and sum(known) <= _CHEAP_FLOPS


def _feeds(
    graph: Graph, base: Mapping[str, int], wish: Mapping[str, int], seed: int, draw: Draw
) -> Iterator[Mapping[str, Array]]:
    """At the sizes wished for, as far as the model takes them."""
    sizes: dict[str, int] = {}
    for name, size in itertools.chain(wish.items(), base.items()):
        with contextlib.suppress(InputError):
            example_sizes(graph, {name: size, **sizes})
            sizes.setdefault(name, size)
    feeds: dict[str, Any] = generate(graph, sizes, seed)
    for value in graph.inputs:
        if value.name in feeds and not value.sequence:
            array, limit = feeds[value.name], index_limit(graph, value, example_sizes(graph, sizes))
            drawn = draw(value, array)
            if is_integer(value.dtype):
                low, high = (-limit, limit - 1) if limit else (-np.inf, np.inf)
                drawn = np.clip(np.round(drawn), low, high)
                drawn = np.abs(drawn) if value.dtype.kind == "u" else drawn
            feeds[value.name] = np.asarray(drawn > 0 if value.dtype == bool else drawn).astype(value.dtype)
    if _ends(graph, feeds):
        yield feeds


def _ends(graph: Graph, feeds: Mapping[str, Array]) -> bool:
    """A loop may go on for ever on a zero or a negative number."""
    return not any(node.op == "loop" for node in graph.walk()) or _runs(graph, feeds)


def _runs(graph: Graph, feeds: Mapping[str, Array]) -> bool:
    try:
        with np.errstate(all="ignore"):
            run_graph(impatient_arrays(), graph, accept(graph, feeds))
    except CANNOT_RUN:
        return False
    return True


def _numbers(graph: Graph) -> list[float]:
    """Where ops change their ways: at round numbers, and at the graph's own thresholds."""
    scalars = (v.data.item() for n in graph.walk() for v in n.inputs if v.is_constant and v.size == 1)
    attributes = (a for node in graph.walk() for a in node.attrs.values() if isinstance(a, float))
    bounds = {x for x in (*scalars, *attributes) if isinstance(x, int | float) and 1e-3 < abs(x) < 128}
    return [*_ROUND_NUMBERS, *sorted(bounds.difference(_ROUND_NUMBERS))[:_MOST_BOUNDS]]


def _past_far_thresholds(graph: Graph) -> list[float]:
    """Numbers beyond the bounds that no draw reaches, such as a clip at 255 or the range of an int8."""
    bounds: set[Any] = set()
    for node in graph.walk() if not graph.data_symbols else ():  # there, a number may become a size
        if node.op in _THRESHOLD_OPS:
            bounds.update(
                node.attrs.values(), (v.data.item() for v in node.inputs if v.is_constant and v.size == 1)
            )
        elif node.op == "cast" and is_integer(node.output.dtype) and node.output.dtype.itemsize <= 2:
            bounds.add(int(np.iinfo(node.output.dtype).max))
    far = sorted(x for x in bounds if isinstance(x, int | float) and _LARGE / 2 < abs(x) <= _FARTHEST)
    return [1.5 * bound for bound in far[:_MOST_BOUNDS]]


def _filled(number: float, value: Value, like: Array) -> Array:
    return np.full(like.shape, number)


class _Draws:
    """Ways to fill an input, given an ordinary array for it."""

    def __init__(self, graph: Graph, seed: int) -> None:
        self._random, self._sized_by_data = np.random.default_rng(seed), bool(graph.data_symbols)
        self._numbers = [0, 0, *_numbers(graph)]

    def all(self, cheap: bool) -> list[Draw]:
        """A large model meets each case somewhere in one mixed draw."""
        if not cheap:
            return [self.tied, self.large]
        return [self.signed, self.tied, self.large, self.negative, self.positive]

    def signed(self, value: Value, like: Array) -> Array:
        return self._random.standard_normal(like.shape) * (1 if is_float(value.dtype) else 4)

    def negative(self, value: Value, like: Array) -> Array:
        return -self.positive(value, like)

    def positive(self, value: Value, like: Array) -> Array:
        return np.abs(self.signed(value, like)) + (not is_float(value.dtype))

    def tied(self, value: Value, like: Array) -> Array:
        return self._random.choice(self._numbers, like.shape)

    def large(self, value: Value, like: Array) -> Array:
        if self._sized_by_data and like.ndim < 2:  # it may multiply a size
            return self.signed(value, like)
        if is_integer(value.dtype) and value.dtype.itemsize == 1:
            return self._random.choice([np.iinfo(value.dtype).min, np.iinfo(value.dtype).max], like.shape)
        return self._random.uniform(-_LARGE, _LARGE, like.shape)
