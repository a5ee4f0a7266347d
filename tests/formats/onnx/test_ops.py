"""Single ops against ONNX Runtime: older opsets, and attributes that the node cases leave out."""

import itertools

import numpy as np
import pytest

import nnkit as nk
from tests.support.onnx_cases import Fed, assert_like_onnx_runtime, from_text, one_node

pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(1)
IMAGE, CUBE, END = (2, 3, 7, 8), (2, 3, 4), 2**63 - 1
ROIS = [[0.5, 1.0, 6.0, 5.5], [2.0, -3.0, 12.0, 4.0], [3.0, 3.0, 3.2, 3.1]]


def case(op, inputs, opset=20, outputs=1, **attrs):
    return pytest.param(op, inputs, opset, outputs, attrs, id=f"{op}-{opset}")


def codes(shape, dtype=np.uint8):
    return RNG.integers(0 if dtype == np.uint8 else -60, 60, shape).astype(dtype)


def positive(*shape):
    return RNG.uniform(0.5, 2, shape).astype(np.float32)


OLDER_OPSETS = [
    *(
        case(op, [CUBE], v, **a)
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for v in (7, 11, 13)
        for a in ({}, {"axis": 0})
    ),
    case("Clip", [CUBE], 7, min=-0.5),
    case("Clip", [CUBE, None, 0.5], 11),
    case("Clip", [CUBE, 1.0, -1.0], 13),
    case("Pad", [CUBE], 7, pads=[0, 1, -1, 0, 2, 1], value=3.0),
    case("Pad", [CUBE], 7, pads=[0, 1, 2, 0, 2, 1], mode="reflect"),
    case("Pad", [CUBE, [0, 1, -1, 0, 2, 1], Fed(2.5, np.float32)], 11),
    case("Slice", [CUBE], 7, starts=[1, -3], ends=[END, -1], axes=[0, 2]),
    case("Split", [CUBE], 7, 2, split=[1, 3], axis=2),
    case("Split", [CUBE], 11, 2, axis=-1),
    case("Squeeze", [(1, 3, 1)], 7, axes=[2]),
    case("Squeeze", [(1, 3, 1)], 7),
    case("Unsqueeze", [CUBE], 11, axes=[-1, 0]),
    case("TopK", [CUBE], 7, 2, k=2, axis=1),
    case("TopK", [CUBE, [3]], 10, 2),
    case("Dropout", [CUBE], 7, ratio=0.3),
    case("ReduceSum", [CUBE], 11, axes=[-1, 0], keepdims=0),
    case("ReduceL2", [CUBE], 13, axes=[1]),
    case("ReduceLogSumExp", [CUBE], 7),
    case("Scatter", [(3, 3), [[1, 0, 2]], (1, 3)], 9),
    case("Gemm", [(4, 3), (5, 4), (3, 1)], 7, transA=1, transB=1, alpha=0.5, beta=2.0),
    case("Flatten", [CUBE], 7, axis=3),
    case("BatchNormalization", [CUBE, *(positive(3, 4) for _ in range(4))], 7, spatial=0),
    case("Upsample", [IMAGE], 7, scales=[1.0, 1.0, 2.0, 1.5]),
    case("Upsample", [IMAGE, [1.0, 1.0, 2.0, 1.5]], 9, mode="linear"),
    case("Resize", [IMAGE, [1.0, 1.0, 0.6, 1.7]], 10),
    case("Resize", [IMAGE, [1.0, 1.0, 0.6, 1.7]], 10, mode="linear"),
    case("Resize", [IMAGE, np.zeros(0, "f"), np.zeros(0, "f"), [2, 3, 5, 11]], 11, mode="cubic"),
    case("RoiAlign", [IMAGE, ROIS, [0, 1, 1]], 10, output_height=2, output_width=3),
    case("GridSample", [IMAGE, (2, 3, 4, 2)], 16, mode="bilinear"),
    case("DFT", [(2, 6, 5, 1), 8], 17, onesided=1),
    case("GroupNormalization", [(2, 4, 3), (4,), (4,)], 21, num_groups=2),
]

