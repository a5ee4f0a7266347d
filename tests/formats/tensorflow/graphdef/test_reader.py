"""GraphDefs written by hand, with results worked out from TensorFlow's documentation."""

import sys

import numpy as np
import pytest

pytest.importorskip("tensorboard")

from google.protobuf import text_format
from tensorboard.compat.proto.graph_pb2 import GraphDef

import nnkit as nk
from tests.support import models, mutation
from tests.support.graphdef import boolean, const, function, node, placeholder
from tests.support.results import assert_close, evaluated

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def names(values):
    return [value.name for value in values]


SHUFFLED = (
    node("difference", "Sub", "halves:1", "halves", "^wait"),
    node("wait", "NoOp", "^b"),
    node("halves", "Split", "axis", "joined:0", num_split=2),
    placeholder("b"),
    node("joined", "ConcatV2", "a", "b", "axis"),
    node("size", "Shape", "a"),
    const("axis", 1),
    placeholder("a"),
)
CONVNET = (
    placeholder("x", (-1, 4, 4, 1)),
    const("w", [1.0], (2, 2, 1, 2)),
    const("b", [0.0, -20.0]),
    node("conv", "Conv2D", "x", "w", strides=[1, 2, 2, 1], padding="SAME"),
    node("biased", "BiasAdd", "conv", "b"),
    node("relu", "Relu", "biased"),
    node("pool", "AvgPool", "relu", ksize=[1, 2, 2, 1], strides=[1, 1, 1, 1], padding="VALID"),
)
DOUBLING = (
    placeholder("x", ()),
    node("loop", "StatelessWhile", "x", cond='func { name: "small" }', body='func { name: "double" }'),
    "library {",
    function("small", ["v"], [const("ten", 10.0), node("less", "Less", "v", "ten:output:0")], ["less:z:0"]),
    function("double", ["v"], [node("sum", "AddV2", "v", "v")], ["sum:z:0"]),
    "}",
)  # fmt: skip

GUARDED = (
    placeholder("x"), placeholder("p", (), "BOOL"), boolean("yes", True), node("fork", "Switch", "x", "p"),
    node("check", "Assert", "yes", "^fork"), node("low", "Neg", "fork", "^check"),
    node("y", "Merge", "low", "fork:1"),
)  # fmt: skip


def test_nodes_in_any_order_with_control_edges_and_indexed_names(load):
    graph = load(*SHUFFLED)
    assert (names(graph.inputs), names(graph.outputs)) == (["b", "a"], ["difference", "size"])
    assert_close(evaluated(graph, [X * 3, X]), [X * 2, np.array([2, 3], np.int32)])


def test_ends_keep_the_users_order_and_spelling(load):
    graph = load(*SHUFFLED, inputs=["a:0", "b"], outputs=["halves:1", "size:0"], shapes={"a:0": "n, 3"})
    assert repr(graph.inputs[0]) == "a:0: f32[n, 3]"
    assert (names(graph.inputs), names(graph.outputs)) == (["a:0", "b"], ["halves:1", "size:0"])
    np.testing.assert_array_equal(evaluated(graph, [X, -X])[0], -X)


def test_cut_in_the_middle_infers_the_new_inputs_type(load):
    graph = load(*CONVNET, inputs=["biased"], outputs=["relu"], lower=False)
    assert ([n.op for n in graph.nodes], repr(graph.inputs[0])) == (
        ["tf.Relu"],
        "biased: f32[batch, 2, 2, 2]",
    )


def test_shapes_fill_an_unknown_rank_and_must_agree_with_known_dims(load):
    negation = node("y", "Neg", "x", T="type: DT_FLOAT")
    unranked = load(placeholder("x", None), negation)
    assert unranked["y"].shape is None
    np.testing.assert_array_equal(nk.compile(unranked, backend="numpy")(X), -X)
    assert load(placeholder("x", None), negation, shapes={"x:0": "2, 3"})["y"].shape == (2, 3)
    with pytest.raises(nk.NNKitError, match="Make axis 1 3"):
        load(placeholder("x"), negation, shapes={"x": "2, 4"})


