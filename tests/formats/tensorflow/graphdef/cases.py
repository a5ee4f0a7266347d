"""One or more small graphs for every GraphDef op, and what TensorFlow must refuse. This needs TensorFlow."""

import dataclasses
import functools
import itertools

import numpy as np
import tensorflow as tf

raw = tf.raw_ops
rng = np.random.default_rng(0)
CASES = []
BOOLS = (False, True)


@dataclasses.dataclass
class Case:
    """`build` makes the graph, and `expect` the right results. With an `error`, a run must say that."""

    op: str
    arrays: tuple
    build: object
    expect: object = None
    error: str = None
    form: str = (
        "function"  # or "frozen" to Switch and Merge, "frozen with loops", or TensorFlow 1's "session"
    )


def f32(*shape, low=-4):
    """With few bits, so that the recording stays small."""
    return rng.uniform(low, 4, shape).astype(np.float16).astype(np.float32)


def i32(*shape, low=-9, high=10):
    return rng.integers(low, high, shape).astype(np.int32)


def bits(*shape):
    return rng.random(shape) < 0.5


def case(op, *arrays, build=None, expect=None, error=None, form="function", **attrs):
    """The arrays are fed to the op's first arguments, and the rest are constants. `build` does otherwise."""
    if build is None:
        function = getattr(raw, op)
        names = [name for name in function.__wrapped__.__code__.co_varnames if name not in attrs]

        def build(*xs):
            return function(**dict(zip(names, xs, strict=False)), **attrs)

    CASES.append(Case(op, arrays, build, expect, error, form))


def nchw(op, x, *rest, **attrs):
    """TensorFlow's CPU kernels may lack channels first, so the expected result is found channels last."""

    def first(entries):
        return [entries[0], entries[3], *entries[1:3]]

    moved = {
        key: first(v) if key in ("strides", "ksize", "dilations", "input_sizes") else v
        for key, v in attrs.items()
    }
    case(op, x, *rest, **attrs)
    last = CASES[-1].build
    case(
        op, x.transpose(0, 3, 1, 2), *rest, data_format="NCHW", **moved,
        expect=lambda x, *rest: tf.transpose(last(tf.transpose(x, (0, 2, 3, 1)), *rest), (0, 3, 1, 2)),
    )  # fmt: skip


def running_sums(x):
    """A loop over the second axis, in the way of a recurrent layer."""
    steps = tf.TensorArray(tf.float32, 4).unstack(tf.transpose(x, (1, 0, 2)))

    def step(i, total, sums):
        total += steps.read(i)
        return i + 1, total, sums.write(i, total)

    start = 0, x[:, 0], tf.TensorArray(tf.float32, 4, element_shape=(None, 3))
    return tf.while_loop(lambda i, *_: i < 4, step, start)[2].stack()


for op in (
    "Abs", "Atan", "Ceil", "Cos", "Cosh", "Elu", "Erf", "Erfc", "Exp", "Expm1", "Floor", "Identity",
    "LogSoftmax", "Neg", "OnesLike", "PreventGradient", "Rank", "Reciprocal", "Relu", "Relu6", "Rint",
    "Round", "Selu", "Shape", "Sigmoid", "Sign", "Sin", "Sinh", "Size", "Snapshot", "Softmax", "Softplus",
    "Softsign", "Square", "StopGradient", "Tan", "Tanh", "ZerosLike",
):  # fmt: skip
    case(op, f32(3, 7))
for op in ("Log", "Log1p", "Sqrt", "Rsqrt", "Asin", "Acos", "Asinh", "Atanh"):
    case(op, f32(3, 7, low=0.1) / 4)
for op in ("IsNan", "IsInf", "IsFinite"):
    case(op, np.array([1, np.nan, np.inf, -np.inf], np.float32))
for op in (
    "Add", "AddV2", "Sub", "Mul", "Div", "RealDiv", "Maximum", "Minimum", "SquaredDifference", "FloorDiv",
    "FloorMod",
):  # fmt: skip
    case(op, f32(2, 3, 4), f32(3, 1))
for op in (
    "Div", "FloorDiv", "FloorMod", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "NotEqual", "Less",
    "LessEqual", "Greater", "GreaterEqual",
):  # fmt: skip
    case(op, i32(20, 3), np.array([3, -3, 2], np.int32))
for op in ("LogicalAnd", "LogicalOr"):
    case(op, bits(4, 4), bits(4))
