import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit.ir import OPS
from tests.support.tracing import assert_same, check

x = np.random.default_rng(0).standard_normal((3, 4), np.float32)


@pytest.fixture(autouse=True)
def _forget_ops():
    yield
    for name in [name for name, op in OPS.items() if op.family == "user"]:
        del OPS[name]


def using(op, attrs=""):
    return nk.parse(f"graph g(x: f32[n, 4]) {{\n y = {op}(x{attrs})\n z = neg(y)\n return z\n}}")


@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_op_stays_one_node_in_a_trace(backend):
    @nk.op("my.swish")
    def swish(x, *, beta=1.0):
        return x * jax.nn.sigmoid(beta * x)

    graph = check(lambda x: jax.jit(swish)(swish(x, beta=2.0)), "f32[b, 4]", backend=backend)
    assert [(node.op, dict(node.attrs)) for node in graph.nodes] == [
        ("my.swish", {"beta": 2.0}),
        ("my.swish", {}),
    ]
    gradient = jax.vmap(jax.grad(lambda x: swish(x).sum()))
    assert_same(gradient(x), jax.grad(lambda x: jax.nn.silu(x).sum())(x))
    check(gradient, "f32[b, 4]", backend=backend)


def test_traced_shape_rule_holds_at_size_zero():
    nk.op("my.head")(lambda x: jnp.concatenate([x[:1], x]).T.astype("i4"))
    graph = using("my.head")
    assert graph["z"].dtype == np.int32 and not graph.constraints
    for n in (0, 1, 3):
        assert (
            graph.bind(n=n)["z"].shape
            == nk.compile(graph, backend="numpy")(x[:n]).shape
            == (4, n + min(n, 1))
        )
        assert eval(str(graph["z"].shape[1])) == n + min(n, 1)


def test_function_that_needs_an_element_or_a_number():
    nk.op("my.top")(lambda x: x.max(0))
    nk.op("my.pairs")(lambda x: jnp.stack([x[i] for i in range(0, len(x), 2)]))
    assert using("my.top")["z"].shape == (4,)
    assert list(map(str, using("my.top").constraints)) == ["n >= 1"]
    assert_same(nk.compile(using("my.pairs"))(x), -x[::2])


def test_declared_shape_without_a_kernel():
    nk.op("my.twice", shape=lambda x, *, times: (x.shape[0] * times, 4))
    graph = using("my.twice", ", times=2")
    assert str(graph["z"].type) == "f32[2 * n, 4]" and not graph.problems
    with pytest.raises(nk.NNKitError, match="kernel"):
        nk.compile(graph)(x)


@pytest.mark.parametrize(
    "shape", [lambda x: x.shape, "i32[n]", lambda x: (2 * x.shape[0],), lambda x: 3, (3,)]
)
def test_declared_shape_must_agree(shape):
    nk.op("my.sum", shape=shape)(lambda x: x.sum(1))
    with pytest.raises(nk.NNKitError, match="shape="):
        nk.compile(using("my.sum"))(x)


@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_numpy_functions_run_with_a_declared_shape(backend):
    nk.op("my.sort", shape=lambda x: x.shape)(lambda x: np.sort(np.asarray(x)))
    nk.op("my.positive", shape=(None,))(lambda x: x[x > 0])
    assert_same(nk.compile(using("my.sort"), backend=backend)(x), -np.sort(x))
    assert_same(nk.compile(using("my.positive"), backend=backend)(x), -x[x > 0])
    nk.op("my.sort", shape=lambda x: x.shape)(lambda x: np.asarray(x)[1:])
    with pytest.raises(nk.NNKitError, match="declares"):
        nk.compile(using("my.sort"), backend=backend)(x)


def test_a_files_unknown_op_is_picked_up_and_can_be_redefined(tmp_path):
    (tmp_path / "a.onnxtxt").write_text(
        '<ir_version: 8, opset_import: ["" : 17, "my" : 1]>\n'
        "g (float[n, 4] x) => (float[n, 4] z) { a, b = my.Halves <gain = 2.0> (x)\n z = Add(a, b) }"
    )
    graph = nk.load(tmp_path / "a.onnxtxt")
    assert graph.problems
    nk.op("my.Halves")(lambda x, *, gain: (x * gain, x))
    first = nk.compile(graph)
    nk.op("my.Halves")(lambda x, *, gain: (x * gain, -x))
    assert_same((first(x), nk.compile(graph)(x)), (3 * x, x))


def test_bad_definitions_are_explained():
    with pytest.raises(nk.NNKitError, match="core op"):
        nk.op("relu")
    nk.op("my.square")(lambda x: x @ x.reshape(-1)[:3])
    assert "dot_general" in using("my.square").problems[0].message
    assert "beta" in using("my.square", ", beta=1").problems[0].message
