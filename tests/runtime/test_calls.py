import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nnkit as nk
from nnkit.errors import InputError
from nnkit.runtime.examples import generate
from tests.support.runtime import diamond, rows

both = pytest.mark.parametrize("backend", ["numpy", "xla"])
LOOKUP = """graph lookup(ids: i64[n]) {
  table: i64[3] = const [10, 20, 4000000000000]
  y = gather(table, ids, axis=0)
  return y
}"""


@both
def test_one_program_serves_every_size(backend):
    graph, expected = diamond()
    program = nk.compile(graph, backend=backend)
    for x in (rows(3), rows(0), rows(1), rows(3, seed=1)):
        np.testing.assert_allclose(program(x), expected(x), atol=1e-4)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, jnp.asarray, np.float64, np.asfortranarray])
def test_feeds_are_accepted_where_no_meaning_is_lost(convert):
    graph, expected = diamond()
    result = nk.compile(graph).run({"x": convert(rows(2))})["y"]
    assert type(result) is np.ndarray and result.dtype == np.float32
    np.testing.assert_allclose(result, expected(rows(2)), atol=1e-4)


@pytest.mark.parametrize(
    ("feeds", "words"),
    [
        ({"X": rows(2)}, "no input 'X'.*'x'"),
        ({}, r"No feed for 'x'.*f32\[batch, 32\]"),
        ([rows(2)], "dict"),
        ({"x": rows(2)[0]}, r"rank 1, not 2.*x\[None\]"),
        ({"x": rows(2, 31)}, "Make axis 1 32, not 31"),
        ({"x": np.zeros((2, 32), np.uint8)}, "float32, but holds uint8"),
        ({"x": np.full((2, 32), 1e300)}, "cannot hold its value 1e"),
        ({"x": np.zeros((2, 32), complex)}, "complex128"),
        ({"x": [[1.0], [1.0, 2.0]]}, "cannot be read"),
        ({"x": "text"}, "must hold float32"),
        ({"x": None}, "must hold float32"),
    ],
)
def test_a_wrong_feed_is_named(feeds, words):
    with pytest.raises(InputError, match=words):
        nk.compile(diamond()[0]).run(feeds)


def test_integers_may_change_width_but_not_value():
    program = nk.compile(nk.parse("graph g(x: i32[n]) {\n y = neg(x)\n return y\n}"), backend="numpy")
    assert program([1, 2]).tolist() == [-1, -2]
    assert program(np.ones(1)).tolist() == [-1]
    assert program([]).shape == (0,)
    for wrong in ([2**40], [1.5], [np.nan], np.ones(1, np.float32), np.array([2**32 - 1], np.uint32)):
        with pytest.raises(InputError, match="'x' must hold int32"):
            program(wrong)


def test_wrong_arguments_are_refused():
    program = nk.compile(diamond()[0])
    for call in (lambda: program(rows(1), rows(1)), lambda: program(rows(1), x=rows(1)), program):
        with pytest.raises(InputError, match="x"):
            call()
    with pytest.raises(InputError, match="to_jax"):
        jax.jit(program)(rows(1))


@both
def test_a_broken_constraint_is_refused_with_the_nearest_sizes(backend):
    graph = nk.parse("graph g(x: f32[n]) {\n y = reshape(x, shape=(n // 4, 4))\n return y\n}")
    with pytest.raises(InputError, match=r"(?s)n = 6.*n % 4 == 0.*n = 4, or n = 8"):
        nk.compile(graph, backend=backend)(np.zeros(6))
    assert generate(graph)["x"].size % 4 == 0


@both
def test_an_index_out_of_range_is_an_error_and_wide_integers_stay_wide(backend):
    program = nk.compile(nk.parse(LOOKUP), backend=backend)
    with pytest.raises(InputError, match=r"'y'.*index 3 is out of range"):
        program([0, 3])
    assert program([2, -3]).tolist() == [4000000000000, 10]
    assert not jax.config.jax_enable_x64


@both
def test_a_constraint_on_a_size_from_data_is_checked_when_it_is_found(backend):
    graph = nk.parse("""graph g(x: f32[n]) {
      at = nonzero(x)
      rest = neg(at)
      k: i64[] = const 1
      y = gather(rest, k, axis=1)
      return y
    }""")
    program = nk.compile(graph, backend=backend)
    assert program([1.0, 0, 1]).tolist() == [-2]
    with pytest.raises(InputError, match="nonzeros >= 2"):
        program([1.0, 0, 0])


