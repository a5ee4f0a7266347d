"""Dim arithmetic, bounds and constraints, held against Python's integers."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnkit.errors import FormatError, InputError, LimitError, ShapeError
from nnkit.shapes import (
    Constraint,
    Facts,
    Relation,
    broadcast_shapes,
    evaluate,
    fill_wildcard,
    parse_relations,
    parse_size,
    product,
    same,
    same_pads,
    slice_span,
    substitute,
    symbol,
    symbol_name,
    window_count,
)
from nnkit.shapes.bounds import highest, lowest
from nnkit.shapes.legal import check_sizes, legal_sizes, read_sizes
from nnkit.shapes.tidy import tidy

n, m = symbol("n"), symbol("m")
SIZES = [{"n": a, "m": b} for a in (0, 1, 2, 3, 7, 12, 33) for b in (0, 1, 2, 5, 16)]


def formulas(names=("n", "m")):
    def grow(parts):
        return st.one_of(
            st.builds("({} {} {})".format, parts, st.sampled_from("+-*"), parts),
            st.builds(
                "({} {} {})".format, parts, st.sampled_from(["//", "%"]), st.sampled_from([2, 3, 4, -2])
            ),
            st.builds("({} // ({} + 1))".format, parts, st.sampled_from(names)),
            st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), parts, parts),
        )

    return st.recursive(st.sampled_from(names) | st.integers(-6, 9).map(str), grow, max_leaves=7)


def constraints(*texts):
    return [Constraint(parse_relations(text), f"node{i}") for i, text in enumerate(texts)]


@settings(max_examples=400)
@given(formulas())
def test_a_formula_agrees_with_integers_and_reads_back(text):
    size = parse_size(text)
    assert parse_size(str(size)) == size
    for sizes in SIZES:
        expected = eval(text, {}, sizes)
        assert evaluate(size, sizes) == eval(str(size), {}, sizes) == substitute(size, sizes) == expected
        assert lowest(size, {}) <= expected <= highest(size, {})


@settings(max_examples=400)
@given(st.lists(st.tuples(formulas(), st.booleans()), min_size=1, max_size=3), formulas())
def test_facts_accept_the_same_sizes_as_the_demands(demands, other):
    demanded = [Constraint((Relation(parse_size(text), exact),)) for text, exact in demands]
    facts = Facts()
    possible = all(map(facts.assume, demanded))
    for sizes in SIZES:
        legal = all(c.holds(sizes) for c in demanded)
        assert legal == (possible and all(c.holds(sizes) for c in facts.constraints))
        if legal:
            assert evaluate(facts.simplify(parse_size(other)), sizes) == eval(other, {}, sizes)


@settings(max_examples=200)
@given(st.lists(st.tuples(formulas(("n",)), st.booleans()), min_size=1, max_size=2))
def test_tidy_constraints_read_as_python_and_accept_the_same_sizes(demands):
    facts = Facts()
    if all(facts.assume(Constraint((Relation(parse_size(text), exact),))) for text, exact in demands):
        tidied = tidy(facts.constraints, ["n"])
        for size in range(150):
            expected = all(c.holds({"n": size}) for c in facts.constraints)
            assert all(eval(str(c), {}, {"n": size}) for c in tidied) == expected


@pytest.mark.parametrize(
    ("demands", "expected"),
    [
        ([f"n // {2**k} == 2 * (n // {2 ** (k + 1)})" for k in range(5)], ["n % 32 == 0"]),
        (["(n + 15) // 16 == 2 * ((n + 31) // 32)"], ["(n + 15) % 32 <= 15"]),
        (["n >= 1", "(n + 1) // 2 >= 3", "n <= 600", "min(n, 512) == n"], ["n >= 5", "n <= 512"]),
        (["n >= 1 or m == 0", "n * m >= 1"], ["m >= 1", "n >= 1"]),
        (["n == m"], ["m == n"]),
        (["(n // 4) * (n // 4) == 49", "n <= 40"], ["n <= 31", "n >= 28"]),
    ],
)
def test_constraints_come_out_simple(demands, expected):
    assert list(map(str, tidy(Facts(constraints(*demands)).constraints, ["n", "m"]))) == expected


def test_nested_divisions_merge():
    size = n
    for window, pad in [(7, 3), (3, 1), (3, 1), (1, 0), (3, 1)]:
        size = window_count(size, window, 2, 1, (pad, pad))
    assert str(size) == "(n + 31) // 32"


@pytest.mark.parametrize(("window", "stride"), [(1, 2), (3, 2), (2, 2), (5, 1), (4, 3)])
def test_same_padding_gives_the_rounded_up_quotient(window, stride):
    (pad,) = same_pads((n,), (window,), (stride,), (1,))
    assert same(window_count(n, window, stride, 1, pad), (n + stride - 1) // stride)


def test_slices_have_pythons_length():
    ends = [None, 0, 2, -1, -4, m, m - 3]
    for start, stop, step in itertools.product(ends, ends, [1, 2, -1, -3]):
        first, count = slice_span(n, start, stop, step)
        for sizes in SIZES:
            picked = range(sizes["n"])[evaluate(start, sizes) : evaluate(stop, sizes) : step]
            assert evaluate(count, sizes) == len(picked)
            assert not picked or evaluate(first, sizes) == picked[0]


@pytest.mark.parametrize(
    ("a", "b"), list(itertools.combinations([1, 0, 5, n, m, 2 * n, parse_size("min(n, 7)")], 2))
)
def test_broadcasting_accepts_and_gives_what_numpy_does(a, b):
    with Facts() as facts:
        try:
            (size,) = broadcast_shapes((a,), (b,))
        except ShapeError:
            size = None
    for sizes in SIZES:
        try:
            (expected,) = np.broadcast_shapes((evaluate(a, sizes),), (evaluate(b, sizes),))
        except ValueError:
            expected = None
        legal = size is not None and all(c.holds(sizes) for c in facts.constraints)
        assert (evaluate(size, sizes) if legal else None) == expected


def test_element_count_and_wildcard():
    assert product(()) == 1
    assert product((2**40, 2**40)) == 2**80
    assert fill_wildcard((n, m, 12), (n, -1, 4)) == (n, 3 * m, 4)
    for target in [(5, -1), (-1, -1), (0, -1)]:
        with pytest.raises(ShapeError):
            fill_wildcard((3, 4), target)


def test_a_refusal_offers_the_nearest_legal_sizes():
    demanded = constraints("n % 32 == 0", "n <= 512")
    with pytest.raises(InputError, match=r"(?s)n = 100.*n % 32 == 0.*node0.*n = 96, or n = 128"):
        check_sizes(demanded, {"n": 100})
    with pytest.raises(InputError, match=r"sizes: n = 512\."):
        check_sizes(demanded, {"n": 1_000_000})
    assert legal_sizes([*demanded, *constraints("m == n + 1")], {"n": 5, "m": 5}) == {"n": 32, "m": 33}


def test_sizes_are_read_through_linear_formulas():
    sizes = {}
    read_sizes([("a", (n + m, 2 * n), (7, 4))], sizes)
    assert sizes == {"n": 2, "m": 5}
    with pytest.raises(InputError, match=r"'b'.*n is 3 in input 'a'"):
        read_sizes([("a", (n,), (3,)), ("b", (n,), (4,))], {})


@pytest.mark.parametrize("text", ["p2o.DynamicDimension.0", "0", "for", "min", "größe", "a + 1", "?", "ﬁ"])
def test_any_name_becomes_a_symbol_that_reads_back(text):
    assert parse_size(symbol_name(text)) == symbol(symbol_name(text))


@pytest.mark.parametrize(
    "text", ["", "n ** 2", "n / 2", "f(n)", "1 // 0", "__import__('os')", "(" * 500, "1.5"]
)
def test_what_is_no_dim_is_refused(text):
    with pytest.raises(FormatError):
        parse_size(text)


def test_a_formula_cannot_grow_without_bound():
    with pytest.raises(LimitError):
        parse_size(" * ".join(f"(a{i} + b{i})" for i in range(40)))