WINDOWS = [
    *(
        case(op, [IMAGE], kernel_shape=[k, 2], strides=[s, s], pads=[p, 0, p, 1], ceil_mode=1, **extra)
        for op, extra in (("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1}))
        for k, s, p in ((2, 2, 1), (3, 2, 0), (3, 3, 2), (2, 4, 0))
    ),
    *(
        case(
            "MaxPool", [IMAGE], 12, 2, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 1], storage_order=o
        )
        for o in (0, 1)
    ),
    *(
        case(op, [IMAGE, (3, 1, 3, 4), (3,)], strides=[2, 3], auto_pad=mode, group=3)
        for op, mode in itertools.product(("Conv", "ConvTranspose"), ("SAME_UPPER", "SAME_LOWER", "VALID"))
    ),
    case(
        "ConvTranspose",
        [IMAGE, (3, 2, 3, 3)],
        strides=[2, 2],
        pads=[1, 0, 1, 2],
        output_padding=[1, 1],
        dilations=[2, 1],
    ),
    case("ConvTranspose", [IMAGE, (3, 2, 3, 3)], strides=[2, 2], output_shape=[12, 16]),
    case("LpPool", [IMAGE], kernel_shape=[2, 3], p=3, pads=[1, 1, 0, 0]),
    case("LRN", [(1, 6, 2, 2)], size=3, alpha=0.5),
    case("MaxRoiPool", [IMAGE, [[i % 2, *roi] for i, roi in enumerate(ROIS)]], pooled_shape=[2, 3]),
    *(
        case("RoiAlign", [IMAGE, ROIS, [0, 1, 1]], mode=m, output_width=2, sampling_ratio=r)
        for m in ("avg", "max")
        for r in (0, 2)
    ),
    *(
        case("GridSample", [IMAGE, (2, 5, 4, 2)], mode=mode, padding_mode=padding, align_corners=corners)
        for mode, padding, corners in itertools.product(
            ("linear", "nearest"), ("zeros", "border", "reflection"), (0, 1)
        )
    ),
    *(
        case(
            "Resize",
            [IMAGE, None, [1.0, 1.0, 0.7, 2.5]],
            mode=mode,
            coordinate_transformation_mode=coordinates,
        )
        for mode in ("nearest", "linear", "cubic")
        for coordinates in ("half_pixel", "pytorch_half_pixel", "asymmetric", "half_pixel_symmetric")
    ),
    case(
        "Resize",
        [IMAGE, None, [1.0, 1.0, 2.0, 3.0]],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    ),
]


def recurrent(op, gates, direction, extras=(), **attrs):
    sides = 1 + (direction == "bidirectional")
    weights = [(sides, gates * 3, 4), (sides, gates * 3, 3), (sides, gates * 6)]
    states = [(sides, 2, 3)] * (1 + (op == "LSTM"))
    inputs = [(5, 2, 4), *weights, Fed([5, 3], np.int32), *states, *extras]
    return case(op, inputs, 14, 1 + len(states), hidden_size=3, direction=direction, **attrs)


RECURRENT = [
    *(
        recurrent(op, n, way)
        for op, n in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
        for way in ("reverse", "bidirectional")
    ),
    recurrent("GRU", 3, "bidirectional", linear_before_reset=1, clip=0.7),
    recurrent("LSTM", 4, "bidirectional", [(2, 9)], clip=0.7),
    recurrent("LSTM", 4, "forward", input_forget=1),
    recurrent(
        "GRU",
        3,
        "forward",
        activations=["Affine", "ScaledTanh"],
        activation_alpha=[0.1, 2.0],
        activation_beta=[0.4, 0.5],
    ),
    recurrent(
        "LSTM",
        4,
        "forward",
        activations=["HardSigmoid", "LeakyRelu", "Softsign"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
    case("LSTM", [(5, 2, 4), (1, 12, 4), (1, 12, 3)], 7, ["", "h"], hidden_size=3),
]

OTHERS = [
    *(
        case("Slice", [(5,), [start], [end], [0], [step]])
        for start, end, step in (
            (-9, -END, -1),
            (END, -9, -2),
            (3, 3, 1),
            (-END, 9, 2),
            (END, END, 1),
            (-2, 0, -1),
        )
    ),
    case("Reshape", [(0, 3, 4), [0, 12]]),
    case("Reshape", [CUBE, Fed([0, -1])]),
    case("Expand", [(3, 1), Fed([2, 1, 0])]),
    case("Concat", [(0, 3), (2, 3)], axis=0),
    case("MatMul", [(2, 0), (0, 3)]),
    case("Einsum", [(2, 1, 3, 4), (1, 5, 4, 2)], equation="...ij, ...jk"),
    case("Pow", [Fed([2, 3, 9]), [0.5]]),
    case("CumSum", [CUBE, -2], exclusive=1, reverse=1),
    case("ArgMax", [Fed([[1, 3, 3]], np.float32)], axis=1, select_last_index=1),
    case("OneHot", [Fed([[0, -1, 7]]), 3, [0.5, 2.0]], axis=1),
    case("Range", [0.5, 2.1, 0.25]),
    case("Range", [Fed(7), 1, -2]),
    case("NonZero", [Fed([[0, 1], [2, 0]])]),
    case("Unique", [Fed([3, 1, 3, 2])], outputs=4, sorted=0),
    case("PRelu", [CUBE, [0.25]]),
    case("Det", [(2, 3, 3)]),
    case("STFT", [(2, 40, 1), 4, (16,)]),
    case("DynamicQuantizeLinear", [Fed(np.zeros(3, np.float32))], outputs=3),
    case("QuantizeLinear", [(4, 6), positive(4, 2) / 9, codes((4, 2))], 21, axis=1, block_size=4),
    case("MatMulInteger", [Fed(codes((3, 4))), codes((4, 5), np.int8), np.uint8(7), codes(5, np.int8)]),
    case(
        "ConvInteger", [Fed(codes(IMAGE)), codes((2, 3, 2, 2)), np.uint8(7), np.uint8(3)], pads=[1, 1, 1, 1]
    ),
    case(
        "Attention",
        [(2, 3, 8), (2, 5, 4), (2, 5, 4), Fed(RNG.random((3, 5)) > 0.3)],
        23,
        q_num_heads=4,
        kv_num_heads=2,
    ),
]


@pytest.mark.parametrize(
    ("op", "inputs", "opset", "outputs", "attrs"), OLDER_OPSETS + WINDOWS + RECURRENT + OTHERS
)
def test_op_with_fixed_and_with_symbolic_dims(op, inputs, opset, outputs, attrs):
    model, feeds = one_node(op, inputs, opset, outputs, **attrs)
    assert_like_onnx_runtime(model, feeds)
    if op != "DFT":
        for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim if feeds else ()):
            if op not in ("GridSample", "STFT") or axis < 2:
                dim.dim_param = f"n{axis}"
        assert_like_onnx_runtime(model, feeds)


def test_a_reshape_target_that_turns_out_zero_is_refused():
    graph = nk.load(
        from_text("""g (float[a, b] x, float[c] like) => (float[?, ?] y) <int64[1] rest = {-1}> {
            n = Shape(like)
            target = Concat<axis = 0>(n, rest)
            y = Reshape(x, target)
        }""")
    )
    program = nk.compile(graph, backend="numpy")
    assert program(np.ones((2, 3), "f"), np.ones(3, "f")).shape == (3, 2)
    with pytest.raises(nk.NNKitError, match="c >= 1"):
        program(np.ones((2, 3), "f"), np.ones(0, "f"))


def test_repeated_nonzero_of_one_mask_shares_its_symbol():
    text = """g (bool[n] m) => (int64[1, ?] a, int64[1, ?] b) {
        a = NonZero(m)
        copy = Identity(m)
        b = NonZero(copy)
    }"""
    graph = assert_like_onnx_runtime(from_text(text), {"m": np.array([True, False, True])})
    assert graph["a"].shape == graph["b"].shape


def test_weights_of_four_bits_dequantize():
    text = """g (float s) => (float[4] y) <int4[4] w = {161, 127}, int4 z = {1}> {
        y = DequantizeLinear(w, s, z)
    }"""
    assert_like_onnx_runtime(from_text(text, 21), {"s": np.array(0.5, "f")})


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [4000], "mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomUniformLike", [(4000,)], {"low": 1.0, "high": 4.0}, 2.5, 0.75**0.5),
        ("Bernoulli", [Fed(np.full(4000, 0.2, "f"))], {}, 0.2, 0.4),
        ("Multinomial", [Fed(np.log([[0.2, 0.8]]), "f")], {"sample_size": 4000}, 0.8, 0.4),
        ("Dropout", [Fed(np.ones(4000, "f")), 0.2, True], {}, 1, 0.5),
    ],
)
def test_random_ops_follow_their_distribution_and_the_seed(op, inputs, attrs, mean, deviation):
    model, feeds = one_node(op, inputs, **attrs)
    program = nk.compile(nk.load(model), backend="numpy")
    first, again, other = (program.run(feeds, seed=seed)["out0"] for seed in (1, 1, 2))
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), rel=0.08)
    assert np.array_equal(first, again) and not np.array_equal(first, other)
