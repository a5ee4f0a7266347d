"""The ops of ONNX Runtime's own domain, against ONNX Runtime."""

import numpy as np
import pytest

import nnkit as nk
from tests.support.models import onnx_runtime
from tests.support.onnx_cases import Fed, assert_like_onnx_runtime, one_node

pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(2)
X, U8, I8, I32 = (2, 3, 8), np.uint8, np.int8, np.int32
MASK, IDS = Fed([[1, 1, 0], [1, 1, 1]], I32), Fed([[1, 4, 0], [2, 2, 3]], I32)
PAST, ANGLES = (2, 2, 4, 16), [(9, 8), (9, 8)]


def case(op, inputs, outputs=1, **attrs):
    return pytest.param(
        op if op.startswith("Simplified") else f"com.microsoft.{op}", inputs, outputs, attrs, id=op
    )


def codes(shape, dtype=U8, top=60):
    return RNG.integers(0 if dtype == U8 else -top, top, shape).astype(dtype)


def scales(*shape):
    return RNG.uniform(0.01, 0.03, shape).astype(np.float32)


def grouped(length, total, past, rest=(), **attrs):
    inputs = [
        (2, length, 64),
        (2, length, 32),
        (2, length, 32),
        past,
        past,
        Fed([total - 1] * 2, I32),
        I32(total),
    ]
    return case("GroupQueryAttention", [*inputs, *rest], 3, num_heads=4, kv_num_heads=2, **attrs)