case("Acosh", f32(5, low=1))
for op in ("Mod", "TruncateMod"):
    case(op, i32(20, 3), np.array([3, -3, 2], np.int32))
case("LogicalNot", bits(5))
case("DivNoNan", f32(3), np.array([2, 0, -1], np.float32))
case("Pow", f32(3, 4, low=0.1), f32(4))
case("ClipByValue", f32(9), clip_value_min=-1.0, clip_value_max=2.0)
case("Select", bits(3), f32(3, 3), f32(3, 3))
case("SelectV2", bits(3), f32(3, 3), f32(3, 1))
case("LeakyRelu", f32(9), alpha=0.3)
for op in ("CheckNumerics", "CheckNumericsV2"):
    case(op, f32(3), message="")
case("EnsureShape", f32(2, 3), shape=[None, 3])
case("PlaceholderWithDefault", f32(2), shape=[2])
case("AddN", f32(3), f32(3), build=lambda a, b: raw.AddN(inputs=[a, b, a]))
case("IdentityN", f32(3), i32(2), build=lambda a, b: raw.IdentityN(input=[a, b]))
case("LRN", f32(2, 2, 3, 7), depth_radius=2, bias=2, alpha=0.3, beta=0.6)
case("LRN", f32(2, 2, 3, 7))
for dtype in (tf.int32, tf.int64, tf.bool, tf.float16, tf.float64):
    case("Cast", f32(9), DstT=dtype)
for flag in BOOLS:
    case("FakeQuantWithMinMaxVars", f32(99), min=-1.1, max=2.9, num_bits=4, narrow_range=flag)
    case("FakeQuantWithMinMaxArgs", f32(99), min=0.5, max=3, narrow_range=flag)
    for op in ("Sum", "Mean", "Prod", "Max", "Min"):
        case(op, f32(2, 3, 4), axis=[-1, 0], keep_dims=flag)
    for op in ("Any", "All"):
        case(op, bits(6, 2), axis=1, keep_dims=flag)
    for other in BOOLS:
        case("Cumsum", f32(3, 4), axis=-1, exclusive=flag, reverse=other)
        case("MatMul", f32(4, 4), f32(4, 4), transpose_a=flag, transpose_b=other)
        case("BatchMatMulV2", f32(2, 1, 4, 4), f32(3, 4, 4), adj_x=flag, adj_y=other)
case("FakeQuantWithMinMaxVarsPerChannel", f32(30, 2), min=[-1.0, -3.0], max=[2.0, 1.0])
case("Mean", i32(3, 5), axis=1)
case("Sum", f32(3, 5), axis=np.zeros(0, np.int32))
case("Sum", f32(3, 5), np.array(1, np.int32))
case("BatchMatMul", f32(2, 3, 4), f32(2, 4, 5))
for equation in ("abc,cd->abd", "...c,cd->d..."):
    case("Einsum", f32(2, 3, 4), f32(4, 5), build=lambda *xs, e=equation: raw.Einsum(inputs=xs, equation=e))
case("ArgMax", f32(3, 4), dimension=-1)
case("ArgMin", f32(3, 4), dimension=0, output_type=tf.int32)
case("TopKV2", f32(2, 6), k=3)
case("MatrixBandPart", f32(2, 4, 5), num_lower=1, num_upper=-1)
case("MatrixBandPart", f32(4, 4), num_lower=0, num_upper=2)

for padding, strides in itertools.product(("SAME", "VALID"), ([1, 1, 1, 1], [1, 2, 2, 1])):
    common = {"strides": strides, "padding": padding}
    nchw("Conv2D", f32(2, 7, 8, 3), filter=f32(3, 2, 3, 4), **common)
    nchw("DepthwiseConv2dNative", f32(2, 7, 8, 3), filter=f32(3, 2, 3, 2), **common)
    for op in ("MaxPool", "AvgPool"):
        nchw(op, f32(2, 7, 8, 3), ksize=[1, 3, 2, 1], **common)
    size = {"SAME": (8, 4), "VALID": (6, 3)}[padding][strides[1] - 1]
    nchw(
        "Conv2DBackpropInput",
        f32(2, size, size, 4),
        input_sizes=[2, 8, 8, 3],
        filter=f32(3, 3, 3, 4),
        **common,
    )