def test_convnet_runs_and_saves_as_onnx(load, tmp_path):
    pytest.importorskip("onnxruntime")
    graph, x = load(*CONVNET), np.arange(16, dtype=np.float32).reshape(1, 4, 4, 1)
    expected = [np.array([[[[30, 13]]]], np.float32)]  # the blocks sum to 10, 18, 42 and 50
    assert "transpose" not in {n.op for n in graph.nodes}
    assert_close([nk.compile(graph)(x)], expected)
    nk.save(graph, tmp_path / "graph.onnx")
    assert_close(models.onnx_runtime(tmp_path / "graph.onnx", {"x": x}).values(), expected)


@pytest.mark.parametrize(
    ("index", "begin", "end", "strides", "masks"),
    [
        (np.s_[1:, :2], [1, 9], [9, 2], [1, 1], {"begin_mask": 2, "end_mask": 1}),
        (np.s_[..., -1], [0, -1], [0, 0], [1, 1], {"ellipsis_mask": 1, "shrink_axis_mask": 2}),
        (np.s_[None, 1, ..., None, ::-2], [0, 1, 0, 0, 0], [0, 2, 0, 0, 0], [1, 1, 1, 1, -2],
         {"new_axis_mask": 9, "shrink_axis_mask": 2, "ellipsis_mask": 4, "begin_mask": 16, "end_mask": 16}),
    ],
)  # fmt: skip
def test_strided_slice_is_numpys_indexing(load, index, begin, end, strides, masks):
    operands = const("begin", begin), const("end", end), const("strides", strides)
    graph = load(
        placeholder("x", (-1, 3, 4)),
        *operands,
        node("y", "StridedSlice", "x", "begin", "end", "strides", **masks),
    )
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    assert_close(evaluated(graph, [x]), [x[index]])


def test_shape_arithmetic_in_int32_is_followed(load):
    """As in `tf.tensordot`, which every dense layer on a sequence becomes."""
    graph = load(
        placeholder("x"), const("axes", [0]), node("shape", "Shape", "x"),
        node("count", "Prod", "shape", "axes", keep_dims=True), node("flat", "Reshape", "x", "count"),
    )  # fmt: skip
    assert repr(graph["flat"]) == "flat: f32[3 * batch]"


def test_short_list_of_elements_repeats_its_last(load):
    assert evaluated(load(const("c", [1, 2], (4,))), [])[0].tolist() == [1, 2, 2, 2]


def test_half_floats_are_stored_as_their_bits(load):
    graph = load(node("c", "Const", value="tensor { dtype: DT_HALF tensor_shape { } half_val: 15360 }"))
    assert_close(evaluated(graph, []), [np.ones((), np.float16)])


def test_loop_over_library_functions(load):
    assert nk.compile(load(*DOUBLING))(np.float32(3)) == 12


@pytest.mark.parametrize(("versions", "shape"), [("", None), ("producer: 21", None), ("producer: 22", ())])
def test_no_dims_mean_any_rank_in_an_old_or_unversioned_file(load, versions, shape):
    assert load(placeholder("x", ()), node("y", "Neg", "x"), f"versions {{ {versions} }}")["x"].shape == shape


@pytest.mark.parametrize(
    ("op", "reads", "expected"),
    [
        (lambda x: x * 2, ("out:0", "out:0"), 0),
        (lambda x: (x.min(), x.max()), ("parts:1", "parts:0"), 5),
        (lambda x: (x.min(), x.max()), ("high:0", "low:0"), None),
        (lambda x: (x.min(), x.max()), ("high:0", "high:0"), None),
    ],
)
def test_results_of_a_custom_op_are_picked_by_name_only_if_that_is_clear(load, op, reads, expected, request):
    name = f"TestTfNamed{request.node.callspec.indices['reads']}"
    body = [node("own", name, "v"), node("gap", "Sub", *(f"own:{read}" for read in reads))]
    nodes = placeholder("x"), node("y", "PartitionedCall", "x", f='func { name: "f" }')
    nodes += ("library {", function("f", ["v"], body, ["gap:z:0"]), "}")
    before = load(*nodes)
    nk.op(name)(op)
    for graph in (before, load(*nodes)):
        if expected is None:
            with pytest.raises(nk.NNKitError, match=r"'high'.*does not give their order"):
                nk.compile(graph)
        else:
            assert np.all(nk.compile(graph, backend="numpy")(X) == expected)


