import contextlib
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import nnkit as nk
from nnkit.ir import DTYPES, Builder, Quantization, Type, emit
from nnkit.ir.verifier import verify

TEXT = """graph net(x: f32[n, 4], gain: f32[] = const 2.0) {
  require n <= 40 @by("y", "so there")
  w: f32[4, 2] = const [1.0, -0.0, inf, nan, 1e-08, 2.5, 3.0, 4.0]
  y: f32[n, 2] = linear(x, w, activation="relu") @name("dense/1") @scope("a", "b")
  "y scaled": f32[n, 2] = mul(y, gain)
  p: f32[(n + 1) // 2 + n, 2] = pad(y, pads=(((n + 1) // 2, 0), (0, 0)), value=-inf)
  where: i64[2, count] = nonzero(p)
  odd: i8[n] @Quantization((0.5,), (3,), None) = my.op(x, _, blob=bytes("00ff"), table=array(i64[2], [1, 2]))
  return "y scaled", where, odd
}"""


def test_the_text_reads_back_as_it_was():
    graph = nk.parse(TEXT)
    assert str(graph) == TEXT
    assert graph["odd"].annotation(Quantization) == Quantization((0.5,), (3,))
    assert [problem.kind for problem in graph.problems] == ["unknown op"]
    verify(graph)


def test_text_saved_on_windows_is_the_same_graph():
    assert str(nk.parse("\ufeff" + TEXT.replace("\n", " # remark\r\n").replace("  ", "\t"))) == TEXT


@given(
    st.lists(st.text(min_size=1), min_size=4, max_size=4, unique=True),
    arrays.arrays(
        st.sampled_from([d for d in DTYPES.values() if d.kind in "biuf"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
)
def test_any_names_and_constants_round_trip(names, data):
    with Builder(names[0]) as builder:
        builder.stem, builder.scope = names[1], (names[1], names[0])
        x = builder.input(names[2], Type(data.dtype, ()))
        constant = builder.constant(data, names[3])
        graph = builder.finish([emit("maximum", x, constant)])
    again = nk.parse(str(graph), graph.constants)
    assert str(again) == str(graph)
    assert (again.name, again.nodes[0].scope) == (names[0], (names[1], names[0]))
    np.testing.assert_array_equal(again[constant].data, data, strict=True)


def test_large_weights_come_by_name():
    text = "graph(x: f32[100]) { w: f32[100] = const\n y = add(x, w)\n return y }"
    weights = np.ones(100, np.float32)
    graph = nk.parse(text, constants={"w": weights})
    weights[:] = 0
    assert graph["w"].data.sum() == 100
    with pytest.raises(nk.NNKitError, match="constants="):
        nk.parse(text)
    with pytest.raises(nk.NNKitError, match=r"f32\[3\], not f32\[100\]"):
        nk.parse(text, constants={"w": weights[:3]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = neg(b)\n b = neg(a)\n return a", "cycle"),
        ("a = neg(z)\n return a", "reads 'z'"),
        ("a = neg(x)\n a = neg(x)\n return a", "'a' is given to two"),
        ("a = neg(x\n return a", "Line 2"),
        ("k: i8[] = const 1.5\n return k", "do not all fit"),
        ("k: f32[2] = const [1]\n return k", "do not fill"),
        ("a = pad(x, mode=edge)\n return a", "in quotes"),
    ],
)
def test_what_is_no_graph_is_refused(body, message):
    with pytest.raises(nk.NNKitError, match=message):
        nk.parse(f"graph(x: f32[2]) {{ {body} }}")


def test_a_wrong_type_is_a_problem_and_not_an_error():
    (problem,) = nk.parse("graph(x: f32[2]) { y: f32[3] = neg(x)\n return y }").problems
    assert "f32[2]" in problem.message and "f32[3]" in problem.message


def test_specs():
    assert str(nk.spec(" float32[ batch,2*n ] ")) == "f32[batch, 2 * n]"
    for text in ["f32", "f31[2]", "f32[-1]", "f32[2] x", "[2]", "f32[None]", 3]:
        with pytest.raises(nk.NNKitError):
            nk.spec(text)


def test_mutated_text_gives_a_graph_or_our_error():
    from tests.ops.test_core_ops import CASES, one_node

    rng, parsed = random.Random(0), 0
    seeds = [TEXT] * 20 + [str(one_node(*case)) for case in CASES[55:]]
    pieces = [
        *'()[]{},=@"-_?0n\n',
        "99999999999999999999",
        "graph",
        "const",
        "None",
        "1.5",
        "()",
        "...",
        '"a"',
    ]
    for _ in range(3000):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(pieces) + text[at + rng.randint(0, 3) :]
        with contextlib.suppress(nk.NNKitError):
            graph = nk.parse(text)
            parsed += bool(str(graph) and repr(graph.constraints))
    assert 100 < parsed < 2900


def test_a_reshape_may_leave_one_dim_to_be_worked_out():
    graph = nk.parse("graph(x: f32[n, 3, 4]) { y = reshape(x, shape=(-1, 2))\n return y }")
    assert str(graph["y"].type) == "f32[6 * n, 2]"
