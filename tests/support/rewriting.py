"""Graphs to rewrite: variations on a given one, random ones, and the check that a rewrite kept the result."""

import contextlib
import math

import numpy as np

from nnkit.errors import NNKitError
from nnkit.ir import DTYPES, Builder, Type, Value, emit, is_float
from nnkit.ir.text.parser import parse_example
from nnkit.ir.verifier import verify
from nnkit.ops import Arrays, build, run_graph
from nnkit.passes.rule import in_full
from nnkit.shapes import evaluate, symbol

NUMBERS = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, 6.0, -2.5, math.inf, -math.inf, math.nan)
UNARY = ("neg", "abs", "relu", "exp", "tanh", "sigmoid", "identity", "sqrt", "erf")
BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
REDUCTIONS = ("reduce_sum", "reduce_mean", "reduce_max", "reduce_min")
_MISFITS = (NNKitError, ArithmeticError, LookupError, TypeError, ValueError)


def graph_of(text):
    """A graph from the short form that rules' examples use."""
    return parse_example(in_full("g", text))


def ops(graph):
    return [node.op for node in graph.nodes]


def array(rng, shape, dtype, special=False):
    """Quarters, so that most arithmetic is exact. `special` mixes in NaN, infinities and signed zeros."""
    draws = np.random.default_rng(rng.getrandbits(32))
    data = draws.integers(-12, 13, shape)
    if not is_float(dtype):
        return np.asarray(data > 0 if dtype.kind == "b" else data).astype(dtype)
    data = np.where(draws.random(shape) < 0.1 * special, draws.choice(NUMBERS, shape), data / 4)
    return data.astype(dtype)


def assert_same_results(before, after, rng, **options):
    """Every value that both graphs name holds the same data, at several sizes."""
    assert results_compared(before, after, rng, **options), "no run gave a finite number to compare"


