"""Float arithmetic is IEEE 754's, whatever algebra XLA would like to do. NumPy's own is the oracle."""

import jax
import numpy as np
import pytest

import nnkit as nk
from nnkit.ops import JaxArrays, run_graph
from tests.support.runtime import BACKENDS

F32 = np.float32
DIVISORS = np.arange(1, 65, dtype=F32)
MULTIPLES = DIVISORS[:, None] * DIVISORS  # every row and every column divides evenly
MAGIC = F32(1.5 * 2**23)  # adding it rounds to a whole number
X = F32([0.3, 1.7, -2.5, 100, 1e20, 1e30, -1, np.inf, np.nan])


def graph_of(inputs, body, **constants):
    lines = [f"{name}: {nk.ir.Type(a.dtype, a.shape)} = const" for name, a in constants.items()]
    return nk.parse(
        f"graph({inputs}) {{ {chr(10).join([*lines, *body.split('; ')])}\n return y }}", constants
    )


def ways_to_run(graph, *arrays):
    for backend in BACKENDS:
        yield nk.compile(graph, backend=[backend, "numpy"], optimize=False)(*arrays)
    yield nk.compile(graph, backend="xla")(*arrays)
    yield jax.jit(nk.to_jax(graph))(*arrays)


@pytest.mark.parametrize("divisor", [np.array(F32(41)), DIVISORS, DIVISORS[:, None]], ids=np.shape)
def test_whole_quotients_stay_whole(divisor):
    x = MULTIPLES * divisor
    fixed = graph_of("x: f32[64, 64]", "y = div(x, d)", d=divisor)
    fed = graph_of(f"x: f32[64, 64], d: f32{list(divisor.shape)}", "y = div(x, d)")
    for y in (*ways_to_run(fixed, x), *ways_to_run(fed, x, divisor)):
        np.testing.assert_array_equal(y, MULTIPLES)


def test_vmap_does_not_bring_the_reciprocal_back():
    f = nk.to_jax(graph_of("x: f32[]", "y = div(x, d)", d=np.array(F32(41))))
    np.testing.assert_array_equal(jax.jit(jax.vmap(f))(41 * DIVISORS), DIVISORS)


@pytest.mark.parametrize(
    "call",
    [
        "reduce_mean(x, axes=(2,), keepdims=True)",
        "avg_pool(x, window=(41,), strides=(1,), pads=((0, 0),), dilations=(1,))",
    ],
)
def test_the_mean_of_one_repeated_whole_number_is_that_number(call):
    x = np.broadcast_to(DIVISORS[:, None, None], (64, 2, 41)).copy()
    for y in ways_to_run(graph_of("x: f32[64, 2, 41]", f"y = {call}"), x):
        np.testing.assert_array_equal(y, x[..., :1])


def test_a_scale_for_each_channel_keeps_the_ties_of_quantize():
    steps = np.arange(64, dtype=F32)[:, None] + 0.5
    graph = graph_of("x: f32[64, 64]", "y = quantize(x, s, z, axis=1)", s=DIVISORS, z=np.zeros(64, np.int8))
    for y in ways_to_run(graph, steps * DIVISORS):
        np.testing.assert_array_equal(y, np.broadcast_to(steps.round(), (64, 64)))


def test_the_formula_for_a_gpus_division_rounds_correctly():
    a, b = np.random.default_rng(0).standard_normal((2, 100_000), F32)
    a[: X.size], b[: X.size], b[-2:] = X, X[::-1], (0, np.inf)
    graph = graph_of("a: f32[n], b: f32[n]", "y = div(a, b)")
    with jax.enable_x64(True), np.errstate(all="ignore"):
        (y,) = jax.jit(lambda *arrays: run_graph(JaxArrays(platform="gpu"), graph, arrays))(a, b)
        np.testing.assert_array_equal(y, a / b)


