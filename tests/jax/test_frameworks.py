"""Models as people write them end in core ops alone, keep their layers' names, and export."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from tests.support import models
from tests.support.tracing import SIZES, assert_same, example, opaque_ops, reference

linen = pytest.importorskip("flax.linen")
nnx = pytest.importorskip("flax.nnx")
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
