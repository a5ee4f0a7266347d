"""Prints, callbacks and checks happen as they do in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback

import nnkit as nk
from tests.support.tracing import assert_same

X = nk.spec("f32[n]")
GOOD, BAD = np.float32([1, 2, 3]), np.float32([1, -2, 3])


def root(x):
    checkify.check(jnp.all(x > 0), "the least is {}", jnp.min(x))
    return jnp.sqrt(x)


def in_a_loop(x):
    return jax.lax.scan(lambda _, row: (None, root(row)), None, x)[1]


def in_a_branch_with_no_result(x):
    jax.lax.cond(x.sum() > 0, lambda: (root(x),)[:0], tuple)
    return x * 2


@pytest.mark.parametrize("function", [root, in_a_loop, in_a_branch_with_no_result])
def test_a_check_passes_or_raises_its_message(function):
    graph = nk.optimize(nk.trace(function, X))
    program = nk.compile(graph)
    assert_same(program(GOOD), checkify.checkify(function)(GOOD)[1])
    with pytest.raises(nk.NNKitError, match="the least is -2"):
        program(BAD)
    assert "the least is -2" in jax.jit(checkify.checkify(nk.to_jax(graph)))(BAD)[0].get()


def test_prints_and_callbacks_run_once_for_each_call_and_in_order(capsys):
    def talkative(x):
        jax.debug.print("sum {}", x.sum())
        for _ in range(2):
            jax.debug.callback(lambda: print("again"))
        io_callback(lambda x: print("unread") or np.float32(0), jax.ShapeDtypeStruct((), "float32"), x)
        jax.lax.fori_loop(0, 2, lambda i, _: jax.debug.print("trip {}", i, ordered=True), None)
        return x + 1, x

    program = nk.compile(nk.trace(talkative, X))
    assert not capsys.readouterr().out
    for x in (GOOD, BAD):
        assert_same(program(x), (x + 1, x))
        lines = [f"sum {x.sum()}", "again", "again", "unread", "trip 0", "trip 1"]
        assert capsys.readouterr().out.splitlines() == lines


@pytest.mark.parametrize("suffix", [".onnx", ".nnk"])
def test_a_file_that_would_drop_a_check_is_not_written(suffix, tmp_path):
    with pytest.raises(nk.NNKitError, match=r"jax\.effect\.check"):
        nk.save(nk.trace(root, X), tmp_path / f"model{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_callback_runs_only_when_its_branch_is_taken():
    calls = []

    def guarded(x):
        like = jax.ShapeDtypeStruct((3,), x.dtype)
        fallback = lambda: jax.pure_callback(lambda n: calls.append(n) or GOOD, like, 7)  # noqa: E731
        return jax.lax.cond(jnp.any(x < 0), fallback, lambda: 2 * x)

    program = nk.compile(nk.trace(guarded, GOOD))
    assert (program(GOOD).tolist(), calls) == ([2, 4, 6], [])
    assert (program(BAD).tolist(), calls) == ([1, 2, 3], [7])


def test_equinoxs_error_if_raises_only_when_it_should():
    equinox = pytest.importorskip("equinox")
    program = nk.compile(nk.trace(lambda x: equinox.error_if(x, jnp.any(x < 0), "below zero") * 2, GOOD))
    assert_same(program(GOOD), GOOD * 2)
    with pytest.raises(Exception, match="below zero"):
        program(BAD)


def test_a_debug_check_is_skipped_as_in_jax_and_its_graph_can_be_compared():
    def doubled(x):
        checkify.debug_check(jnp.all(x > 0), "not positive")
        return x * 2

    graph = nk.trace(doubled, X)
    assert_same(nk.compile(graph)(BAD), jax.jit(doubled)(BAD))
    assert nk.compare(graph, nk.optimize(graph)).matches