CHAINS = {
    "t = add(x, c); y = sub(t, c)": lambda x: (x + MAGIC) - MAGIC,
    "t = sub(c, x); n = neg(c); y = add(t, n)": lambda x: (MAGIC - x) - MAGIC,
    "w = broadcast(c, shape=(n,)); t = add(x, w); y = sub(t, w)": lambda x: (x + MAGIC) - MAGIC,
    "t = mul(x, big); y = mul(t, small)": lambda x: x * F32(1e20) * F32(1e-20),
    "t = div(x, small); y = div(t, big)": lambda x: x / F32(1e-20) / F32(1e20),
    "t = exp(x); y = log(t)": lambda x: np.log(np.exp(x)),
    "t = exp(x); y = div(t, t)": lambda x: np.exp(x) / np.exp(x),
    "t = exp(x); n = neg(x); u = exp(n); v = add(u, small); y = mul(t, v)": (
        lambda x: np.exp(x) * (np.exp(-x) + F32(1e-20))
    ),
    "t = mul(x, x); y = sqrt(t)": lambda x: np.sqrt(x * x),
    "t = rsqrt(x); y = mul(t, t)": lambda x: (1 / np.sqrt(x)) ** 2,
    "m = less(x, c); t = cast(m, dtype=f32); y = mul(t, x)": lambda x: (x < MAGIC).astype(F32) * x,
}


@pytest.mark.parametrize("body", CHAINS)
def test_two_ops_are_not_merged_into_one(body):
    numbers = {"c": MAGIC, "big": F32(1e20), "small": F32(1e-20)}
    graph = graph_of("x: f32[n]", body, **{name: np.array(number) for name, number in numbers.items()})
    with np.errstate(all="ignore"):
        expected = CHAINS[body](X)
    for y in ways_to_run(graph, X):
        np.testing.assert_allclose(y, expected, rtol=1e-5)


TINY = np.array(F32(1e-38))
HUGE = F32([1e38, 1])
GUARDS = {
    "t = add(x, tiny); y = log(t)": lambda x: np.log(x + TINY),
    "t = maximum(x, tiny); r = reshape(t, shape=(2,)); y = div(x, r)": lambda x: x / np.maximum(x, TINY),
    "t = clip(x, low=1e-38); y = rsqrt(t)": lambda x: 1 / np.sqrt(np.maximum(x, TINY)),
    "t = add(x, mixed); y = log(t)": lambda x: np.log(x + F32([TINY, 1])),
    "t = mul(x, mixed); u = mul(t, huge); y = exp(u)": lambda x: np.exp(x * F32([TINY, 1]) * HUGE),
    "y = less(x, tiny)": lambda x: x < TINY,
}


@pytest.mark.parametrize("body", GUARDS)
def test_xla_declines_all_that_a_subnormal_guard_passes_through(body):
    graph, x = graph_of("x: f32[2]", body, tiny=TINY, mixed=F32([TINY, 1]), huge=HUGE), F32([0, 2])
    for backend in BACKENDS:
        y = nk.compile(graph, backend=["xla:cpu" if backend == "xla" else backend, "numpy"])(x)
        np.testing.assert_allclose(y, GUARDS[body](x), rtol=1e-6)
    with pytest.raises(nk.NNKitError, match=r"subnormal number from .*numpy"):
        nk.compile(graph, backend="xla:cpu")
    if jax.default_backend() == "cpu":
        with pytest.raises(nk.NNKitError, match="subnormal"):
            nk.to_jax(graph)


def test_subnormals_among_ordinary_weights_stay_on_xla():
    scale, w, x = F32([1e-40, 2]), F32([[1e-41, 1], [3, 4]]), F32([[1, 2]])
    graph = graph_of("x: f32[1, 2]", "s = mul(x, k); r = relu(s); y = matmul(r, w)", k=scale, w=w)
    np.testing.assert_allclose(nk.compile(graph, backend="xla", optimize=False)(x), x * scale @ w)


@pytest.mark.parametrize("backend", ["numpy", "xla"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_traced_top_k_orders_nans_and_zeros_as_jax_does(backend, dtype):
    x = F32([0.5, -np.nan, -0.0, np.nan, 0, -np.inf, np.inf, -1]).astype(dtype)
    order = nk.compile(nk.trace(lambda x: jax.lax.top_k(x, 8)[1], x), backend=backend)(x)
    np.testing.assert_array_equal(order, jax.lax.top_k(x, 8)[1])
