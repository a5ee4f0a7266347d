import numpy as np
import pytest

import nnkit as nk

TEXT = """graph g(x: f32[n]) {{
  k: f32[] = const {k}
  a = abs(x)
  b = mul(a, k)
  c = mul(b, b)
  d = log(b)
  return c, d
}}"""
FEEDS = {"x": np.array([1, -2, 3], np.float32)}


def graph(k=1.0):
    return nk.parse(TEXT.format(k=k))


def test_own_error_is_told_from_inherited():
    found = nk.compare(graph(), graph(1.01), FEEDS)
    assert not found.matches and found.first_difference is found.worst is found["b"]
    assert (found["a"].total, found["b"].inherited, found["c"].own) == (0, 0, 0)
    assert (found["b"].own, found["c"].inherited, found["c"].total) == pytest.approx(
        (0.01, 0.0201, 0.0201), 1e-3
    )
    assert found.first_nan is None and "First difference: 'b'" in repr(found)


def test_first_nan_on_either_side():
    assert nk.compare(graph(), graph(-1.0), FEEDS).first_nan.has_nan == (False, True)
    found = nk.compare(graph(-1.0), graph(-1.0), FEEDS)
    assert found.matches and found.first_nan.name == "d" and "First NaN: 'd'" in repr(found)


@pytest.mark.parametrize("order", [1, -1])
def test_faulty_backend_is_found_on_either_side(order):
    class Sloppy(nk.Backend):
        name = "sloppy"

        def check(self, node, context):
            return None if node.op == "abs" else "only abs"

        def create(self, node, context):
            return lambda x: np.abs(x) * np.float32(1.01)

    sides = [nk.compile(graph(), backend=chosen, optimize=False) for chosen in ("numpy", [Sloppy(), "numpy"])]
    found = nk.compare(*sides[::order], FEEDS)
    assert found.worst is found["a"] and found["c"].own < 1e-6 < found["c"].inherited


def test_graph_against_its_optimised_program():
    model = nk.zoo.resnet()
    found = nk.compare(model, nk.compile(model))
    assert found.matches and found.first_difference is None and found.rows[-1].name == "output"
    assert len(nk.compare(model, nk.optimize(model)).rows) > 10


def test_ends_with_other_names_pair_in_order():
    other = nk.parse("graph h(p: f32[n]) {\n q = mul(p, p)\n r = log(p)\n return q, r\n}")
    found = nk.compare(graph(), other, FEEDS)
    assert [(row.name, row.total) for row in found.rows] == [("q", 0), ("r", np.inf)]
    with pytest.raises(nk.NNKitError, match="graphs or programs"):
        nk.compare(graph(), "model.onnx", FEEDS)
