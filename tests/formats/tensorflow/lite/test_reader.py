"""What surrounds the ops: signatures, control flow, stored weights, custom ops and damaged files."""

import sys

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tflite")

from flatbuffers import flexbuffers

import nnkit as nk
from nnkit.formats.tensorflow.lite import schema
from nnkit.ir import Quantization
from tests.support import mutation, tflite
from tests.support.results import assert_close, evaluated
from tests.support.tflite import Operator, Tensor, const, filled, model, reference, saved, single, table

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def chain(*ops, shape=(-1, 3)):
    """A subgraph of unary ops."""
    tensors = [Tensor(shape) for _ in range(len(ops) + 1)]
    return (
        tensors[:1],
        [Operator(op, [tensors[i]], [tensors[i + 1]]) for i, op in enumerate(ops)],
        tensors[-1:],
    )


def growing_loop():
    """Doubles the rows of x while there are fewer than `limit`."""

    def state():
        return [Tensor((-1, 3)), Tensor((), "int32")]

    start, final, asked, taken = state(), state(), state(), state()
    shape, rows, more, longer = (
        Tensor((2,), "int32"),
        Tensor((), "int32"),
        Tensor((), "bool"),
        Tensor((-1, 3)),
    )
    cond = [
        Operator("SHAPE", asked[:1], [shape], table("ShapeOptions", outType=2)),
        Operator("GATHER", [shape, const(0)], [rows], table("GatherOptions")),
        Operator("LESS", [rows, asked[1]], [more]),
    ]
    body = [Operator("CONCATENATION", [taken[0]] * 2, [longer], table("ConcatenationOptions"))]
    loop = Operator("WHILE", start, final, table("WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2))
    return model((start, [loop], final), (asked, cond, [more]), (taken, body, [longer, taken[1]]))


def branching():
    inputs, y = [Tensor((1,), "bool"), Tensor((-1, 3))], Tensor((-1, 3))
    choice = Operator("IF", inputs, [y], table("IfOptions", thenSubgraphIndex=1, elseSubgraphIndex=2))
    return model((inputs, [choice], [y]), chain("NEG", "EXP"), chain("RELU"))


def sparse_weights():
    """A 4 by 4 matrix in blocks of 2 by 2, three of them present."""

    def level(size=0, segments=None, indices=None):
        if size:
            return table("DimensionMetadata", denseSize=size)
        vectors = {
            "arraySegments": table("Uint8Vector", values=segments),
            "arrayIndices": table("Int32Vector", values=indices),
        }
        return table("DimensionMetadata", format=1, arraySegmentsType=3, arrayIndicesType=1, **vectors)

    levels = [level(2), level(0, [0, 1, 3], [1, 0, 1]), level(2), level(2)]
    sparsity = table("SparsityParameters", traversalOrder=[0, 1, 2, 3], blockMap=[0, 1], dimMetadata=levels)
    stored = Tensor((4, 4), "float16", data=np.arange(1, 13, dtype=np.float16), fields={"sparsity": sparsity})
    x, dense, wide, y = Tensor((4, 4)), Tensor((4, 4), "float16"), Tensor((4, 4)), Tensor((4, 4))
    ops = [Operator("DENSIFY", [stored], [dense]), Operator("DEQUANTIZE", [dense], [wide])]
    return model(([x], [*ops, Operator("MUL", [x, wide], [y], table("MulOptions"))], [y]))


def int8_layer():
    w = filled(Tensor((4, 3, 3, 2), "int8", [0.01, 0.02, 0.03, 0.04], name="w"))
    b = const([1, 2, 3, 4], scale=[0.005, 0.01, 0.015, 0.02])
    x, y = Tensor((-1, 5, 5, 2), "int8", 0.5, -3, name="x"), Tensor((), "int8", 4, 7, name="y")
    return single(Operator("CONV_2D", [x, w, b], [y], table("Conv2DOptions", strideH=1, strideW=2)))[0]


def custom(name="Swirl", options=None):
    x, y, z = Tensor((-1, 3), name="x"), Tensor((-1, 3), name="y"), Tensor((-1, 3), name="z")
    options = options or bytes(flexbuffers.Dumps({"turns": 2.5, "axes": [1, 2], "mode": "a<b"}))
    return model(([x], [Operator(name, [x], [y], options), Operator("Other", [y], [z])], [z]))


def test_source_graph_shows_the_files_ops_and_scales(tmp_path):
    graph = nk.load(saved(int8_layer(), tmp_path), lower=False)
    (node,) = graph.nodes
    assert (node.op, node.attrs["padding"], node.attrs["stride_w"]) == ("tflite.CONV_2D", "SAME", 2)
    assert repr(graph["y"]) == "y: i8[batch, 5, 3, 4]"
    assert graph["x"].annotation(Quantization) == Quantization((0.5,), (-3,))
    assert graph["w"].annotation(Quantization).axis == 0


def test_lowered_layer_goes_from_codes_to_codes(tmp_path):
    graph = nk.optimize(nk.load(saved(int8_layer(), tmp_path)))
    assert [node.op for node in graph.nodes] == ["quantized_conv"]
    assert graph["y"].annotation(Quantization) == Quantization((4,), (7,))


@pytest.mark.parametrize(
    ("build", "lower"), [(int8_layer, False), (int8_layer, True), (branching, False), (growing_loop, True)]
)
def test_text_form_and_saved_graph_keep_the_model(build, lower, tmp_path):
    graph = nk.load(saved(build(), tmp_path), lower=lower)
    nk.save(graph, tmp_path / "model.nnk")
    assert str(nk.load(tmp_path / "model.nnk")) == str(graph)
    assert str(nk.parse(str(graph), constants=graph.constants)) == str(graph)


@pytest.mark.parametrize("limit", [0, 9])
@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_while_may_change_a_shape(limit, backend, tmp_path):
    path, arrays = saved(growing_loop(), tmp_path), [X, np.array(limit, np.int32)]
    graph = nk.load(path)
    assert "loop" in {node.op for node in graph.nodes}
    assert_close(nk.compile(graph, backend=backend)(*arrays), reference(path, arrays))


@pytest.mark.parametrize("choice", [False, True])
@pytest.mark.parametrize("backend", ["numpy", "xla"])
def test_if(choice, backend, tmp_path):
    path, arrays = saved(branching(), tmp_path), [np.array([choice]), X]
    assert_close([nk.compile(nk.load(path), backend=backend)(*arrays)], reference(path, arrays))


def test_composite_is_inlined(tmp_path):
    x, y = Tensor((2, 3)), Tensor((2, 3))
    options = table("StableHLOCompositeOptions", name="odml.twist", decompositionSubgraphIndex=1)
    tables = model(([x], [Operator("STABLEHLO_COMPOSITE", [x], [y], options)], [y]), chain("NEG", "EXP"))
    assert_close(evaluated(nk.load(saved(tables, tmp_path)), [X]), [np.exp(-X)])


def test_subgraph_that_calls_itself_is_refused(tmp_path):
    tables = branching()
    tables.subgraphs[0].operators[0].builtinOptions.thenSubgraphIndex = 0
    with pytest.raises(nk.NNKitError, match="calls itself"):
        nk.load(saved(tables, tmp_path))


def test_subgraphs_that_double_at_each_level_are_refused(tmp_path):
    def level(next_index):
        inputs, y = [Tensor((), "bool")], Tensor((), "bool")
        options = table("IfOptions", thenSubgraphIndex=next_index, elseSubgraphIndex=next_index)
        return inputs, [Operator("IF", inputs * 2, [y], options)], [y]

    with pytest.raises(nk.NNKitError, match="expand to more than"):
        nk.load(saved(model(*map(level, range(1, 40)), chain()), tmp_path))


def test_signature_chooses_a_subgraph_and_names_its_ends(tmp_path):
    ends = {
        "inputs": [table("TensorMap", name="image")],
        "outputs": [table("TensorMap", name="score", tensorIndex=1)],
    }
    signatures = [
        table("SignatureDef", signatureKey=key, subgraphIndex=i, **ends) for i, key in enumerate(["a", "b"])
    ]
    path = saved(model(chain("NEG"), chain("RELU"), signatures=signatures), tmp_path)
    assert nk.load(path).metadata["signatures"] == ("a", "b")
    results = nk.compile(nk.load(path, signature="b"), backend="numpy").run({"image": X})
    np.testing.assert_array_equal(results["score"], np.maximum(X, 0))
    with pytest.raises(nk.NNKitError, match=r"no signature 'c'.*'a', 'b'"):
        nk.load(path, signature="c")


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [
        ({"x": 0}, {"a": 1, "b": 1}),
        ({"x": 0}, {"y": 1, "echo": 0}),
        ({"x": 0}, {"y": 1, "x": 0}),
        ({"h": 0}, {"h": 1}),
    ],
)
def test_signatures_names_may_share_a_tensor_or_a_spelling(inputs, outputs, tmp_path):
    sides = {"inputs": inputs, "outputs": outputs}
    maps = {
        key: [table("TensorMap", name=n, tensorIndex=i) for n, i in side.items()]
        for key, side in sides.items()
    }
    tables = model(
        chain("NEG", shape=(2, 3)), signatures=[table("SignatureDef", signatureKey="step", **maps)]
    )
    tables.subgraphs[0].outputs = list(outputs.values())
    path = saved(tables, tmp_path)
    expected = tflite.interpreter(path).get_signature_runner("step")(**dict.fromkeys(inputs, X))
    graph = nk.load(path, signature="step")
    own_names = dict(graph.metadata.get("input_aliases", ()))
    results = nk.compile(graph, backend="numpy").run({own_names.get(name, name): X for name in inputs})
    assert list(results) == list(outputs)
    assert_close(map(results.get, expected), expected.values())


def test_only_a_custom_op_may_read_a_tensor_that_nothing_writes(tmp_path):
    x, scratch, y = Tensor((4,), name="x"), Tensor((4,), name="scratch"), Tensor((4,), name="y")
    graph = nk.load(saved(model(([x], [Operator("Accelerate", [scratch, x], [y])], [y])), tmp_path))
    assert (list(map(str, graph.inputs)), graph["scratch"].data.tolist()) == (["x"], [0] * 4)
    with pytest.raises(nk.NNKitError, match="'scratch', which no node"):
        nk.load(saved(model(([x], [Operator("ADD", [scratch, x], [y])], [y])), tmp_path))


def test_op_without_results_prints_and_is_refused(tmp_path):
    inputs, operators, outputs = chain("NEG")
    graph = nk.load(saved(model((inputs, [*operators, Operator("Log", inputs, [])], outputs)), tmp_path))
    assert "tflite.Log" in str(graph)
    with pytest.raises(nk.NNKitError, match=r"tflite\.Log"):
        nk.compile(graph)


def test_sparse_float16_weights_become_one_constant(tmp_path):
    path, x = saved(sparse_weights(), tmp_path), np.ones((4, 4), np.float32)
    graph = nk.load(path)
    assert [node.op for node in graph.nodes] == ["mul"]
    assert_close(evaluated(graph, [x]), reference(path, [x]))


def test_int4_weights_are_unpacked(tmp_path):
    stored = Tensor((3,), "int4", 0.5, data=np.array([0x8F, 0x07], np.uint8))
    graph = nk.load(saved(single(Operator("DEQUANTIZE", [stored], [Tensor()]))[0], tmp_path))
    assert evaluated(graph, [])[0].tolist() == [-0.5, -4, 3.5]


def test_buffers_behind_the_flatbuffer(tmp_path):
    tables, _ = single(Operator("ADD", [Tensor((2, 3)), const(X)], [Tensor()], table("AddOptions")))
    tables.buffers[1] = table("Buffer", offset=1024, size=X.nbytes)
    path = tmp_path / "large.tflite"
    path.write_bytes(tflite.packed(tables).ljust(1024, b"\0") + X.tobytes())
    assert_close(evaluated(nk.load(path), [X]), reference(path, [X]))
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(nk.NNKitError, match=r"large\.tflite.*cut off"):
        nk.load(path)


def test_mediapipes_transposed_conv_equals_the_builtin_one(tmp_path):
    x, w, b = Tensor((1, 4, 4, 2)), filled(Tensor((3, 2, 2, 2))), filled(Tensor((3,)))
    options, array = table("TransposeConvOptions", strideH=2, strideW=2), x.random(np.random.default_rng(0))
    builtin = Operator("TRANSPOSE_CONV", [const([1, 8, 8, 3]), w, x, b], [Tensor()], options)
    expected = reference(saved(single(builtin)[0], tmp_path), [array])
    theirs = Operator(
        "Convolution2DTransposeBias", [x, w, b], [Tensor()], np.array([1, 2, 2], "<i4").tobytes()
    )
    assert_close(evaluated(nk.load(saved(single(theirs)[0], tmp_path)), [array]), expected)


def test_custom_ops_open_with_their_attributes_and_are_listed_together(tmp_path):
    graph = nk.load(saved(custom(), tmp_path))
    assert dict(graph.node("y").attrs) == {"axes": (1, 2), "mode": "a<b", "turns": 2.5}
    assert graph["z"].shape[1] == 3
    with pytest.raises(nk.NNKitError, match=r"(?s)tflite\.Swirl.*tflite\.Other"):
        nk.compile(graph)


def test_custom_op_takes_a_definition_by_name(tmp_path):
    @nk.op("test_tflite.swirl")
    def swirl(x, *, turns, axes, mode):
        return x * turns

    graph = nk.load(saved(custom("test_tflite.swirl"), tmp_path), outputs=["y"])
    assert graph["y"].shape == graph["x"].shape
    np.testing.assert_array_equal(nk.compile(graph)(X), X * 2.5)


def test_custom_options_that_are_no_flexbuffer_stay_bytes(tmp_path):
    graph = nk.load(saved(custom(options=b"\x01\x02\xff"), tmp_path))
    assert graph.node("y").attrs["options"].tolist() == [1, 2, 255]


def test_piece_of_an_integer_model_keeps_its_scales(tmp_path):
    x, y, z = Tensor((4,), name="x"), Tensor((4,), "int8", 0.5, 1, name="y"), Tensor((4,), name="z")
    path = saved(
        model(([x], [Operator("QUANTIZE", [x], [y]), Operator("DEQUANTIZE", [y], [z])], [z])), tmp_path
    )
    assert evaluated(nk.load(path, inputs=["y"]), [np.arange(4, dtype=np.int8)])[0].tolist() == [
        -0.5,
        0,
        0.5,
        1,
    ]


def test_missing_package_gives_its_install_command(tmp_path, monkeypatch):
    path = saved(model(chain("NEG")), tmp_path)
    schema.schema.cache_clear()
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(nk.NNKitError, match=r"pip install tflite$"):
        nk.load(path)


def test_every_cut_off_file_is_refused_by_name(tmp_path):
    content, path = tflite.packed(int8_layer()), tmp_path / "short.tflite"
    for length in range(0, len(content) - 3, 3):  # the last bytes may be padding
        path.write_bytes(content[:length])
        with pytest.raises(nk.NNKitError, match=r"short\.tflite"):
            nk.load(path)


@pytest.mark.parametrize("build", [int8_layer, growing_loop, branching, sparse_weights, custom])
def test_mutated_file_opens_or_is_refused(build, tmp_path):
    assert mutation.load_mutants(tflite.packed(build()), tmp_path / "mutant.tflite", count=300) == {
        "opened",
        "refused",
    }


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"fusedActivationFunction": tflite.TANH}, "fused activation"), ({"quantSpec": [1, 2]}, "newer")],
)
def test_options_whose_meaning_is_not_known_are_refused(options, reason, tmp_path):
    options = table("FullyConnectedOptions", **options)
    layer = Operator("FULLY_CONNECTED", [Tensor((2, 3)), const(X)], [Tensor()], options)
    graph = nk.load(saved(single(layer)[0], tmp_path))
    with pytest.raises(nk.NNKitError, match=reason):
        nk.compile(graph)


def test_sizes_stay_formulas_through_floats_and_floor_division(tmp_path):
    x, reals, wide, y = Tensor((-1,)), Tensor(), Tensor(), Tensor()
    shape, whole, size = (Tensor(dtype="int32") for _ in range(3))
    operators = [
        Operator("SHAPE", [x], [shape], table("ShapeOptions", outType=2)),
        Operator("CAST", [shape], [reals]),
        Operator("MUL", [reals, const(2.0)], [wide]),
        Operator("CAST", [wide], [whole]),
        Operator("FLOOR_DIV", [whole, const(3)], [size]),
        Operator("FILL", [size, const(1.0)], [y]),
    ]
    graph = nk.load(saved(model(([x], operators, [y])), tmp_path))
    assert graph.outputs[0].shape == (2 * graph.inputs[0].shape[0] // 3,)


def test_weights_in_another_file_are_refused_by_name(tmp_path):
    outside = Tensor((2,), name="bias", fields={"externalBuffer": 1})
    with pytest.raises(nk.NNKitError, match=r"'bias'.*external weights"):
        nk.load(saved(single(Operator("ADD", [Tensor((2,)), outside], [Tensor()]))[0], tmp_path))
