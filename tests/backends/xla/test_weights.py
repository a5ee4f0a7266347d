"""Programs share compiled code, and never weights or results."""

import gc

import jax
import numpy as np
import pytest

import nnkit as nk
from tests.support.models import assert_matches

LAYER = "graph g(x: f32[n, 256]) {\n w: f32[256, 512] = const\n y = matmul(x, w)\n return y\n}"
RNG = np.random.default_rng(0)


def layer():
    w = RNG.standard_normal((256, 512), np.float32)
    return nk.compile(nk.parse(LAYER, constants={"w": w}), backend="xla"), w


def test_programs_of_one_structure_keep_their_own_weights():
    """Each new program's weights are likely to be allocated where the last one's were."""
    for _ in range(4):
        program, w = layer()
        for x in RNG.standard_normal((2, 48, 256), np.float32):
            assert_matches(program(x), x @ w)
        del program, w
        gc.collect()


def test_a_feed_that_changes_in_place_is_read_again():
    graph = nk.parse(
        "graph g(x: f32[256, 256]) {\n w: f32[256, 256] = const\n y = matmul(w, x)\n return y\n}",
        constants={"w": np.eye(256, dtype=np.float32)},
    )
    program, x = nk.compile(graph, backend="xla", optimize=False), np.zeros((256, 256), np.float32)
    for number in range(3):
        x[:] = number
        np.testing.assert_array_equal(program(x), x)


def test_a_large_result_belongs_to_the_caller():
    program, w = layer()
    x = RNG.standard_normal((48, 256), np.float32)
    first, second = program(x), program(x)
    first[:] = 0
    assert_matches(second, x @ w)


def test_a_stage_that_calls_back_into_python_still_runs():
    @nk.op("weights.sine")
    def sine(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    w, x = RNG.standard_normal((2, 64, 64), np.float32) / 8
    assert_matches(nk.compile(nk.trace(lambda x: sine(x @ w), x), backend="xla")(x), np.sin(x @ w))


@pytest.mark.parametrize("dtype", ["f32", "i64"])
def test_a_small_constant_keeps_its_place_and_its_width(dtype):
    """On JAX 0.12, one above 1 kB cannot be part of the code."""
    w, b = RNG.standard_normal((256, 512), np.float32), RNG.integers(0, 9, 512)
    text = f"""graph g(x: f32[48, 256]) {{ w: f32[256, 512] = const\n b: {dtype}[512] = const
      p = matmul(x, w)\n q = cast(p, dtype=dtype({dtype}))\n s = add(q, b)\n return p, s }}"""
    program = nk.compile(nk.parse(text, constants={"w": w, "b": b}), backend="xla", optimize=False)
    for x in RNG.standard_normal((3, 48, 256), np.float32):
        p, s = program(x)
        assert_matches(p, x @ w)
        assert_matches(s, p.astype(s.dtype) + b.astype(s.dtype))
