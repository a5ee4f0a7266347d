"""Subgraphs, local functions and sequences, against ONNX Runtime."""

import numpy as np
import pytest

import nnkit as nk
from tests.support.onnx_cases import assert_like_onnx_runtime, from_text

pytest.importorskip("onnxruntime")

X = np.arange(6, dtype=np.float32).reshape(3, 2) / 4
backends = pytest.mark.parametrize("backend", ["numpy", "xla"])


def ops(graph):
    return [node.op for node in graph.nodes]


@backends
@pytest.mark.parametrize("flag", [True, False])
def test_nested_branches_capture_values_and_reuse_names(flag, backend):
    model = from_text("""g (bool c, float[n, 2] x) => (float[?, ?] y) <float k = {2}> {
        size = Shape(x)
        y = If(c) <
            then_branch = a () => (float[?, ?] r) <float w = {3}> {
                t = Mul(x, w)
                r = If(c) <then_branch = aa () => (float[?, ?] u) { u = Add(t, k) },
                           else_branch = ab () => (float[?, ?] u) { u = Neg(x) }>
            },
            else_branch = b () => (float[?, ?] r) <float w = {5}> { t = Expand(w, size) \n r = Sub(t, x) }>
    }""")
    graph = assert_like_onnx_runtime(model, {"c": np.array(flag), "x": X}, backend=backend)
    assert str(graph["y"].shape) == "(n, 2)"
    assert nk.compile(graph.bind(n=3), backend=backend)(flag, X).shape == (3, 2)


SQUEEZE_IF_ONE = """g (float[n, 2] x) => (float[] y) <int64[1] one = {1}, int64[1] zero = {0}> {
    n = Shape<end = 1>(x)
    c = Equal(n, one)
    z = If(c) <then_branch = a () => (float[] r) { r = Squeeze(x, zero) },
               else_branch = b () => (float[] r) { r = Identity(x) }>
    y = Softmax<axis = 0>(z)
}"""


@backends
@pytest.mark.parametrize("rows", [1, 3])
def test_branches_of_different_rank_still_run(rows, backend):
    model = from_text(SQUEEZE_IF_ONE)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    graph = assert_like_onnx_runtime(model, {"x": X[:rows]}, backend=backend)
    assert graph["y"].shape is None


def test_a_known_condition_leaves_only_the_branch_taken():
    graph = nk.load(from_text(SQUEEZE_IF_ONE), shapes={"x": "1, 2"})
    assert graph["y"].shape == (2,) and "cond" not in ops(graph)


@backends
def test_a_branch_that_cannot_work_fails_only_when_taken(backend):
    model = from_text("""g (bool c, float[3, 2] x) => (float[?, ?] y) {
        y = If(c) <then_branch = a () => (float[?, ?] r) { r = Relu(x) },
                   else_branch = b () => (float[?, ?] r) { r = MatMul(x, x) }>
    }""")
    graph = nk.load(model)
    assert graph["y"].shape == (3, 2)
    program = nk.compile(graph, backend=backend)
    np.testing.assert_array_equal(program(True, X), X)
    with pytest.raises(nk.NNKitError, match="columns"):
        program(False, X)


def test_an_unknown_op_in_a_branch_is_a_problem():
    model = from_text("""g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] r) { r = Relu(x) },
                   else_branch = b () => (float[2] r) { r = my.Odd(x) }>
    }""")
    with pytest.raises(nk.NNKitError, match=r"my\.Odd"):
        nk.compile(nk.load(model))


@backends
def test_a_counted_loop_is_a_scan_of_known_length(backend):
    model = from_text("""g (float[n, 2] x) => (float[2] y, float[?, 2] rows)
    <float[2] start = {1, 2}, bool go = {1}> {
        size = Shape<end = 1>(x)
        count = Squeeze(size)
        y, rows = Loop(count, go, start) <
            body = b (int64 i, bool c, float[2] h) => (bool d, float[2] g, float[2] r) {
            d = Identity(c)
            row = Gather(x, i)
            g = Add(h, row)
            r = Mul(g, g)
        }>
    }""")
    graph = assert_like_onnx_runtime(model, {"x": X}, backend=backend)
    assert "scan" in ops(graph) and str(graph["rows"].shape) == "(n, 2)"


