"""What the default rules leave of real models and of Flax layers."""

from collections import Counter

import numpy as np
import pytest

import nnkit as nk
from nnkit.ir.verifier import verify
from tests.support.rewriting import ops

LEFT = {
    "minilm": (125, {"attention": 6, "layer_norm": 13, "linear": 36, "shape": 0}),
    "resnet50": (88, {"conv": 53, "batch_norm": 0}),
    "mobilenet": (64, {"conv": 52, "batch_norm": 0, "clip": 0}),
    "distilgpt2": (134, {"attention": 6, "linear": 24, "gather_nd": 0, "shape": 0}),
    "piper": (1070, {"layer_norm": 36, "gelu": 24, "shape": 0}),
}


def memory_of(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_of_a_real_model(name, model_path):
    graph = nk.load(model_path(name))
    result = nk.optimize(graph)
    verify(result)
    most, wanted = LEFT[name]
    counts = Counter(ops(result))
    assert len(result.nodes) <= most
    assert {op: counts[op] for op in wanted} == wanted

    nodes = [*graph.nodes, *(node for rewrite in result.history.rewrites for node in rewrite.after)]
    held = [memory_of(value.data) for node in nodes for value in node.inputs if value.is_constant]
    weights = sum(array.nbytes for array in graph.constants.values())
    assert sum({id(array): array.nbytes for array in held}.values()) < 2.1 * weights
    assert sum(array.nbytes for array in result.constants.values()) < 1.002 * weights


@pytest.mark.parametrize(
    ("layer", "left"),
    [
        (lambda nn: nn.LayerNorm(), "layer_norm"),
        (lambda nn: nn.InstanceNorm(), "layer_norm"),
        (lambda nn: nn.RMSNorm(), "rms_norm"),
        (
            lambda nn: nn.Sequential([nn.Conv(4, (3,)), nn.BatchNorm(use_running_average=True), nn.relu]),
            "conv",
        ),
        (lambda nn: nn.MultiHeadDotProductAttention(2), "attention linear linear linear linear"),
    ],
)
def test_flax_layers_become_composites(layer, left):
    jax, module = pytest.importorskip("jax"), layer(pytest.importorskip("flax.linen"))
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 5, 8), np.float32)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: rng.random(leaf.shape, np.float32), shapes)
    result = nk.optimize(nk.trace(module.apply, variables, nk.spec("f32[n, 5, 8]"), const_argnums=0))
    assert sorted(op for op in ops(result) if op not in ("reshape", "transpose")) == left.split()
    program = nk.compile(result, backend="numpy", optimize=False)
    np.testing.assert_allclose(program(x), module.apply(variables, x), rtol=1e-4, atol=1e-4)
