import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from tests.support import models
from tests.support.tracing import assert_same

X = nk.spec("f32[b, 4]")
x = np.random.default_rng(0).standard_normal((3, 4), np.float32)
LOOKUP = """graph lookup(ids: i64[n]) {
  table: f32[3, 4] = const
  big: i64[] = const 1099511627776
  rows = gather(table, ids, axis=0)
  best = argmax(rows, axis=1)
  wide = add(best, big)
  return rows, wide
}"""


def test_jit_vmap_and_grad_match_the_function():
    model, image = nk.zoo.convnet, np.random.default_rng(0).standard_normal((2, 28, 28, 1), np.float32)
    f, params = nk.to_jax(model()), model.init()
    assert_same(jax.jit(jax.vmap(f))(image[:, None])[:, 0], jax.jit(model.apply)(params, image))
    ours = jax.jit(jax.grad(lambda weights: (f.apply(weights, image) ** 2).mean()))(f.weights)
    theirs = jax.jit(jax.grad(lambda params: (model.apply(params, image) ** 2).mean()))(params)
    assert_same(ours, {f"{layer}/{name}": g for layer in theirs for name, g in theirs[layer].items()})


def test_int64_model_leaves_the_configuration_alone():
    f, ids = nk.to_jax(nk.parse(LOOKUP, constants={"table": x})), np.array([2, 0, 2])
    for function in (f, jax.jit(f), jax.vmap(lambda i: jax.tree.map(lambda y: y[0], f(i[None])))):
        assert_same(function(ids)[0], x[ids])
    for function in (f, jax.jit(f)):
        assert np.asarray(function(ids)[1]).tolist() == (x[ids].argmax(1) + 2**40).tolist()
    gradient = jax.jit(jax.grad(lambda weights, ids: f.apply(weights, ids)[0].sum()))(f.weights, ids)
    assert gradient["table"][:, 0].tolist() == [1, 0, 2]
    assert not jax.config.jax_enable_x64


def test_index_out_of_range_is_an_error_or_nan():
    f = nk.to_jax(nk.parse(LOOKUP, constants={"table": x}))
    with pytest.raises(nk.NNKitError, match="index 3"):
        f(np.array([3]))
    rows, wide = jax.jit(f)(np.array([3]))
    assert np.isnan(rows).all() and np.asarray(wide).tolist() == [-(2**63)]


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g / g.shape[0],))


@jax.custom_jvp
def straight_round(x):
    return jnp.round(x)


straight_round.defjvp(lambda xs, ts: (jnp.round(xs[0]), ts[0]))


@pytest.mark.parametrize("special", [reversed_gradient, straight_round, jax.lax.stop_gradient])
def test_own_derivatives_are_kept(special):
    def loss(w, x):
        return (special(x * w) * x * w + 0.0).mean()

    expected = jax.grad(loss, (0, 1))(x[0], x)
    graph = nk.trace(loss, x[0], X, const_argnums=0)
    assert_same(
        jax.jit(jax.grad(nk.to_jax(graph).apply, (0, 1)))({"w": x[0]}, x), ({"w": expected[0]}, expected[1])
    )
    assert_same(nk.compile(nk.trace(jax.grad(loss, (0, 1)), x[0], X), backend="numpy")(x[0], x), expected)


def test_rewritten_graph_refuses_to_lose_a_derivative():
    f = nk.to_jax(nk.optimize(nk.trace(lambda x: (straight_round(x) * x + 0.0).sum(), X)))
    assert_same(f(x), (x.round() * x).sum())
    with pytest.raises(nk.NNKitError, match="its own derivatives"):
        jax.grad(f)(x)


def test_jaxs_own_derivative_rules_survive_rewriting():
    def loss(x):
        return jax.nn.logsumexp(jax.nn.relu(x) + jax.nn.softmax(x) + jax.nn.softplus(x))

    with_zeros = np.where(x > 1, 0, x)
    assert_same(jax.grad(nk.to_jax(nk.optimize(nk.trace(loss, X))))(with_zeros), jax.grad(loss)(with_zeros))


def test_bad_calls_are_explained():
    f = nk.to_jax(nk.parse(LOOKUP, constants={"table": x}))
    found = nk.to_jax(nk.parse("graph g(x: f32[n]) {\n y = nonzero(x)\n return y\n}"))
    for call, message in [
        (lambda: f(), r"takes \(ids\)"),
        (lambda: f(x[0]), "must be i64"),
        (lambda: f(np.ones((1, 1), int)), "rank 2"),
        (lambda: f.apply({"tabel": x}, [0]), "'table'"),
        (lambda: f.apply({"table": x.T}, [0]), r"\(4, 3\)"),
        (lambda: jax.jit(found)(x[0]), "nonzero"),
    ]:
        with pytest.raises(nk.NNKitError, match=message):
            call()


def test_gradient_step_on_resnet50_lowers_a_loss(model_path):
    f = nk.to_jax(nk.load(model_path("resnet50"), shapes={"pixel_values": "1, 3, height, width"}))
    image = models.feeds("resnet50")["pixel_values"][..., :64, :64]
    step = jax.jit(
        jax.value_and_grad(lambda weights: -jax.nn.log_softmax(f.apply(weights, image).ravel())[7])
    )
    loss, gradient = step(f.weights)
    length = sum(np.square(g).sum() for g in gradient.values())
    assert (
        step({name: w - 0.1 / length * np.asarray(gradient[name]) for name, w in f.weights.items()})[0] < loss
    )


def test_a_sum_over_a_product_with_one_repeated_number_is_right_under_the_callers_jit():
    """JAX 0.10 gets that wrong on a CPU. Here it takes folding the signs into the weights to make it."""
    x = np.random.default_rng(0).normal(size=(200, 200)).astype("f4")
    signs = np.sign(x[0])
    w = np.tile(signs, (200, 1))
    f = nk.to_jax(nk.optimize(nk.trace(lambda x: (x @ w * signs).sum(1), x)))
    assert [np.unique(weight).tolist() for weight in f.weights.values()] == [[1]]
    np.testing.assert_allclose(jax.jit(f)(x), 200 * x.sum(1), atol=0.02)

    layer = nk.to_jax(nk.optimize(nk.trace(lambda x: x @ w * signs, x)))
    row_sums = jax.jit(lambda y: jax.vjp(layer, x)[1](y)[0].sum(1))
    np.testing.assert_allclose(row_sums(x), 200 * x.sum(1), atol=0.02)


def test_attention_over_keys_of_one_repeated_number_is_right_under_the_callers_jit():
    graph = nk.parse("""graph(q: f32[200, 200], v: f32[200, 200]) { c: f32[] = const 0.5
      k = broadcast(c, shape=(200, 200))\n y = attention(q, k, v, scale=1.0)\n return y }""")
    q, v = np.random.default_rng(0).standard_normal((2, 200, 200), np.float32)
    np.testing.assert_allclose(jax.jit(nk.to_jax(graph))(q, v), np.tile(v.mean(0), (200, 1)), atol=1e-4)