@backends
def test_a_while_loop_whose_values_grow_and_swap(backend):
    model = from_text("""g (float[3, 2] x, bool go) => (float[?, 2] p, float[?, 2] q) <int64 most = {20}> {
        p, q = Loop("", go, x, x) <
            body = b (int64 i, bool c, float[?, 2] u, float[?, 2] v)
                => (bool d, float[?, 2] s, float[?, 2] t) {
            s = Identity(v)
            t = Concat<axis = 0>(u, v)
            size = Size(t)
            d = Less(size, most)
        }>
    }""")
    graph = assert_like_onnx_runtime(model, {"x": X, "go": np.array(True)}, backend=backend)
    assert graph["p"].shape[1] == 2 and len(graph.data_symbols) == 2


@backends
def test_a_list_that_a_loop_fills_keeps_its_elements_shape(backend):
    model = from_text(
        """g (int64 count, float[n, 2] x) => (float[?, ?, ?] y) <bool go = {1}> {
        none = SequenceEmpty()
        all = Loop(count, go, none) <
            body = b (int64 i, bool c, seq(float[?, ?]) s) => (bool d, seq(float[?, ?]) t) {
            d = Identity(c)
            f = Cast<to = 1>(i)
            item = Mul(x, f)
            t = SequenceInsert(s, item)
        }>
        y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
    }"""
    )
    graph = assert_like_onnx_runtime(model, {"count": np.array(4), "x": X}, backend=backend)
    assert str(graph["y"].shape) == "(n, joined, 2)"


@backends
def test_scan_with_axes_directions_and_a_captured_value(backend):
    model = from_text("""g (float[n, 2] x, float[n] h) => (float[n] last, float[n, 2] rows) {
        last, rows = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[n] s, float[n] column) => (float[n] t, float[n] r) {
                t = Add(s, column)
                r = Mul(t, h)
            }>
    }""")
    assert_like_onnx_runtime(model, {"x": X, "h": X[:, 0]}, backend=backend)


def test_a_sequence_of_known_length_needs_no_node():
    model = from_text("""g (float[n, 6] x) => (float[?, ?] y, float[?, ?] z)
    <int64 two = {2}, int64 last = {-1}> {
        parts = SplitToSequence<axis = 1>(x, two)
        fewer = SequenceErase(parts, two)
        y = SequenceAt(fewer, last)
        more = SequenceInsert(fewer, y, last)
        z = ConcatFromSequence<axis = 0>(more)
    }""")
    graph = assert_like_onnx_runtime(model, {"x": X.reshape(1, 6)})
    assert set(ops(graph)) == {"split", "identity", "concat"}


def test_a_sequence_of_unknown_length_runs_on_the_host():
    model = from_text("""g (float[n, 2] x, int64 i) => (float[2] y, int64 count) {
        rows = SplitToSequence<keepdims = 0>(x)
        y = SequenceAt(rows, i)
        count = SequenceLength(rows)
    }""")
    graph = assert_like_onnx_runtime(model, {"x": X, "i": np.array(-2)}, backend="xla")
    assert graph["y"].shape == (2,)
    with pytest.raises(nk.NNKitError, match="position 3 is out of range"):
        nk.compile(graph, backend="numpy")(X, 3)


def test_a_branch_inside_an_ops_definition_sees_the_ops_inputs():
    graph = nk.load(from_text("g (float[n, 2] x) => (float[n, 2] y) { y = LogCumSumExp(x) }", opset=29))
    assert graph["y"].dtype == np.float32
    np.testing.assert_allclose(nk.compile(graph, backend="numpy")(X), np.log(np.exp(X).cumsum(0)), atol=1e-6)


def test_local_functions_are_inlined_with_their_attributes():
    header = '<domain: "my", opset_import: ["": 20, "my": 1]>'
    model = from_text(
        """g (float[n, 2] x) => (float[n, 2] y) {
            a, b = my.Twice<slope = 0.5>(x)
            c = my.Leak(b)
            y = Sub(a, c)
        }""",
        functions=f"""{header} Leak <slope: float = 0.25> (x) => (y) {{
            k = Constant<value_float: float = @slope>()
            t = Sub(k, x)
            y = LeakyRelu<alpha: float = @slope>(t)
        }}
        {header} Twice <slope> (x) => (t, y) {{ t = my.Leak<slope: float = @slope>(x) \n y = my.Leak(t) }}""",
    )
    graph = assert_like_onnx_runtime(model, {"x": X})
    assert [node.attrs["slope"] for node in graph.nodes if node.op == "leaky_relu"] == [0.5, 0.25, 0.25]
