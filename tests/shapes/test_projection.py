"""A piece of a graph keeps what the constraints demand of the sizes that stay."""

import itertools

import numpy as np
import pytest

import nnkit as nk
from nnkit.shapes import Constraint, parse_relations
from nnkit.shapes.legal import broken
from nnkit.shapes.projection import projected


@pytest.mark.parametrize(
    "demands",
    [
        "n >= m + 3",
        "n >= m + 3; m >= 2",
        "n >= m + 1; m >= k + 2",
        "n == m + 2; m <= 5",
        "n >= 2 * m + 1; m >= 3",
        "n >= m // 2 + 3; m >= 4",
        "n >= max(m, 4) + k",
        "n <= m; m <= 6",
        "n >= m * k + 1; m >= 2; k >= 2",
        "n == m or n == 1 or m == 1",
        "m >= n",
    ],
)
def test_exactly_the_sizes_that_some_choice_of_the_others_allows(demands):
    constraints = [Constraint(parse_relations(text)) for text in demands.split(";")]
    kept = projected(constraints, {"n"})
    for n in range(10):
        choices = ({"n": n, "m": m, "k": k} for m, k in itertools.product(range(12), repeat=2))
        assert (not broken(kept, {"n": n})) == any(not broken(constraints, sizes) for sizes in choices)


def test_outputs_keeps_what_an_input_that_goes_implied(tmp_path):
    whole = nk.parse("""graph g(x: f32[n], z: f32[m]) {
      require n >= m + 3
      last = slice(x, axes=(0,), starts=(n - 3,), stops=(n,), steps=(1,))
      other = neg(z)
      return last, other
    }""")
    nk.save(whole, tmp_path / "g.nnk")
    program = nk.compile(nk.load(tmp_path / "g.nnk", outputs=["last"]), backend="numpy")
    assert program(np.arange(4.0)).tolist() == [1, 2, 3]
    with pytest.raises(nk.NNKitError, match="n >= 3"):
        program(np.arange(2.0))
