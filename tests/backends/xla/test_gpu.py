"""`python -m benchmarks.gpu` runs these. They use no fixture, so as to need only pytest and JAX."""

import jax
import numpy as np
import pytest

import nnkit as nk
from nnkit.runtime import Transfer
from nnkit.runtime.examples import generate
from tests.support import models
from tests.support.runtime import diamond, rows

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX finds no GPU")


@pytest.mark.parametrize("name", nk.zoo.__all__)
def test_the_zoo_matches_numpy(name):
    graph = getattr(nk.zoo, name)()
    feeds = generate(graph)
    models.assert_matches(*(nk.compile(graph, backend=backend)(**feeds) for backend in ("xla:gpu", "numpy")))


@pytest.mark.parametrize("name", ["minilm", "resnet50", "distilgpt2"])
def test_real_models_match_onnx_runtime(name):
    pytest.importorskip("onnxruntime")
    path = models.find(name) or pytest.skip(f"{name} is absent")
    feeds = models.feeds(name)
    results = nk.compile(nk.load(path), backend="xla:gpu").run(feeds)
    for output, expected in models.onnx_runtime(path, feeds).items():
        models.assert_matches(results[output], expected, name)


@pytest.mark.parametrize("executor", ["linear", "parallel"])
def test_a_gpu_and_a_cpu_share_a_program_and_weights_stay_on_the_gpu(executor):
    graph, expected = diamond()
    program = nk.compile(graph, backend="xla:gpu", pin={"left": "xla:cpu"}, executor=executor)
    for count in (2, 3):
        models.assert_matches(program(rows(count)), expected(rows(count)))
    assert sum(bool(node.annotation(Transfer)) for node in program.graph.nodes) == 2
    assert [weight.device.platform for weight in program.contexts["xla:gpu"].constants.values()] == ["gpu"]


@pytest.mark.parametrize(("precision", "limit"), [("float32", 1e-5), ("tf32", 1e-2), ("bfloat16", 5e-2)])
def test_float32_stays_float32_unless_asked(precision, limit):
    a = rows(512, 512)
    program = nk.compile(nk.trace(lambda x: x @ x, a), backend="xla:gpu", precision=precision)
    assert models.relative_error(program(a), np.float64(a) @ np.float64(a)) < limit