FLOAT = [
    case("Gelu", [X]),
    case("BiasGelu", [X, (8,)]),
    case("FastGelu", [X, (8,)]),
    case("QuickGelu", [X]),
    case("SimplifiedLayerNormalization", [X, (8,)], epsilon=0.1),
    case("SkipLayerNormalization", [X, X, (8,), (8,), (8,)], ["y", "", "", "sum"]),
    case("SkipSimplifiedLayerNormalization", [X, X, (8,)], ["y", "", "", "sum"], epsilon=0.1),
    case("EmbedLayerNormalization", [IDS, MASK, (5, 8), (6, 8), (2, 8), (8,), (8,), MASK], 3),
    case("FusedMatMul", [(2, 4, 3), (2, 5, 4)], transA=1, transB=1, alpha=0.5),
    case("FusedMatMul", [(3, 2, 4), (2, 4, 5)], transBatchA=1),
    case("FusedGemm", [(3, 4), (4, 5), (5,)], activation="LeakyRelu", activation_alpha=0.2),
    case("FusedGemm", [(3, 4), (4, 5)], activation="Softplus"),
    case("FusedGemm", [(3, 4), (4, 5)], activation="Selu", activation_alpha=1.5, activation_gamma=0.5),
    case("FusedConv", [(1, 2, 5, 5), (3, 2, 3, 3)], activation="HardSigmoid", activation_params=[0.3, 0.4]),
    case("FusedConv", [(1, 2, 5, 5), (3, 2, 3, 3), (3,), (1, 3, 3, 3)], activation="Relu"),
    case("FusedConv", [(1, 2, 5, 5), (3, 2, 3, 3)], activation="Clip", activation_params=[0.0, 1.5]),
    case("Attention", [X, (8, 24), (24,), MASK], num_heads=2),
    case("Attention", [X, (8, 20), (20,), Fed([2, 3], I32)], num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
    case(
        "Attention", [X, (8, 24), (24,), Fed([3, 3, 1, 0], I32), None, (2, 2, 3, 3)], num_heads=2, scale=0.1
    ),
    case("Attention", [X, (8, 24), (24,), None, (2, 2, 2, 5, 4)], 2, num_heads=2, unidirectional=1),
    case("MultiHeadAttention", [X, X, (2, 3, 4), (20,), MASK, (1, 2, 3, 3)], num_heads=2),
    case("MultiHeadAttention", [X, (2, 2, 5, 4), (2, 2, 5, 4)], num_heads=2),
    case(
        "MultiHeadAttention",
        [X, X, X, None, None, None, (2, 2, 5, 4), (2, 2, 5, 4)],
        3,
        num_heads=2,
        unidirectional=1,
    ),
    *(
        case("MultiHeadAttention", [(2, n, 8), (2, 5, 8), (2, 5, 8)], num_heads=2, unidirectional=1)
        for n in (1, 3)
    ),
    grouped(3, 3, None),
    grouped(3, 3, None, causal=1, softcap=0.0, qk_output=0, k_quant_type="NONE"),
    grouped(3, 3, None, [*ANGLES, Fed([[2, 0, 1], [5, 4, 3]])], do_rotary=1),
    grouped(1, 5, PAST, [*ANGLES, Fed([[2], [7]])], do_rotary=1),
    grouped(3, 3, (2, 2, 0, 16), ANGLES, do_rotary=1),
    grouped(1, 5, PAST, ANGLES, do_rotary=1, rotary_interleaved=1),
    grouped(1, 5, PAST, local_window_size=2),
    case("RotaryEmbedding", [X, Fed([[0, 2, 1], [3, 4, 5]]), (9, 2), (9, 2)]),
    case(
        "RotaryEmbedding",
        [(2, 2, 3, 8), Fed([2]), (9, 2), (9, 2)],
        interleaved=1,
        rotary_embedding_dim=4,
        num_heads=2,
    ),
    case("DynamicQuantizeMatMul", [X, codes((8, 5), I8), scales(5), codes(5, I8), (5,)]),
    case(
        "MatMulIntegerToFloat", [Fed(codes(X)), codes((8, 5), I8), 0.1, scales(5), U8(9), codes(5, I8), (5,)]
    ),
    case("MatMulNBits", [(2, 40), codes((5, 3, 8), top=256), scales(15)], K=40, N=5, block_size=16, bits=4),
    case(
        "MatMulNBits",
        [(2, 40), codes((5, 3, 8), top=256), scales(5, 3), codes((5, 2), top=256)],
        K=40,
        N=5,
        block_size=16,
        bits=4,
    ),
    case("MatMulNBits", [(2, 32), codes((5, 2, 16), top=256), scales(10)], K=32, N=5, block_size=16, bits=8),
    case(
        "QGemm",
        [Fed(codes((3, 4))), 0.1, U8(9), codes((5, 4), I8), scales(5), np.zeros(5, I8), codes(5, I32)],
        transB=1,
    ),
    case(
        "DynamicQuantizeLSTM",
        [
            (4, 1, 5),
            codes((2, 5, 12), I8),
            codes((2, 3, 12), I8),
            (2, 24),
            *[None] * 4,
            *[scales(2), np.zeros(2, I8)] * 2,
        ],
        3,
        hidden_size=3,
        direction="bidirectional",
    ),
]

Q, RESULT = [Fed(codes((2, 3, 4, 4))), 0.11, U8(20)], [0.07, U8(90)]
QUANTIZED = [
    case("QLinearAdd", [*Q, codes(4), 0.05, U8(3), *RESULT]),
    case("QLinearMul", [*Q, codes(4), 0.05, U8(3), *RESULT]),
    case("QLinearSigmoid", [*Q, 1 / 256, U8(0)]),
    case("QLinearLeakyRelu", [*Q, *RESULT], alpha=0.2),
    case("QLinearAveragePool", [*Q, *RESULT], kernel_shape=[2, 2], channels_last=1),
    case(
        "QLinearAveragePool",
        [*Q, *RESULT],
        kernel_shape=[3, 3],
        strides=[2, 2],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("QLinearSoftmax", [*Q, 1 / 256, U8(0)], opset=11),
    case("QLinearGlobalAveragePool", [*Q, *RESULT]),
    case("QLinearSoftmax", [*Q, 1 / 256, U8(0)], axis=-1, opset=13),
    case("QLinearConcat", [*RESULT, *Q, *Q], axis=1),
    case("QGemm", [Fed(codes((3, 4))), 0.1, U8(9), codes((4, 5), I8), 0.01, I8(0), None, *RESULT], alpha=0.5),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "attrs"), FLOAT)
def test_float_results_match(op, inputs, outputs, attrs):
    graph = assert_like_onnx_runtime(*one_node(op, inputs, 20, outputs, **attrs), atol=1e-4)
    assert all(node.dialect == "core" for node in graph.nodes)


@pytest.mark.parametrize(("op", "inputs", "outputs", "attrs"), QUANTIZED)
def test_quantized_results_differ_only_at_ties(op, inputs, outputs, attrs):
    model, feeds = one_node(op, inputs, 20, outputs, **attrs)
    ours, theirs = (
        nk.compile(nk.load(model), backend="numpy").run(feeds)["out0"],
        onnx_runtime(model, feeds)["out0"],
    )
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert np.abs(ours.astype(int) - theirs).max() <= 1 and np.mean(ours != theirs) < 0.05


def test_the_padding_of_a_short_prompt_attends_as_in_onnx_runtime():
    inputs = [(2, 3, 64), (2, 3, 32), (2, 3, 32), None, None, Fed([2, 0], I32), I32(3)]
    op = "com.microsoft.GroupQueryAttention"
    assert_like_onnx_runtime(*one_node(op, inputs, 20, 3, num_heads=4, kv_num_heads=2), atol=1e-4)


def test_an_option_that_would_change_the_result_is_refused():
    op, inputs, outputs, attrs = grouped(3, 3, None, softcap=2.0).values
    with pytest.raises(nk.NNKitError, match="softcap is not supported"):
        nk.compile(nk.load(one_node(op, inputs, 20, outputs, **attrs)[0]), backend="numpy")