ONES = [1, 1, 1, 1]
EXPLICIT = {"strides": ONES, "padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}
nchw("Conv2D", f32(2, 7, 8, 3), f32(3, 2, 3, 4), strides=ONES, padding="SAME", dilations=[1, 2, 3, 1])
case("Conv2D", f32(2, 7, 8, 4), filter=f32(3, 3, 2, 6), **EXPLICIT)
case("MaxPool", f32(2, 7, 8, 4), ksize=[1, 3, 3, 1], **EXPLICIT)
VOLUME = {"strides": [1, 2, 1, 2, 1], "padding": "SAME"}
case("Conv3D", f32(2, 4, 5, 6, 2), filter=f32(2, 3, 2, 2, 3), **VOLUME)
case(
    "Conv3DBackpropInputV2",
    f32(2, 2, 5, 3, 3),
    input_sizes=[2, 4, 5, 6, 2],
    filter=f32(2, 3, 2, 2, 3),
    **VOLUME,
)
for op in ("MaxPool3D", "AvgPool3D"):
    case(op, f32(2, 4, 5, 6, 2), ksize=[1, 2, 3, 2, 1], **VOLUME)
nchw("BiasAdd", f32(2, 3, 3, 3), f32(3))
for op, training, layout in itertools.product(
    ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), BOOLS, ("NHWC", "NCHW")
):
    attrs = {"scale": f32(3), "offset": f32(3), "mean": f32(3), "variance": f32(3, low=0.1), "epsilon": 0.1}
    attrs |= {"is_training": training, "data_format": layout}
    normalise = functools.partial(getattr(raw, op), **attrs)
    case(op, f32(2, 3, 3, 3), build=lambda x, normalise=normalise: normalise(x=x)[0])
for op, size in itertools.product(
    ("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"), ([7, 10], [2, 1], [41, 23])
):
    for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        case(op, f32(1, 2, 14, 1 + (size[0] < 9)), size=size, **options)
for size, flag in itertools.product(([7, 10], [2, 1], [3, 23]), BOOLS):
    case("ResizeArea", f32(2, 5, 14, 2), size=size, align_corners=flag)
case("ResizeBilinear", i32(1, 4, 6, 2), np.array([5, 3], np.int32))

case("Reshape", f32(2, 3, 4), shape=[-1, 6])
case("Reshape", f32(2, 3, 4), np.array([4, -1], np.int32))
case("Reshape", f32(2, 3, 4), build=lambda x: tf.reshape(x, [tf.shape(x)[0], -1]))
case("Squeeze", f32(1, 3, 1))
case("Squeeze", f32(2, 3, 1), axis=[-1])
case("ExpandDims", f32(2, 3), axis=-1)
case("Transpose", f32(2, 3, 4), perm=[2, 0, 1])
case("ConcatV2", f32(2, 3), f32(4, 3), build=lambda *xs: raw.ConcatV2(values=xs, axis=-2))
case("Concat", f32(2, 3), f32(4, 3), build=lambda *xs: raw.Concat(concat_dim=0, values=xs))
case("Pack", f32(2, 3), f32(2, 3), build=lambda *xs: raw.Pack(values=xs, axis=-1))
case("Unpack", f32(3, 2), num=2, axis=-1)
case("Split", f32(2, 6), axis=1, num_split=3)
case("SplitV", f32(2, 6), size_splits=[1, -1, 2], axis=-1, num_split=3)
case("Slice", f32(3, 6), begin=[1, 2], size=[-1, 3])
case("Slice", f32(5, 6), i32(2, low=0, high=3), size=[2, 3])
CELLS = np.arange(480, dtype=np.float32).reshape(4, 5, 6, 4)
for _ in range(60):
    masks = {f"{name}_mask": int(rng.integers(8)) for name in ("begin", "end", "new_axis", "shrink_axis")}
    masks["ellipsis_mask"] = int(rng.choice([0, 1, 2, 4]))
    steps = [1 if masks["shrink_axis_mask"] >> i & 1 else int(rng.choice([1, 2, -1, -2])) for i in range(3)]
    case("StridedSlice", CELLS, begin=i32(3, low=-4, high=4), end=i32(3), strides=steps, **masks)
case("StridedSlice", f32(6, 2), np.array(-2, np.int32), build=lambda x, i: (x[i], x[i:]))
case("ReverseV2", f32(3, 4), axis=[1, 0])
case("Tile", f32(2, 3), multiples=[2, 3])
case("BroadcastTo", f32(3, 1), shape=[2, 3, 4])
case("BroadcastArgs", np.array([3, 1], np.int32), s1=[2, 1, 4])
case("Pad", f32(2, 3), paddings=[[1, 0], [2, 1]])
case("PadV2", f32(2, 3), f32(), paddings=[[1, 0], [2, 1]])
for mode in ("REFLECT", "SYMMETRIC"):
    case("MirrorPad", f32(3, 4), paddings=[[1, 2], [2, 0]], mode=mode)