def results_compared(before, after, rng, sizes=(0, 1, 3, 4), special=(False, True)):
    """The same check, for a graph that may give no numbers. Returns how many finite ones it compared."""
    verify(after)
    assert [v.name for v in after.outputs] == [v.name for v in before.outputs]
    computed = [v for node in after.nodes for v in node.outputs if v.name in before]
    watched = (*after.outputs, *computed)
    narrow = any(is_float(v.dtype) and v.dtype.itemsize < 4 for v in before.values.values())
    tolerance, compared = 3e-2 if narrow else 1e-4, 0
    for size in sizes:
        bound = {name: rng.choice((size, size, 2)) for name in before.symbols}
        shapes = [[evaluate(dim, bound) for dim in value.shape] for value in before.inputs]
        for wild in special:
            feeds = [array(rng, s, v.dtype, wild) for s, v in zip(shapes, before.inputs, strict=True)]
            try:
                expected = _run(before, watched, feeds)
            except NNKitError:  # the graph does not take these sizes or indices
                continue
            for value, want, got in zip(watched, expected, _run(after, watched, feeds), strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype), value
                if not is_float(value.dtype):
                    np.testing.assert_array_equal(got, want, value.name)
                want, got = want.astype(np.float64), got.astype(np.float64)
                finite = np.sort(np.abs(want[np.isfinite(want)]))
                typical = finite[(finite.size - 1) // 2] if finite.size else 0  # a huge one excuses no other
                np.testing.assert_allclose(
                    got, want, tolerance, tolerance * max(typical, 1), err_msg=value.name
                )
                compared += finite.size
    return compared


def _run(graph, watched, feeds):
    ends = tuple(graph[value.name] for value in watched)
    return run_graph(
        Arrays(), type(graph)(graph.name, graph.inputs, graph.nodes, ends, graph.raw_constraints), feeds
    )


def variation(graph, rng):
    """The graph with a few things changed that a careless rule would overlook, or None if they do not fit."""
    if any(node.subgraphs for node in graph.nodes):
        return graph
    dtype = DTYPES[rng.choice(("f32",) * 6 + ("f16", "f64", "i32", "u8"))]
    rate = rng.choice((0.5, 1, 2)) / (len(graph.nodes) + 2)
    square = rng.choice((None, None, None, 1, 4))  # equal sizes hide mistakes about axes from the shapes

    def retyped(old):
        return dtype if old == np.float32 else old

    def resized(shape):
        return tuple(square if square and size != 1 else size for size in shape)

    def operand(value):
        if value not in values:
            data = np.resize(value.data, resized(value.shape))
            values[value] = _varied_constant(builder, data.astype(retyped(value.dtype)), rng, rate)
        if rng.random() < rate / 4:
            return rng.choice([emit(rng.choice(UNARY), values[value]), *values.values()])
        return values[value]

    with contextlib.suppress(*_MISFITS), Builder() as builder, np.errstate(all="ignore"):
        values = {v: builder.input(v.name, Type(retyped(v.dtype), resized(v.shape))) for v in graph.inputs}
        extra = []
        for node in graph.nodes:
            inputs, op = [operand(value) for value in node.inputs], node.op
            attrs = {key: _varied(a, rng) if rng.random() < rate else a for key, a in node.attrs.items()}
            if op in BINARY and rng.random() < 0.3:
                inputs.reverse()
            if rng.random() < rate / 2:
                op = rng.choice(next((kind for kind in (UNARY, BINARY, REDUCTIONS) if op in kind), [op]))
            results = emit(op, *inputs, **attrs)
            for old, new in zip(
                node.outputs, results if isinstance(results, tuple) else [results], strict=False
            ):
                values[old] = new
                if rng.random() < rate / 2:
                    extra.append(rng.choice((new, emit("abs", new))))
        varied = builder.finish(list(dict.fromkeys([*(values[value] for value in graph.outputs), *extra])))
        verify(varied)
        return varied
    return None


def _varied_constant(builder, data, rng, rate):
    if rng.random() < rate / 2:
        return builder.input("fed", Type(data.dtype, data.shape))
    if rng.random() < rate:
        shape = rng.choice(
            ((1, *data.shape), (*data.shape, 1), data.shape[::-1], (), (4,), (4, 1), (1, 1, 1, 1))
        )
        data = np.resize(data, shape)
    if rng.random() < rate and data.size:
        data = data.copy()
        data.flat[rng.choice((0, slice(None)))] = np.asarray(rng.choice(NUMBERS)).astype(data.dtype)
    return builder.constant(data)


def _varied(attribute, rng):
    if isinstance(attribute, tuple):
        if rng.random() < 0.3:
            return tuple(rng.sample(attribute, len(attribute)))
        return tuple(_varied(item, rng) if rng.random() < 0.6 else item for item in attribute)
    if isinstance(attribute, bool):
        return not attribute
    if isinstance(attribute, int):
        return attribute + rng.choice((-2, -1, 1, 2))
    if isinstance(attribute, np.dtype):
        return DTYPES[rng.choice(("bool", "f16", "f32", "f64", "i32", "i64"))]
    return attribute


def random_graph(rng, steps=12):
    """A graph in which ops of a kind tend to follow one another, as rules need."""
    dtype = DTYPES[rng.choice(("f32",) * 5 + ("i32",))]
    with Builder() as builder:
        shape = [rng.choice((1, 2, 3, 4, 4, symbol("n"), symbol("m"))) for _ in range(rng.randint(1, 4))]
        values = [builder.input(name, Type(dtype, tuple(shape))) for name in "xz"]
        menu = rng.sample(_STEPS, rng.randint(2, 6))
        for _ in range(steps):
            x = values[-1] if rng.random() < 0.75 else rng.choice(values)
            nodes, constraints = len(builder.nodes), len(builder.facts.constraints)
            try:
                with np.errstate(all="ignore"):
                    values.append(rng.choice(menu)(rng, x, values))
            except _MISFITS:
                del builder.nodes[nodes:]
                builder.facts.forget(constraints)
        return builder.finish(list(dict.fromkeys([values[-1], *rng.sample(values, rng.randint(0, 2))])))


def _constant_for(rng, x):
    shape = [size if isinstance(size, int) and rng.random() < 0.4 else 1 for size in x.shape]
    shape = shape[rng.randint(0, x.rank) :]
    if rng.random() < 0.5:
        return build.constant(np.full(shape, rng.choice(NUMBERS[:9])).astype(x.dtype))
    return build.constant(array(rng, shape, x.dtype))


def _binary(rng, x, values):
    other = _constant_for(rng, x) if rng.random() < 0.6 else rng.choice(values)
    return emit(rng.choice(BINARY[:3] + BINARY[4:]), *rng.sample([x, other], 2))


def _where(rng, x, values):
    test = emit(rng.choice(("less", "less_equal", "equal")), *rng.sample([x, _constant_for(rng, x)], 2))
    return emit("where", rng.choice((test, ~test)), *rng.sample([x, x * _constant_for(rng, x)], 2))


def _reshape(rng, x, values):
    at, shape = rng.randint(0, x.rank), list(x.shape)
    merged = [*shape[:at], math.prod(shape[at : at + 2]), *shape[at + 2 :]]
    halved = [*shape[:at], 2, shape[at] // 2, *shape[at + 1 :]] if shape[at : at + 1] == [4] else shape
    options = (
        merged,
        halved,
        [*shape[:at], 1, *shape[at:]],
        [size for size in shape if size != 1],
        shape[::-1],
    )
    return emit("reshape", x, shape=rng.choice(options))


def _slice(rng, x, values):
    start, stop = (rng.choice((None, None, 0, 1, 2, -1, -2, 9)) for _ in range(2))
    return build.slice_axis(x, rng.randrange(x.rank), start, stop, rng.choice((1, 1, 1, 2, -1)))


def _split(rng, x, values):
    axis = rng.randrange(x.rank)
    cut = [build.slice_axis(x, axis, 0, 1), build.slice_axis(x, axis, 1)]
    values += (
        rng.choice((cut, emit("split", x, axis=axis, sizes=(1, x.shape[axis] - 1))))
        if x.shape[axis] == 4
        else cut
    )
    return rng.choice((values[-1], build.concat(values[-2:], axis)))


def _pad(rng, x, values):
    pads = [rng.choice(((0, 0), (0, 0), (0, 0), (1, 0), (1, 1), (-1, 2))) for _ in x.shape]
    return emit("pad", x, pads=pads, value=rng.choice((0, 0, 2, -math.inf)) if is_float(x.dtype) else 0)


def _window(rng, x, values):
    count, layout = x.rank - 2, rng.choice(("channels_first", "channels_last"))
    pad, channels = rng.choice((0, 1)), x.shape[1 if layout == "channels_first" else -1]
    attrs = {
        "strides": (1,) * count,
        "dilations": (1,) * count,
        "pads": ((pad, 0),) * count,
        "layout": layout,
    }
    op = rng.choice(("conv", "conv", "conv_transpose", "max_pool", "avg_pool"))
    if op.endswith("pool"):
        return emit(op, x, window=(rng.choice((1, 2, 3)),) * count, **attrs)
    groups = rng.choice((1, channels, 2))
    shape = (channels, channels // groups, *(2,) * count)
    weights = array(rng, shape if layout == "channels_first" else shape[::-1], x.dtype)
    return emit(
        op, x, weights, *[array(rng, [channels], x.dtype)][: rng.randint(0, 1)], groups=groups, **attrs
    )


def _batch_norm(rng, x, values):
    axis = rng.randrange(x.rank)
    vectors = [array(rng, [x.shape[axis]], x.dtype) for _ in range(3)]
    return emit("batch_norm", x, *vectors, np.full(x.shape[axis], 4, x.dtype), axis=axis, epsilon=0.0)


def _gather(rng, x, values):
    axis = rng.randrange(x.rank)
    counted = emit("iota", size=x.shape[axis])
    options = (
        counted,
        build.unsqueeze(counted, 0),
        *map(np.array, (0, -1, [0, 1], [-2, -1], [-1, 0], [0, 0])),
    )
    return emit("gather", x, rng.choice(options), axis=axis)


def _scatter(rng, x, values):
    depth = rng.randint(1, x.rank)
    lines = [
        rng.choice((emit("iota", size=n), emit("iota", size=n), np.array([0]), np.array([-1])))
        for n in x.shape[:depth]
    ]
    lines = [line if isinstance(line, Value) else build.constant(line) for line in lines]
    order = rng.choice((list(range(depth)), rng.sample(range(depth), depth)))
    grid = [lines[axis].shape[0] for axis in order]
    columns = [
        build.reshape(line, [n if a == axis else 1 for a, n in zip(order, grid, strict=True)])
        for axis, line in enumerate(lines)
    ]
    indices = build.stack([build.broadcast(column, grid) for column in columns], depth)
    read = emit("gather_nd", x, indices)
    return rng.choice((read, emit("scatter_nd", x, indices, read + 1)))


def _some_axes(rng, x):
    return rng.sample(range(x.rank), rng.randint(1, x.rank))


def _transpose(rng, x, values):
    return emit("transpose", x, perm=rng.choice((rng.sample(range(x.rank), x.rank), range(x.rank)[::-1])))


_STEPS = (
    *(_binary, _binary, _where, _reshape, _reshape, _slice, _split, _pad, _window, _window, _batch_norm),
    *(_gather, _scatter, _transpose, _transpose, _transpose),
    lambda rng, x, _: emit(rng.choice(("neg", "abs", "relu", "identity", "floor", "sign")), x),
    lambda rng, x, _: emit("clip", x, low=rng.choice((None, 0, -1, 2)), high=rng.choice((None, 1, 6))),
    lambda rng, x, _: emit(
        "cast", x, dtype=DTYPES[rng.choice(("f32", "f32", "f64", "i32", "i64", "i8", "bool"))]
    ),
    lambda rng, x, _: emit(
        "broadcast", x, shape=[rng.choice((1, 2)), *(3 if n == 1 else n for n in x.shape)][-4:]
    ),
    lambda rng, x, _: emit(rng.choice(REDUCTIONS), x, axes=_some_axes(rng, x), keepdims=rng.random() < 0.6),
    lambda rng, x, _: emit(rng.choice(("softmax", "cumulative")), x, axis=rng.randrange(x.rank)),
    lambda rng, x, _: x @ array(rng, (x.shape[-1], rng.choice((1, 4))), x.dtype),
    lambda rng, x, _: x + build.cast(emit("reduce_sum", emit("shape", x) * 2, axes=(0,)), x.dtype),
    lambda rng, x, values: emit("concat", x, rng.choice(values), axis=rng.randrange(x.rank)),
)
