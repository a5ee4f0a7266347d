"""The StableHLO ops: against LiteRT where it has a kernel, and else against XLA, whose ops they are."""

import numpy as np
import pytest

pytest.importorskip("ai_edge_litert")
pytest.importorskip("tflite")

from jax import lax

import nnkit as nk
from nnkit.formats.dialects import LOWERINGS
from tests.support.results import assert_close, evaluated
from tests.support.tflite import Operator, Tensor, const, model, reference, saved, table
from tests.support.tflite_cases import bits, f32, i32, positive

CASES = []


def case(op, inputs, expect=None, kind=None, out=None, inner=(), **options):
    """With no `expect`, LiteRT is the judge. `inner` are the subgraphs, numbered from 1."""
    outputs = out or [Tensor(dtype=inputs[-1].dtype if kind is None else inputs[0].dtype)]
    operator = Operator(
        f"STABLEHLO_{op}", inputs, outputs, kind and table(f"Stablehlo{kind}Options", **options)
    )
    fed = [tensor for tensor in inputs if tensor.data is None]
    CASES.append(pytest.param(model((fed, [operator], outputs), *inner), fed, expect, id=op))


def combining(op, dtype="float32", out=None, options=None):
    """A subgraph of two elements. With no op, it gives the second."""
    a, b, c = Tensor((), dtype), Tensor((), dtype), Tensor((), out or dtype)
    return [([a, b], [Operator(f"STABLEHLO_{op}", [a, b], [c], options)], [c]) if op else ([a, b], [], [b])]


for op, function in {
    "ABS": lax.abs, "CBRT": lax.cbrt, "COSINE": lax.cos, "EXPONENTIAL": lax.exp, "FLOOR": lax.floor,
    "LOGISTIC": lax.logistic, "NEGATE": lax.neg, "TANH": lax.tanh,
}.items():  # fmt: skip
    case(op, [f32(9)], function)
for op, function in {"LOG": lax.log, "RSQRT": lax.rsqrt}.items():
    case(op, [positive(9)], function)
for op, function in {"DIVIDE": lax.div, "REMAINDER": lax.rem, "SUBTRACT": lax.sub}.items():
    case(op, [i32(9), i32(9, span=(1, 4))], function)
for op in ("ADD", "MAXIMUM", "MINIMUM", "MULTIPLY"):
    case(op, [f32(2, 3), f32(2, 3)])
case("AND", [i32(9), i32(9)])
case("OR", [bits(9), bits(9)], lax.bitwise_or)
case("SHIFT_LEFT", [i32(9), i32(9, span=(0, 9))])
case("POWER", [positive(9), f32(9)], lax.pow)
case("SELECT", [bits(9), f32(9), f32(9)], lax.select)
case("CLAMP", [f32(9), f32(9), f32(9)], lax.clamp)
case("CONVERT", [f32(9)], lambda x: lax.convert_element_type(x, np.int32), out=[i32()])
for direction, function in enumerate((lax.eq, lax.ne, lax.ge, lax.gt, lax.le, lax.lt)):
    operands = [i32(20, span=(0, 3)), i32(20, span=(0, 3))]
    case("COMPARE", operands, function, "Compare", [bits()], comparisonDirection=direction)
case("RESHAPE", [f32(2, 6)], lambda x: lax.reshape(x, (3, 4)), out=[f32(3, 4)])
case("TRANSPOSE", [f32(2, 3, 4)], lambda x: lax.transpose(x, (2, 0, 1)), "Transpose", permutation=[2, 0, 1])
case("CONCATENATE", [f32(2, 1), f32(2, 3)], lambda *xs: lax.concatenate(xs, 1), "Concatenate", dimension=1)
case(
    "IOTA", [], lambda: lax.broadcasted_iota(np.int32, (2, 3, 2), 1), "Iota", [i32(2, 3, 2)], iotaDimension=1
)
case(
    "BROADCAST_IN_DIM", [f32(3, 1)], lambda x: lax.broadcast_in_dim(x, (3, 2, 4), (0, 2)), "BroadcastInDim",
    [f32(3, 2, 4)], broadcastDimensions=[0, 2],
)  # fmt: skip
case(
    "SLICE", [f32(4, 7)], lambda x: lax.slice(x, (1, 0), (3, 7), (1, 3)), "Slice",
    startIndices=[1, 0], limitIndices=[3, 7], strides=[1, 3],
)  # fmt: skip
case(
    "DYNAMIC_SLICE", [f32(4, 7), i32(span=(3, 9)), i32(span=(0, 4))], lambda x,
    *at: lax.dynamic_slice(x, at, (2, 3)), "DynamicSlice", sliceSizes=[2, 3],
)  # fmt: skip
case(
    "DYNAMIC_UPDATE_SLICE", [f32(4, 7), f32(2, 3), i32(span=(3, 9)), i32(span=(0, 4))],
    lambda x, new, *at: lax.dynamic_update_slice(x, new, at), out=[f32()],
)  # fmt: skip
case(
    "PAD",
    [f32(3, 4), f32()],
    None,
    "Pad",
    edgePaddingLow=[1, -1],
    edgePaddingHigh=[0, 2],
    interiorPadding=[2, 1],
)
case(
    "REDUCE", [f32(3, 4, 2), f32()], lambda x, start: lax.reduce(x, start, lax.max, (0, 2)), "Reduce",
    inner=combining("MAXIMUM"), dimensions=[0, 2], bodySubgraphIndex=1,
)  # fmt: skip
for op, start in (("ADD", 0.0), ("MAXIMUM", -1.5)):
    case(
        "REDUCE_WINDOW", [f32(5, 6), const(start)], None, "ReduceWindow", inner=combining(op),
        bodySubgraphIndex=1, windowDimensions=[2, 3], windowStrides=[2, 1], baseDilations=[1, 2],
        windowDilations=[2, 1], padding=[1, 0, 2, 1],
    )  # fmt: skip
