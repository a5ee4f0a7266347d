"""Corners of single ops in which a natural reading differs from ONNX's text or from ONNX Runtime."""

import numpy as np
import pytest

import nnkit as nk
from tests.support.onnx_cases import Fed, assert_like_onnx_runtime, from_text, one_node

pytest.importorskip("onnxruntime")

END = 2**63 - 1
STATE, EMPTY_SECOND = (1, 2, 3), Fed([2, 0], np.int32)

CORNERS = {
    "odd exponent beyond float32": ("Pow", [Fed([-1, 1], "f"), np.int64([2**24 + 1])]),
    "odd exponent from data": ("Pow", [Fed([-1, -1], "f"), Fed([2**24 + 1, 2])]),
    "exponent finer than float32": ("Pow", [Fed([1e30], "f"), np.float64([1 + 5e-8])]),
    "backwards to the largest int64": ("Slice", [(5,), [3], [END], [0], [-1]]),
    "backwards to the largest int32": ("Slice", [(5,), [3], [2**31 - 1], [0], [-2]]),
    "diagonal far above": ("Trilu", [(3, 4), np.int64(END - 1)]),
    "no axes": ("ReduceSum", [(2, 3), np.int64([])]),
}


@pytest.mark.parametrize("name", CORNERS)
@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_corner(name, backend):
    assert_like_onnx_runtime(*one_node(*CORNERS[name]), rtol=1e-6, backend=backend)


def test_a_float32_square_stays_in_float32():
    graph = nk.load(one_node("Pow", [(3,), np.int64(2)])[0])
    assert all(value.dtype == np.float32 for node in graph.nodes for value in node.outputs)


def test_an_index_without_coordinates_scatters_to_the_whole_tensor():
    model, feeds = one_node("ScatterND", [(2, 3), np.zeros((1, 0), np.int64), (1, 2, 3)])
    result = nk.compile(nk.load(model), backend="numpy").run(feeds)["out0"]
    np.testing.assert_array_equal(result, feeds["in2"][0])  # the spec's `output[indices[i]] = updates[i]`


@pytest.mark.parametrize(("op", "gates", "states"), [("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)])
def test_an_empty_sequence_ends_in_zeros(op, gates, states):
    inputs = [(3, 2, 4), (1, gates * 3, 4), (1, gates * 3, 3), None, EMPTY_SECOND, *[STATE] * states]
    assert_like_onnx_runtime(*one_node(op, inputs, 14, 1 + states, hidden_size=3))


def test_the_mask_of_an_old_dropout_has_the_dtype_of_its_input():
    assert nk.load(one_node("Dropout", [(3,)], 7, 2)[0])["out1"].dtype == np.float32


def test_an_old_upsample_takes_its_scales_from_data():
    assert_like_onnx_runtime(*one_node("Upsample", [(1, 1, 2, 3), Fed([1, 1, 2, 2], "f")], 9))


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
def test_nearest_samples_fall_where_float32_puts_them(coordinates, rounding):
    for old, new in ((2, 82), (14, 46), (26, 22), (14, 9), (6, 74), (20, 6)):
        attrs = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
        assert_like_onnx_runtime(*one_node("Resize", [(old,), None, None, [new]], **attrs))


def test_sizes_worked_out_before_a_convolution_use_what_it_demands():
    """PyTorch computes them first, with a Div that rounds otherwise if the input is empty."""
    text = """g (float[b, 1, height, width] x) => (float[?, ?, ?, ?] y) <int64[1] one = {1},
    int64[1] eight = {8}, int64[2] rest = {-1, 2}, float[4, 1, 1, 1] k = {1, 2, 3, 4}> {
        batch = Shape<end = 1>(x)  sides = Shape<start = 2>(x)
        less = Sub(sides, one)  steps = Div(less, eight)  new = Add(steps, one)
        rows, columns = Split<num_outputs = 2>(new)  cells = Mul(rows, columns)
        target = Concat<axis = 0>(batch, cells, rest)
        c = Conv<strides = [8, 8]>(x, k)
        y = Reshape(c, target)
    }"""
    graph = assert_like_onnx_runtime(from_text(text), {"x": np.ones((2, 1, 9, 20), "f")})
    assert str(graph["y"].shape) == "(b, ((height + 7) // 8) * ((width + 7) // 8), 2, 2)"
    assert sorted(map(str, graph.constraints)) == ["b >= 1", "height >= 1", "width >= 1"]


@pytest.mark.parametrize("shift", [-2, 3])
def test_rolling_keeps_the_size_however_often(shift):
    roll = """n{0} = Shape(x{0})  k{0} = Mod(shift, n{0})  a{0} = Slice(x{0}, zero, k{0})
        b{0} = Slice(x{0}, k{0}, n{0})  x{1} = Concat<axis = 0>(b{0}, a{0})\n"""
    body = "".join(roll.format(i, i + 1) for i in range(4))
    constants = f"<int64[1] zero = {{0}}, int64[1] shift = {{{shift}}}>"
    model = from_text(f"g (float[n] x0) => (float[n] x4) {constants} {{ {body} }}")
    for size in (1, 2, 3, 7):
        graph = assert_like_onnx_runtime(model, {"x0": np.arange(size, dtype="f")})
    assert str(graph["x4"].shape) == "(n,)"


def test_a_constraint_on_data_is_checked_even_if_only_folded_nodes_need_it():
    text = """g (bool[n] mask) => (bool any) <int64 zero = {0}> {
        found = NonZero(mask)  first = Gather<axis = 1>(found, zero)
        count = Size(found)  any = Greater(count, zero)
    }"""
    model = from_text(text)
    graph = assert_like_onnx_runtime(model, {"mask": np.array([False, True])})
    for backend in ("numpy", "xla"):
        with pytest.raises(nk.NNKitError, match="nonzeros >= 1"):  # ONNX Runtime fails in the Gather
            nk.compile(nk.optimize(graph), backend=backend)(np.zeros(2, bool))