nchw("DepthToSpace", f32(2, 2, 3, 8), block_size=2)
nchw("SpaceToDepth", f32(2, 4, 6, 2), block_size=2)
case("SpaceToBatchND", f32(2, 3, 5, 2), block_shape=[2, 3], paddings=[[1, 0], [0, 1]])
case("BatchToSpaceND", f32(12, 2, 3, 2), block_shape=[2], crops=[[1, 0]])
case("Fill", f32(), dims=[2, 3])
case("Range", f32(3), build=lambda x: tf.range(1, 4 * tf.shape(x)[0], 2))
case("Range", np.array(0.5, np.float32), limit=-2.0, delta=-0.75)
for axis, batch_dims in ((0, 0), (-1, 0), (1, 1), (2, 1), (2, -1)):
    case("GatherV2", f32(2, 3, 4), i32(2, 5, low=0, high=2), axis=axis, batch_dims=batch_dims)
case("Gather", f32(3, 4), i32(5, low=0, high=3))
case("GatherNd", f32(3, 4, 2), i32(5, 2, low=0, high=3))
case("ScatterNd", i32(6, 1, low=0, high=3), f32(6, 2), shape=[4, 2])
case("TensorScatterUpdate", f32(4, 2), np.array([[2], [0]], np.int32), f32(2, 2))
case("ReverseSequence", f32(3, 5, 2), i32(3, low=0, high=6), seq_dim=1)
case("RFFT", f32(2, 17), fft_length=[15])
case("RFFT2D", f32(2, 4, 10), fft_length=[4, 8])
for op in ("Real", "Imag", "ComplexAbs"):
    case(
        op,
        f32(2, 8),
        build=lambda x, op=op: getattr(raw, op)(
            **{"x" if op == "ComplexAbs" else "input": tf.signal.rfft(x) * (1 + 2j)}
        ),
    )
for op in ("FromTensor", "GetItem", "Reserve", "SetItem", "Stack"):
    case(f"TensorList{op}", f32(2, 4, 3), build=running_sums)
case("Where", bits(3, 4))
for axis in (-1, 0):
    case("OneHot", i32(2, 3, low=-1, high=5), depth=4, on_value=2.0, off_value=-1.0, axis=axis)
EXTREMES = np.array([-(2**31), -(2**31) + 1, 2**31 - 1, -7, 6], np.int32)
for divisor in (3, -3):
    case("FloorDiv", EXTREMES, np.array(divisor, np.int32))
for limit in (0.3, 0.6, 1.2, 4.9):
    case("Range", np.array(0, np.float32), limit=limit, delta=0.1)
case("Erfc", np.array([4.5, 6], np.float32))
case("FakeQuantWithMinMaxVars", f32(5), min=0.0, max=0.0)
case("StridedSlice", f32(4, 3), begin=[1], end=[0], strides=[1], begin_mask=1, shrink_axis_mask=1)
case(
    "Einsum",
    f32(2, 1, 3, 4),
    f32(5, 4, 2),
    build=lambda *xs: raw.Einsum(inputs=xs, equation="a...bc,...cd->a...bd"),
)
case(
    "Conv2DBackpropInput",
    f32(1, 4, 4, 2),
    input_sizes=[8, 7],
    filter=f32(3, 3, 3, 2),
    strides=[1, 2, 2, 1],
    padding="SAME",
)
STRAY = np.array([[0, 1], [-1, 0], [2, 0], [1, 4], [9, 9]], np.int32)
case("GatherNd", f32(3, 4, 2), indices=STRAY, bad_indices_policy="IGNORE")
case("ScatterNd", f32(5, 2), indices=STRAY, shape=[3, 4, 2], bad_indices_policy="IGNORE")
case("TensorScatterUpdate", f32(3, 4, 2), f32(5, 2), indices=STRAY, bad_indices_policy="IGNORE")
SIGNS = {
    name: tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([]))
    for name, function in (("then_branch", tf.abs), ("else_branch", lambda x: -tf.abs(x)))
}
for size in (0, 1, 2):
    case(
        "If",
        np.zeros(size, np.float32),
        f32(),
        build=lambda x, y: raw.If(cond=x, input=[y], Tout=[tf.float32], **SIGNS),
    )