case(
    "SORT", [f32(3, 9)], lambda x: lax.rev(lax.sort(x), (1,)), "Sort", dimension=1, comparatorSubgraphIndex=1,
    inner=combining("COMPARE", out="bool", options=table("StablehloCompareOptions", comparisonDirection=3)),
)  # fmt: skip
ROWS = {"offsetDims": [2, 3], "collapsedSliceDims": [0], "indexVectorDim": 2, "sliceSizes": [1, 2, 2]}
operands = [f32(3, 4, 2), i32(2, 3, 2, span=(0, 5))]
case("GATHER", operands, None, "Gather", [f32(2, 3, 2, 2)], startIndexMap=[1, 0], **ROWS)
# LiteRT reads past its arrays when the indices have no axis for their coordinates.
operands = [f32(3, 4, 2), i32(2, 3, span=(0, 5))]
case("GATHER", operands, lambda x, at: x[at.clip(0, 2), :2], "Gather", startIndexMap=[0], **ROWS)
NUMBERS = lax.GatherDimensionNumbers(offset_dims=(0, 2), collapsed_slice_dims=(1,), start_index_map=(2, 1))
case(
    "GATHER", [f32(3, 4, 5), i32(2, 6, span=(-2, 7))], lambda x,
    at: lax.gather(x, at.T, NUMBERS, (2, 1, 3), mode="clip"), "Gather", offsetDims=[0, 2],
    collapsedSliceDims=[1], startIndexMap=[2, 1], indexVectorDim=0, sliceSizes=[2, 1, 3],
)  # fmt: skip
for op in ("ADD", "MAXIMUM", None):
    case(
        "SCATTER", [f32(3, 4, 2), const([[0, 2], [1, 0], [2, 1], [0, 9]]), f32(4, 2, 2)], None, "Scatter",
        inner=combining(op), updateWindowDims=[1, 2], insertedWindowDims=[0], scatterDimsToOperandDims=[1, 0],
        indexVectorDim=1, updateComputationSubgraphIndex=1,
    )  # fmt: skip
case(
    "DOT_GENERAL", [f32(3, 2, 4), f32(4, 5, 2)], lambda a,
    b: lax.dot_general(a, b, (((2,), (0,)), ((1,), (2,)))), "DotGeneral", lhsBatchingDimensions=[1],
    rhsBatchingDimensions=[2], lhsContractingDimensions=[2], rhsContractingDimensions=[0],
)  # fmt: skip
case(
    "CONVOLUTION", [f32(2, 4, 7), f32(6, 2, 3)],
    lambda x, w: lax.conv_general_dilated(x, w, (2,), [(1, 2)], (2,), (3,), ("NCH", "OIH", "HNC"), 2),
    "Convolution", windowStrides=[2], padding=[1, 2], lhsDilation=[2], rhsDilation=[3], featureGroupCount=2,
    batchGroupCount=1, inputFeatureDimension=1, inputSpatialDimensions=[2], kernelInputFeatureDimension=1,
    kernelSpatialDimensions=[2], outputBatchDimension=1, outputFeatureDimension=2,
    outputSpatialDimensions=[0],
)  # fmt: skip
asked, more, taken, doubled = f32(), bits(), f32(), f32()
case(
    "WHILE", [positive()], lambda x: lax.while_loop(lambda y: y < 50, lambda y: y + y, x), "While",
    condSubgraphIndex=1, bodySubgraphIndex=2,
    inner=[
        ([asked], [Operator("LESS", [asked, const(50.0)], [more])], [more]),
        ([taken], [Operator("STABLEHLO_ADD", [taken, taken], [doubled])], [doubled]),
    ],
)  # fmt: skip


@pytest.mark.parametrize(("tables", "fed", "expect"), CASES)
def test_op_matches(tables, fed, expect, tmp_path):
    path, rng = saved(tables, tmp_path), np.random.default_rng(0)
    arrays = [tensor.random(rng) for tensor in fed]
    expected = (
        [np.asarray(expect(*arrays))]
        if expect
        else reference(path, arrays, "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    )
    assert_close(evaluated(nk.load(path), arrays), expected)
    assert_close(evaluated(nk.optimize(nk.load(path)), arrays), expected)


def test_subgraph_that_the_core_cannot_combine_by_is_refused(tmp_path):
    x, y = f32(3), f32()
    options = table("StablehloReduceOptions", dimensions=[0], bodySubgraphIndex=1)
    tables = model(
        ([x], [Operator("STABLEHLO_REDUCE", [x, const(0.0)], [y], options)], [y]), *combining("SUBTRACT")
    )
    with pytest.raises(nk.NNKitError, match="must apply one of"):
        nk.compile(nk.load(saved(tables, tmp_path)))


def test_every_op_has_a_case():
    nk.ir.find_op("tflite.ADD")
    supported = {name.partition("_")[2] for name in LOWERINGS if name.startswith("tflite.STABLEHLO")}
    assert supported == {each.id for each in CASES} | {"COMPOSITE"}
