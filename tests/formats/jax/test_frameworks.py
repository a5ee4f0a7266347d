"""Models as people write them end in core ops alone, keep their layers' names, and export."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from tests.support import models
from tests.support.tracing import SIZES, assert_same, example, opaque_ops, reference

linen = pytest.importorskip("flax.linen")
eqx = pytest.importorskip("equinox")


def random_like(tree):
    """Parameters for an abstract model: running each framework's initialisers would take seconds."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
        return jnp.asarray(rng.uniform(0.01, 0.3, leaf.shape).astype(leaf.dtype)) if is_abstract else leaf

    return jax.tree.map(fill, tree)


class Convolutional(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.BatchNorm(use_running_average=True)(linen.Conv(4, (3, 3), name="stem")(x)))
        x = linen.max_pool(linen.Conv(4, (3, 3), 2, feature_group_count=4)(x), (2, 2), (2, 2), "SAME")
        x = linen.avg_pool(linen.ConvTranspose(4, (2, 2), (2, 2))(x), (2, 2), count_include_pad=False)
        return linen.Dense(3)(linen.Dropout(0.1, deterministic=True)(linen.GroupNorm(2)(x)).mean((1, 2)))


class Language(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(10, 8)
        x = embed(ids) + linen.Embed(16, 8)(jnp.arange(ids.shape[1]))
        x += linen.MultiHeadDotProductAttention(2)(linen.LayerNorm()(x), mask=linen.make_causal_mask(ids))
        x += linen.Dense(8)(linen.gelu(linen.RMSNorm()(x), approximate=False))
        return embed.attend(linen.RNN(linen.LSTMCell(8))(x))


class Equinox(eqx.Module):
    layers: list
    attention: eqx.nn.MultiheadAttention
    embed: eqx.nn.Embedding
    head: eqx.nn.MLP

    def __init__(self, key):
        self.layers = [eqx.nn.Conv2d(3, 4, 3, key=key), eqx.nn.GroupNorm(2, 4), eqx.nn.MaxPool2d(2, 2)]
        self.layers += [jax.nn.gelu, eqx.nn.AvgPool2d(2, 1)]
        self.attention = eqx.nn.MultiheadAttention(2, 4, key=key)
        self.embed, self.head = eqx.nn.Embedding(4, 4, key=key), eqx.nn.MLP(4, 3, 5, 1, key=key)

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        x = x.reshape(4, -1) + jax.vmap(self.embed)(jnp.arange(4))
        return self.head(self.attention(x, x, x).mean(0))


def from_linen(model, spec):
    sample = example(spec, SIZES[0], np.random.default_rng(0))
    variables = random_like(jax.eval_shape(model.init, jax.random.key(0), sample))
    return nk.trace(model.apply, variables, spec, const_argnums=0), lambda x: model.apply(variables, x)


def from_nnx(spec):
    # NNX uses JAX's private names, so it may fail to import beside a newer JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Nnx(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.embed, self.norm = nnx.Embed(10, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.convs = nnx.List([nnx.Conv(8, 8, 3, rngs=rngs) for _ in range(2)])

        def __call__(self, ids):
            x = self.attention(self.norm(self.embed(ids)))
            for conv in self.convs:
                x = nnx.silu(conv(x))
            return x

    model = random_like(nnx.eval_shape(Nnx))
    return nk.trace(model, spec), model


def from_equinox(spec):
    model = random_like(eqx.filter_eval_shape(Equinox, jax.random.key(0)))
    return nk.trace(jax.vmap(model), spec), jax.vmap(model)


MODELS = {
    "linen images": (
        lambda s: from_linen(Convolutional(), s),
        "f32[b, 8, 8, 3]",
        "params/stem/kernel",
        "stem",
    ),
    "linen text": (lambda s: from_linen(Language(), s), "i32[b, n]", "params/Embed_0/embedding", "query"),
    "nnx": (from_nnx, "i32[b, n]", "convs/1/kernel", "attention"),
    "equinox": (from_equinox, "f32[b, 3, 8, 8]", "head/layers/0/weight", "head"),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_traces_runs_and_exports(name, tmp_path):
    pytest.importorskip("onnxruntime")
    make, spec, weight, layer = MODELS[name]
    graph, function = make(nk.spec(spec))
    assert not opaque_ops(graph)
    assert weight in graph.constants and any(layer in node.scope for node in graph.nodes)
    nk.save(nk.optimize(graph), tmp_path / "model.onnx")
    program = nk.compile(graph, backend="numpy", optimize=False)
    for sizes in SIZES:
        x = example(nk.spec(spec), sizes, np.random.default_rng(1))
        expected = reference(function)(x)
        assert_same(program(x), expected, 2e-3)
        assert_same(
            models.onnx_runtime(tmp_path / "model.onnx", {graph.inputs[0].name: x})["output"], expected, 2e-3
        )


def optimized_ops(function, spec, tmp_path):
    """The ops that a function optimises to, once ONNX Runtime has found that they compute the same."""
    pytest.importorskip("onnxruntime")
    graph = nk.optimize(nk.trace(lambda x: function(x), nk.spec(spec)))
    nk.save(graph, tmp_path / "model.onnx")
    x = example(nk.spec(spec), SIZES[1], np.random.default_rng(0))
    assert_same(
        models.onnx_runtime(tmp_path / "model.onnx", {"x": x})["output"], reference(function)(x), 1e-4
    )
    return [node.op for node in graph.nodes]


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("f32[b, n, 3, 8]", {"num_groups": 4}),
        ("f32[b, n, 8]", {"num_groups": 1}),
        ("f32[b, n, 8]", {"num_groups": 8}),
        ("f32[1, 4, 8]", {"num_groups": 1}),
        ("f32[1, 4, 8]", {"num_groups": 2, "use_fast_variance": False, "use_bias": False}),
        ("f32[b, 8]", {"num_groups": 2, "use_scale": False}),
    ],
)
def test_group_norm_becomes_one_norm(spec, options, tmp_path):
    _, function = from_linen(linen.GroupNorm(**options), nk.spec(spec))
    assert [op for op in optimized_ops(function, spec, tmp_path) if op != "reshape"] == ["layer_norm"]


