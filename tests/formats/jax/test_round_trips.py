"""What a function keeps through rewrites, files and `nk.to_jax`: derivatives, precision and faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from tests.support import models
from tests.support.tracing import assert_same

x = np.random.default_rng(0).standard_normal((4, 4), np.float32)


def reloaded(graph, folder):
    nk.save(graph, folder / "graph.nnk")
    return nk.load(folder / "graph.nnk")


def lookup(call, result):
    text = f"graph(i: i64[n, 1]) {{ table: f32[4, 4] = const\n rows = {call}\n y = {result}\n return y }}"
    return nk.to_jax(nk.parse(text, {"table": x}))


@pytest.mark.parametrize(
    "stop",
    [
        jax.lax.stop_gradient,
        jax.vmap(jax.lax.stop_gradient),
        lambda x: jax.tree.map(jax.lax.stop_gradient, x),
    ],
)
def test_stop_gradient_survives_rewrites_and_a_file(stop, tmp_path):
    def loss(w, x):
        return (stop(x @ w) * x * w + stop(w) * x + 0.0).sum()

    f = nk.to_jax(reloaded(nk.optimize(nk.trace(loss, x.T, x, const_argnums=0)), tmp_path))
    by_weights, by_input = jax.grad(loss, (0, 1))(x.T, x)
    assert_same(jax.grad(f.apply, (0, 1))(f.weights, x), ({"w": by_weights}, by_input))
    assert_same(jax.jacfwd(f)(x), by_input)


def test_a_program_and_an_onnx_file_do_without_stop_gradient(tmp_path):
    graph = nk.trace(lambda x: jnp.exp(jax.lax.stop_gradient(x)), x)
    assert [node.op for node in nk.compile(graph, backend="numpy").graph.nodes] == ["exp"]
    nk.save(graph, tmp_path / "model.onnx")
    assert_same(models.onnx_runtime(tmp_path / "model.onnx", {"x": x})["output"], jnp.exp(x))


@pytest.mark.parametrize("is_softmax", [True, False])
def test_a_held_maximum_is_released_only_inside_a_softmax(is_softmax):
    def function(x):
        powers = jnp.exp(x - jax.lax.stop_gradient(x.max(1, keepdims=True)))
        return powers / powers.sum(1, keepdims=True) if is_softmax else powers

    graph = nk.optimize(nk.trace(function, x))
    assert ([node.op for node in graph.nodes] == ["softmax"]) == is_softmax
    assert_same(jax.jacrev(nk.to_jax(graph))(x), jax.jacrev(function)(x))


def straight_through(way):
    function = (jax.custom_vjp if way == "defvjp" else jax.custom_jvp)(jnp.floor)
    rules = {
        "defvjp": (lambda x: (jnp.floor(x), None), lambda _, g: (g,)),
        "defjvp": (lambda xs, tangents: (jnp.floor(*xs), *tangents),),
        "defjvps": (lambda tangent, result, x: tangent,),
    }
    getattr(function, way)(*rules[way])
    return lambda x: function(x).sum()


@pytest.mark.parametrize("way", ["defvjp", "defjvp", "defjvps"])
def test_a_save_that_would_change_a_derivative_is_refused(way, tmp_path):
    graph = nk.trace(straight_through(way), x)
    assert_same(jax.grad(nk.to_jax(graph))(x), np.ones_like(x))
    for version in (graph, nk.optimize(graph)):
        with pytest.raises(nk.NNKitError, match=r"custom_jvp or custom_vjp.*\.onnx"):
            nk.save(version, tmp_path / "graph.nnk")
    assert not list(tmp_path.iterdir())


def test_jaxs_own_rules_can_be_saved(tmp_path):
    def loss(x):
        return jax.nn.logsumexp(jax.nn.relu(x) + jax.nn.relu6(x) + jax.nn.softplus(x))

    assert_same(jax.grad(nk.to_jax(reloaded(nk.trace(loss, x), tmp_path)))(x), jax.grad(loss)(x))


@pytest.mark.parametrize(
    ("precision", "wanted"), [(None, "DEFAULT"), ("high", "HIGH"), ("highest", "HIGHEST")]
)
def test_the_traced_precision_comes_back(precision, wanted, tmp_path):
    def layers(x):
        y = jnp.matmul(x, np.eye(4, dtype="float32"), precision=precision) + 1
        return jax.lax.conv(y[None, None], x[None, None], (1, 1), "SAME", precision=precision).sum()

    f = nk.to_jax(reloaded(nk.optimize(nk.trace(layers, x)), tmp_path))
    text = jax.jit(jax.grad(f)).trace(x).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line or "convolution" in line]
    assert len(products) > 2 and all(f"{wanted}]" in line or f"{wanted}>" in line for line in products)


@pytest.mark.parametrize(
    "call", ["gather(table, i, axis=0)", "gather_nd(table, i)", "gather_elements(table, i, axis=0)"]
)
@pytest.mark.parametrize("indices", [[[1], [99]], [[-5]]])
def test_a_bad_index_spoils_the_gradient_too(call, indices):
    f = lookup(call, "neg(rows)")
    step = jax.jit(jax.value_and_grad(lambda weights, i: f.apply(weights, i).sum()))
    loss, gradient = step(f.weights, np.array(indices))
    assert np.isnan(loss) and np.isnan(gradient["table"]).any()


@pytest.mark.parametrize("result", ["argmax(rows, axis=1)", "less(rows, rows)"])
def test_a_bad_index_raises_where_no_output_can_be_nan(result):
    f = lookup("gather_nd(table, i)", result)
    good = np.array([[3], [0]])
    for function in (jax.jit(f), jax.jit(jax.vmap(lambda i: f(i[None])[0]))):
        np.testing.assert_array_equal(function(good), f(good))
        with pytest.raises(Exception, match="index is out of range"):
            jax.block_until_ready(function(good + 1))


def test_a_function_that_calls_to_jax_is_traced_without_its_precautions():
    model = nk.optimize(nk.trace(lambda y: jnp.mean(y @ x, 1) / 3, x))
    again = nk.optimize(nk.trace(nk.to_jax(model), x))
    assert [node.op for node in again.nodes] == [node.op for node in model.nodes]
    assert_same(nk.compile(again, backend="numpy")(x), (x @ x).mean(1) / 3)