def checked(x):
    """A side effect, which makes TensorFlow choose the stateful form of the op that holds it."""
    with tf.control_dependencies([tf.debugging.Assert(tf.size(x) >= 0, [x])]):
        return tf.identity(x)


for wrap, names in (
    (tf.identity, "StatelessIf StatelessWhile PartitionedCall"),
    (checked, "If While StatefulPartitionedCall"),
):
    branch, loop, call = names.split()
    for sign in (1, -1):
        case(
            branch,
            sign * f32(3, low=1),
            build=lambda x, f=wrap: tf.cond(x[0] > 0, lambda: f(x)[1:], lambda: -x),
        )
    case(
        loop, f32(2, 3),
        build=lambda x, f=wrap: tf.while_loop(
            lambda i, y: i < 3, lambda i, y: (i + 1, tf.concat([f(y), x], 0)), (0, x[:, :]),
            shape_invariants=(tf.TensorShape([]), tf.TensorShape([None, 3])),
        ),
    )  # fmt: skip
    case(
        call,
        f32(2, 6),
        build=lambda x, f=wrap: tf.function(
            lambda y: tuple(tf.math.top_k(f(y), 2)), experimental_attributes={"_noinline": True}
        )(x),
    )


for op in ("Case", "StatelessCase"):
    for index in (-1, 0, 1, 5):
        case(
            op, np.array(index, np.int32), f32(),
            build=lambda i, x, op=op: getattr(raw, op)(
                branch_index=i, input=[x], Tout=[tf.float32], branches=list(SIGNS.values())
            ),
        )  # fmt: skip
SPECIAL = np.array([0.0, -0.0, 1, -2, np.inf, -np.inf, np.nan], np.float32)
case("Atan2", SPECIAL[:, None], SPECIAL)
case("Atan2", f32(9).astype(np.float64), f32(9).astype(np.float64))
for x in (-3, 0.3, 2, 7, 25):
    case("Erfc", np.array([x], np.float64))
case("Imag", np.array([complex(np.inf, 2), 1 - 3j], np.complex64))
case("Imag", np.array([1 - 3j]), Tout=tf.float64)
for op in ("LeftShift", "RightShift"):
    case(op, i32(20), i32(20, low=-3, high=40))
case("Bitcast", f32(2, 3), type=tf.int16)
case("Bitcast", i32(3, 2), type=tf.int64)
case("Bucketize", f32(3, 9), boundaries=[-2.0, 0.0, 3.0])
case("MatrixDiag", f32(2, 3))
case("SparseToDense", np.array([[0, 1], [2, 0]], np.int32), f32(2), f32(), output_shape=[3, 2])
case("SegmentSum", f32(5, 2), np.array([0, 0, 2, 2, 3], np.int32))
for op in ("Sum", "Prod", "Max", "Min"):
    case(f"UnsortedSegment{op}", f32(8, 2), i32(8, low=-1, high=3), num_segments=4)
case("Unique", i32(20))
case("Unique", i32(0), out_idx=tf.int64)
case("Unique", i32(9), build=lambda x: tf.function(lambda y: tuple(tf.unique(y))[::-1])(x))


def ints(*elements):
    return np.array(elements, np.int32)


for op, operands, attrs in (
    ("Gather", (f32(3), ints(-1)), {}),
    ("GatherV2", (f32(2, 3), ints([0], [-1])), {"axis": 1, "batch_dims": 1}),
    ("GatherNd", (f32(3, 2), ints([0, -1])), {}),
    ("ScatterNd", (ints([-1]), f32(1)), {"shape": [3]}),
    ("TensorScatterUpdate", (f32(3), ints([-2]), f32(1)), {}),
    ("SparseToDense", (ints(-1), f32(), f32()), {"output_shape": [3]}),
    ("SegmentSum", (f32(2), ints(-1, 0)), {}),
    ("Slice", (f32(3), ints(-2)), {"size": [1]}),
    ("Slice", (f32(3), ints(-2), ints(-2)), {}),
    ("Pad", (f32(3), ints([-1, 0])), {}),
    ("ReverseSequence", (f32(1, 3), ints(-1)), {"seq_dim": 1}),
    ("Pow", (ints(2), ints(-1)), {}),
):
    case(op, *operands, error="negative", **attrs)
case(
    "TensorListGetItem", f32(3, 2), np.array(-1, np.int32), error="negative",
    build=lambda x, i: tf.TensorArray(tf.float32, 3).unstack(x).read(i),
)  # fmt: skip
for op in ("Div", "FloorDiv", "FloorMod", "TruncateMod"):
    case(op, ints(1, 2), ints(1, 0), error="by 0")
