"""`bind` and `parse` infer every shape again, and must neither lose a demand nor invent one."""

import numpy as np
import onnx
import pytest

import nnkit as nk

BRANCHES = """<ir_version: 9, opset_import: ["": 19]>
g (float[a, b] x, float[c, d] z, bool first) => (y) {
  chosen = If(first) <
    then_branch = yes () => (p) { p = Identity(x) },
    else_branch = no () => (q) { q = Identity(z) }
  >
  %s
}"""


def run(graph, *arrays):
    return nk.compile(graph, backend="numpy")(*arrays)


def branches(rest):
    return nk.optimize(nk.load(onnx.parser.parse_model(BRANCHES % rest)))


@pytest.mark.parametrize("sizes", [{"a": 2, "c": 2}, {"b": 3, "d": 3}, {"a": 2, "b": 3, "c": 2, "d": 3}])
def test_a_size_in_the_data_that_binding_settles_keeps_its_meaning(sizes):
    g = branches("s = Shape(chosen) y = ConstantOfShape<value = float[1] {1}>(s)").bind(**sizes)
    x = np.zeros((2, 3), "f4")
    np.testing.assert_array_equal(run(g, x, x, True), np.ones((2, 3)))


def test_a_demand_on_a_size_in_the_data_outlives_its_node_and_its_symbol():
    rest = "w = Constant<value = float[3, 1] {1, 1, 1}>() unread = MatMul(chosen, w) y = Neg(chosen)"
    g = branches(rest).bind(a=2, c=2)
    x, wide = np.zeros((2, 3), "f4"), np.zeros((2, 4), "f4")
    np.testing.assert_array_equal(run(g, x, wide, True), x)
    with pytest.raises(nk.NNKitError):
        run(g, x, wide, False)
    assert g.bind(b=4, d=4).problems


def test_a_branch_need_not_accept_the_sizes_at_which_it_is_never_taken():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
    g (float[n] x) => (y) <int64[1] four = {4}, int64[1] three = {3}> {
      s = Shape(x)
      long = GreaterOrEqual(s, four)
      y = If(long) <
        then_branch = yes () => (p) { p = Gather(x, three) },
        else_branch = no () => (q) { q = Neg(x) }
      >
    }""")
    g = nk.load(model)
    np.testing.assert_array_equal(run(g.bind(n=2), [1, 2]), [-1, -2])
    np.testing.assert_array_equal(run(g.bind(n=4), [1, 2, 3, 4]), [4])


def test_the_text_of_a_broadcast_between_formulas_reads_back():
    g = nk.parse("graph g(x: f32[n], z: f32[n + 1]) {\n y = add(x, z)\n return y\n}")
    assert not nk.parse(str(g)).problems


@pytest.mark.parametrize("end", ["found", "twice"])
def test_a_cut_input_shares_no_symbol_with_a_size_that_the_piece_finds(end):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
    g (float[n] x) => (y, z, again) {
      found = NonZero(x)
      other = NonZero(x)
      twice = Concat<axis = 1>(found, found)
      y = Neg(twice)
      z = Neg(found)
      again = Neg(other)
    }""")
    piece = nk.load(model, inputs=["x", end])
    assert set(piece.symbols).isdisjoint(piece.data_symbols)
    *_, again = run(piece, [0, 5], [[7, 8, 9]])
    np.testing.assert_array_equal(again, [[-1]])


def test_a_saved_graph_opens_though_a_later_constraint_would_have_shortened_a_formula(tmp_path):
    """Once the pool demands n >= 3, broadcasting n with m is known to give n."""
    graph = nk.parse("""graph(x: f32[1, 1, n], z: f32[1, 1, m]) {
      a = add(x, z)
      y = avg_pool(x, window=(3,), strides=(1,), dilations=(1,), pads=((0, 0),))
      return a, y }""")
    nk.save(graph, tmp_path / "g.nnk")
    assert str(nk.load(tmp_path / "g.nnk")) == str(graph)