@pytest.mark.parametrize("options", [{"backend": "numpy"}, {}, {"jit_after": 9}])
@pytest.mark.parametrize("size", [4, 40_000])
def test_outputs_belong_to_the_caller(options, size):
    weights = np.arange(size, dtype=np.float32)
    text = f"""graph g(x: f32[{size}]) {{
      w: f32[{size}] = const
      same = identity(x)
      fixed = identity(w)
      y = add(x, w)
      twin = identity(y)
      return same, fixed, y, twin, x, w
    }}"""
    program = nk.compile(nk.parse(text, constants={"w": weights}), optimize=False, **options)
    for x in (np.ones(size, np.float32), jnp.ones(size)):
        first, second = program(x), program(x)
        for index, result in enumerate(first):
            assert result.flags.writeable
            others = (np.asarray(x), weights, *second, *first[:index])
            assert not any(np.shares_memory(result, other) for other in others)
            result[:] = -1
        np.testing.assert_array_equal(program(x)[2], weights + 1)


@both
def test_any_value_can_be_fetched_even_one_that_was_optimised_away(backend):
    graph = nk.parse("graph g(x: f32[2]) {\n a = neg(x)\n b = neg(a)\n y = exp(b)\n return y\n}")
    program = nk.compile(graph, backend=backend)
    results = program.run({"x": [0, 1]}, outputs=["y", "a", "x"])
    assert "a" not in program.graph and list(results) == ["y", "a", "x"]
    assert results["a"].tolist() == [0, -1]
    with pytest.raises(nk.NNKitError, match="no value 'c'"):
        program.run({"x": [0, 1]}, outputs=["c"])


def test_a_value_that_a_target_rule_made_can_be_fetched():
    program = nk.compile(graph := nk.zoo.resnet(), backend="xla", pin={"reduce_mean": "numpy"})
    new = next(node.output for node in program.graph.nodes if node.output not in graph)
    results = program.run(generate(graph), outputs=[new, graph.outputs[0]])
    assert results[new.name].ndim == new.rank


def test_a_seed_gives_the_same_draws_on_every_backend():
    graph = nk.parse("""graph g(x: f32[n]) {
      a = exp(x)
      noise = random(shape=(n,), dtype=f32, distribution="normal", stream=0)
      y = add(a, noise)
      return y
    }""")
    on_numpy, on_xla = (nk.compile(graph, backend=name) for name in ("numpy", "xla"))
    feeds = {"x": np.zeros(5)}
    np.testing.assert_allclose(on_numpy.run(feeds, seed=3)["y"], on_xla.run(feeds, seed=3)["y"])
    assert not np.array_equal(on_xla.run(feeds)["y"], on_xla.run(feeds)["y"])
    assert [stage.jitted for stage in on_xla.stages] == [False, True]


@both
def test_a_program_keeps_the_ops_that_it_was_compiled_with(backend):
    def define(factor):
        return nk.op("test.scaled")(lambda x: x * factor)

    scaled = define(2)
    graph = nk.trace(lambda x: scaled(x) + 1, nk.spec("f32[n]"))
    old = nk.compile(graph, backend=backend)
    define(3)
    assert nk.compile(graph, backend=backend)([1.0]).tolist() == [4]
    assert old([1.0]).tolist() == [3]


@pytest.mark.parametrize("executor", ["linear", "parallel"])
def test_threads_share_a_program(executor):
    graph, expected = diamond()
    program, errors = nk.compile(graph, pin={"left": "numpy"}, executor=executor), []

    def call(seed):
        for count in (1, 2, 3) * 8:
            x = rows(count, seed=seed)
            errors.append(np.abs(program(x) - expected(x)).max())

    threads = [threading.Thread(target=call, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 96 and max(errors) < 1e-4


def test_the_users_jax_settings_neither_matter_nor_change():
    graph = nk.parse("graph g(x: f64[n, 3], b: f64[3]) {\n y = add(x, b)\n return y\n}")
    with jax.numpy_rank_promotion("raise"), jax.disable_jit():
        assert nk.compile(graph)(np.ones((1, 3)), np.full(3, 1e-12))[0, 0] == 1 + 1e-12
        assert jax.config.jax_numpy_rank_promotion == "raise"


def test_generated_feeds_are_legal_and_seeded():
    graph = nk.parse(LOOKUP)
    assert set(generate(graph, {"n": 99})["ids"]) == {0, 1, 2}
    assert generate(graph, seed=1)["ids"].tolist() == generate(graph, seed=1)["ids"].tolist()
    with pytest.raises(InputError, match="no input size 'm'"):
        generate(graph, {"m": 1})