case("MirrorPad", f32(3), paddings=[[3, 0]], mode="REFLECT", error="cells to mirror")
case("UnsortedSegmentSum", f32(2), ints(0, 3), num_segments=3, error="number of segments")
case("SegmentSum", f32(3), ints(1, 0, 1), error="sorted")
for dtype in (np.int32, np.float32):
    case("Range", np.array(3, dtype), limit=dtype(1), delta=dtype(1), error="toward its limit")


def positive_only(x):
    tf.debugging.assert_positive(x, message="x must be positive")
    return x * 2


def only_its_shape(x):
    return tf.shape(tf.debugging.check_numerics(tf.math.log(x), "x must be positive"))


def apart(function):
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})


def unread_call(x):
    apart(lambda y: (positive_only(y), None)[1])(x)
    return -x


def in_loop(in_body, in_condition):
    return lambda x: tf.while_loop(
        lambda i, y: (in_condition(y), i < 2)[1], lambda i, y: (i + 1, (in_body(y), y - 0.25)[1]), (0, x)
    )[0]


def old_assert(x):
    with tf.control_dependencies([tf.debugging.assert_positive(x, message="x must be positive")]):
        return tf.identity(x * 2)


GUARDED = [
    ("Assert", positive_only, "function"),
    ("Assert", positive_only, "frozen"),
    ("Assert", old_assert, "session"),
    ("Assert", unread_call, "function"),
    ("Assert", lambda x: tf.shape(apart(positive_only)(x)), "function"),
    ("Assert", lambda x: tf.cond(x[0] < 9, lambda: positive_only(x), lambda: x), "function"),
    ("Assert", lambda x: tf.cond(x[0] < 9, lambda: old_assert(x), lambda: x), "session"),
    ("Assert", in_loop(positive_only, tf.identity), "function"),
    ("Assert", in_loop(tf.identity, positive_only), "function"),
    ("CheckNumerics", only_its_shape, "function"),
]
for op, build, form in GUARDED:
    case(op, f32(3, low=1), build=build, form=form)
    case(op, np.array([1, -1], np.float32), build=build, form=form, error="x must be positive")
case("Assert", -f32(3, low=1), build=lambda x: tf.cond(x[0] > 0, lambda: positive_only(x), lambda: x))
case("CheckNumerics", np.array([1, np.inf], np.float32), message="logits", error="NaN or infinity. logits")


def nested_choices(x, outer, inner):
    def both():
        y = tf.cond(inner, lambda: tf.reshape(x, [-1]) + 1, lambda: tf.constant([7.0]))
        return tf.cond(outer, lambda: y * 2, lambda: y * 3), tf.cond(
            tf.constant(False), lambda: -x, lambda: x
        )

    first, second = tf.cond(outer, both, lambda: (x[0], x * x))
    return first, tf.cond(tf.reduce_sum(second) > 0, lambda: second, lambda: tf.zeros_like(second))


for form, outer, inner in itertools.product(("session", "frozen"), BOOLS, BOOLS):
    case("Merge", f32(2, 3), np.array(outer), np.array(inner), build=nested_choices, form=form)
for flag in BOOLS:
    case(
        "Switch", f32(3), form="session",
        build=lambda x, flag=flag: tf.cond(
            tf.compat.v1.placeholder_with_default(flag, ()), lambda: -x, lambda: tf.nn.relu(x)
        ),
    )  # fmt: skip
    case(
        "Merge", f32(3), np.array(flag), form="session",
        build=lambda x, p: raw.Merge(inputs=[side * 2 for side in raw.Switch(data=x, pred=p)]),
    )  # fmt: skip


def keras_case(op, shape, make_layers, form):
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([tf.keras.Input(shape), *make_layers(tf.keras.layers)])
    case(op, f32(2, *shape), build=lambda x: model(x, training=False), form=form)


keras_case(
    "Conv2D", (6, 6, 2),
    lambda k: [
        k.Conv2D(3, 3, padding="same"), k.BatchNormalization(), k.ReLU(), k.SeparableConv2D(4, 3, strides=2),
        k.GlobalAveragePooling2D(), k.Dropout(0.5), k.Dense(3, "softmax"),
    ],
    "frozen",
)  # fmt: skip
keras_case("While", (4, 3), lambda k: [k.LSTM(3, return_sequences=True), k.GRU(2)], "frozen with loops")