@pytest.mark.parametrize("tiled", ["mean", "variance"])
def test_statistics_that_are_spread_in_another_order_make_no_group_norm(tiled, tmp_path):
    def lookalike(x):
        def spread(name, statistic):
            wide = statistic[:, None, :] if name == tiled else statistic[:, :, None]
            return jnp.broadcast_to(wide, (2, 3, 3)).reshape(2, 9)

        groups = x.reshape(2, 3, 3)
        variance = jnp.square(groups).mean(2) - jnp.square(groups.mean(2))
        return (x - spread("mean", groups.mean(2))) * jax.lax.rsqrt(spread("variance", variance) + 0.1)

    assert "layer_norm" not in optimized_ops(lookalike, "f32[2, 9]", tmp_path)


@pytest.mark.parametrize("spec", ["f32[b, n, 4, 8]", "f32[1, 4, 4, 8]"])
@pytest.mark.parametrize(("key_heads", "is_causal"), [(4, False), (4, True), (2, False)])
def test_the_attention_that_nnx_calls_is_recognised(spec, key_heads, is_causal, tmp_path):
    def attend(x):
        keys = jnp.sin(x[:, :, :key_heads])
        return jax.nn.dot_product_attention(x, keys, jnp.cos(keys), is_causal=is_causal)

    assert ("attention" if key_heads == 4 else "softmax") in optimized_ops(attend, spec, tmp_path)


def test_a_maximum_in_another_order_makes_no_softmax(tmp_path):
    def lookalike(x):
        powers = jnp.exp(x.transpose(1, 0, 2) - x.max(2, keepdims=True))
        return powers / powers.sum(2, keepdims=True)

    assert "softmax" not in optimized_ops(lookalike, "f32[3, 3, 4]", tmp_path)


def test_a_linen_module_without_its_variables_gets_the_call_that_works():
    with pytest.raises(nk.NNKitError, match=r"model\.apply, variables"):
        nk.trace(linen.Dense(2), nk.spec("f32[b, 3]"))