def test_custom_ops_open_and_take_a_definition_by_name(load):
    nodes = (
        placeholder("x"),
        node("y", "TestTfTwist", "x", by=2.0, T="type: DT_FLOAT"),
        node("z", "Other", "y"),
    )
    graph = load(*nodes)
    assert dict(graph.node("y").attrs) == {"by": 2.0}
    with pytest.raises(nk.NNKitError, match=r"(?s)tf\.TestTfTwist.*tf\.Other"):
        nk.compile(graph)
    nk.op("TestTfTwist")(lambda x, *, by: x * by)
    np.testing.assert_array_equal(nk.compile(load(*nodes, outputs=["y"]))(X), X * 2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_saved_on_windows(encoding, tmp_path):
    path = tmp_path / "größe 1.PBTXT"
    path.write_text("".join(SHUFFLED), encoding, newline="\r\n")
    assert names(nk.load(path).inputs) == ["b", "a"]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            (node("v", "VariableV2"), node("y", "Neg", "v")),
            "(?s)not frozen.*convert_variables_to_constants_v2",
        ),
        (("saved_model_schema_version: 1",), "(?s)SavedModel.*convert_variables_to_constants_v2"),
        ((placeholder("x"), node("e", "Enter", "x")), "lower_control_flow=False"),
        ((node("a", "Neg", "b"), node("b", "Neg", "a"), node("c", "Neg", "a")), "cycle"),
        ((placeholder("x"), placeholder("x")), "'x' is given to two nodes"),
        ((placeholder("x"), node("y", "Neg", "z")), "'y' reads 'z', which no node provides"),
        ((placeholder("x"), node("y", "Unpack", "x", num=2**40)), "results"),
        ((const("c", [1.0], (2**20, 2**20)),), "unpack to more than"),
        ((const("c", [1, 2, 3], (2,)),), "does not fit its shape"),
        ((placeholder("x")[:-9],), "cut off"),
        (("# nothing",), "no GraphDef nodes"),
    ],
)
def test_bad_graph_is_refused_with_its_cause(load, nodes, message):
    with pytest.raises(nk.NNKitError, match=message) as caught:
        load(*nodes)
    assert "graph.pbtxt" in str(caught.value)


def test_missing_package_gives_its_install_command(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.graph_pb2", None)
    with pytest.raises(nk.NNKitError, match=r"pip install tensorboard$"):
        load(*CONVNET)


@pytest.mark.parametrize("suffix", [".pb", ".pbtxt"])
@pytest.mark.parametrize(
    "nodes", [SHUFFLED, CONVNET, DOUBLING, GUARDED], ids=["shuffled", "convnet", "loop", "switch"]
)
def test_mutated_file_opens_or_is_refused(nodes, suffix, tmp_path):
    text = "".join(nodes)
    content = (
        text_format.Parse(text, GraphDef()).SerializeToString(deterministic=True)
        if suffix == ".pb"
        else text.encode()
    )
    assert mutation.load_mutants(content, tmp_path / f"mutant{suffix}", count=300) == {"opened", "refused"}


def test_saving_a_check_of_unknown_rank_names_the_cause(load, tmp_path):
    check = placeholder("p", (), "BOOL"), node("check", "Assert", "p")  # unversioned, so p has any rank
    graph = load(placeholder("x"), *check, node("y", "Neg", "x", "^check"))
    with pytest.raises(nk.NNKitError, match="rank of an input"):
        nk.save(graph, tmp_path / "checked.onnx")
