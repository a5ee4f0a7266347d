"""Each kernel against the NumPy kernels, over its attributes, at sizes that leave partial tiles."""

import numpy as np
import pytest

import nnkit as nk
from nnkit.backends.opencl import OpenCL
from nnkit.ops.activations import ACTIVATIONS
from tests.support.opencl import Constant, check, normal, require_device, together

require_device()

LAYOUTS = ("channels_first", "channels_last")
SPECIAL = np.float32(
    [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, 30, -100, 100, 1e-6, 1e6, np.inf, -np.inf, np.nan]
)
UNARY = (
    "exp expm1 log log1p sqrt rsqrt erf sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh "
    "floor ceil round sign abs neg relu sigmoid silu softplus"
)
BINARY = "add sub mul div pow rem mod maximum minimum equal less less_equal"


def test_unary():
    mixed = np.float32([1e-6, -1e-3, 0.005, 0.02, 1e7, np.inf])  # lanes of one vector must not interfere
    with together() as check:
        for op in UNARY.split():
            check(op, np.concatenate([mixed, SPECIAL, normal(30)]))


WITH_ATTRIBUTES = [
    ("leaky_relu", {"slope": 0.3}),
    ("hard_sigmoid", {"slope": 0.2, "offset": 0.4}),
    ("gelu", {"approximate": False}),
    ("gelu", {"approximate": True}),
    ("clip", {"low": -1, "high": 2.0}),
    ("clip", {"low": 2.0, "high": 1.0}),
    ("clip", {"high": 0.7}),
    ("clip", {"low": 0.7}),
]


def test_unary_with_attributes():
    with together() as check:
        for op, attrs in WITH_ATTRIBUTES:
            check(op, np.concatenate([SPECIAL, normal(30)]), **attrs)


def test_binary_on_every_pair_of_special_values():
    with together() as check:
        for op in BINARY.split():
            check(op, SPECIAL[:, None], SPECIAL)


BROADCASTS = [
    ((), ()),
    ((9001,), ()),
    ((2, 1, 17), (3, 1)),
    ((5, 3), (3,)),
    ((2, 1, 3, 1, 2, 1), (2, 1, 3, 1, 2)),
    ((0, 3), (1,)),
]


def test_broadcasting():
    with together() as check:
        for left, right in BROADCASTS:
            check("sub", normal(*left), normal(*right, seed=1))


WRAPPING = [
    ("add", "i8"),
    ("mul", "i1"),
    ("sub", "u1"),
    ("maximum", "i4"),
    ("less", "u8"),
    ("xor", "i2"),
    ("or", "?"),
    ("equal", "?"),
]


def test_integers_wrap_around():
    with together() as check:
        for op, dtype in WRAPPING:
            a, b = (np.random.default_rng(seed).integers(-3, 3, 37) * (2**40 + 100) for seed in (0, 1))
            check(op, a.astype(dtype), b.astype(dtype))


@pytest.mark.parametrize("dtype", ["?", "i4"])
def test_not(dtype):
    check("not", np.arange(-9, 9).astype(dtype))


def test_where():
    with together() as check:
        for dtype in ["f4", "i8", "f2"]:
            check("where", normal(3, 1, 19) > 0, normal(2, 19).astype(dtype), np.asarray(7, dtype))


CASTS = [("f4", "i8"), ("f4", "i1"), ("f4", "?"), ("i8", "f4"), ("?", "f4"), ("i8", "u1")]


def test_cast():
    with together() as check:
        for old, new in CASTS:
            check("cast", np.arange(-200, 200, 12.5).astype(old), dtype=np.dtype(new))


MOVEMENTS = [
    ("reshape", {"shape": (19, 15)}),
    ("identity", {}),
    ("transpose", {"perm": (2, 0, 1)}),
    ("transpose", {"perm": (1, 0, 2)}),
    ("broadcast", {"shape": (2, 3, 5, 19)}),
    ("tile", {"repeats": (2, 1, 3)}),
    ("tile", {"repeats": (2, 0, 3)}),
    ("slice", {"axes": (2, 1), "starts": (-2, 1), "stops": (None, 100), "steps": (-3, 2)}),
    ("slice", {"axes": (0,), "starts": (2,), "stops": (1,), "steps": (1,)}),
    ("split", {"axis": 2, "sizes": (2, 0, 17)}),
    ("pad", {"pads": ((0, 1), (-1, 2), (3, -2)), "value": 7}),
    ("pad", {"pads": ((5, -7), (-6, 3), (0, 0)), "value": 7}),
    *(
        ("pad", {"pads": ((0, 0), (7, 2), (-1, 3)), "mode": m})
        for m in ("edge", "reflect", "symmetric", "wrap")
    ),
]


@pytest.mark.parametrize("dtype", ["f4", "i8", "?"])
def test_movement(dtype):
    with together() as check:
        for op, attrs in MOVEMENTS:
            check(op, (normal(3, 5, 19) * 9).round().astype(dtype), **attrs)


def test_concat():
    check("concat", normal(2, 3, 5), Constant(normal(2, 1, 5)), normal(2, 0, 5), normal(2, 20, 5), axis=1)


INDICES = [np.int64([[0, -3], [2, 1]]), np.int32(1), np.int64([]), Constant(np.int64([2, -1]))]


def test_gather():
    with together() as check:
        for axis in [0, 1, 2]:
            for indices in INDICES:
                check("gather", normal(3, 5, 19), indices, axis=axis)


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(nk.NNKitError, match=f"gather.*index {index} is out of range for an axis of size 5"):
        check("gather", normal(5, 3), np.int64([0, index]), axis=0)


REDUCTIONS = [
    ((3, 5, 19), (2,)),
    ((3, 5, 19), (0,)),
    ((3, 5, 7), (2, 0)),
    ((3, 5), (0, 1)),
    ((3, 2), ()),
    ((3, 0), (1,)),
    ((0, 3), (1,)),
]


@pytest.mark.parametrize("op", ["reduce_sum", "reduce_mean", "reduce_prod", "reduce_max", "reduce_min"])
def test_reductions(op):
    with together() as check:
        for shape, axes in REDUCTIONS:
            x = normal(*shape)
            x.flat[7:8] = np.nan
            check(op, x, axes=axes, keepdims=len(axes) == 1)


def test_a_long_sum_keeps_its_digits():
    check("reduce_mean", np.full(3_000_001, 0.1, np.float32), axes=(0,), tolerance=1e-5)


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
def test_softmax(op):
    with together() as check:
        for axis in [0, 1, 2]:
            x = normal(3, 5, 37) * 40
            x[0, 0, 0], x[1, 1, :], x[2, 2, 2] = np.nan, -np.inf, np.inf
            check(op, x, axis=axis)


NORMS = [((2,), [(19,), (19,)]), ((1, 2), [(5, 1)]), ((0, 2), []), ((1,), [(), (3, 1, 1)])]


@pytest.mark.parametrize("op", ["layer_norm", "rms_norm"])
def test_norms(op):
    with together() as check:
        for axes, affine in NORMS:
            check(op, normal(3, 5, 19) + 30, *(normal(*shape) for shape in affine), axes=axes, epsilon=1e-3)


@pytest.mark.parametrize("axis", [1, 2])
def test_batch_norm(axis):
    check("batch_norm", normal(2, 5, 5), *(abs(normal(5, seed=seed)) for seed in range(4)), axis=axis)


PRODUCTS = [
    ((53, 19), (19, 67)),
    ((3, 7), (7, 64)),
    ((2, 3, 5, 7), (7, 9)),
    ((2, 1, 5, 7), (3, 7, 33)),
    ((5, 7), (2, 7, 3)),
    ((7,), (2, 7, 3)),
    ((7,), (7, 3)),
    ((2, 5, 7), (7,)),
    ((7,), (7,)),
    ((5, 0), (0, 3)),
    ((0, 4), (4, 3)),
    ((2, 4), (4, 0)),
]


@pytest.mark.parametrize("kind", [np.asarray, Constant])
def test_matmul(kind):
    with together() as check:
        for left, right in PRODUCTS:
            check("matmul", normal(*left), kind(normal(*right, seed=1)))


def test_nan_stays_in_its_row_and_column():
    a, b = normal(9, 5), normal(5, 35)
    a[8, 1], b[2, 34] = np.nan, np.inf
    check("linear", a, Constant(b), activation="relu")


def test_linear():
    with together() as check:
        for activation in [None, *ACTIVATIONS]:
            check(
                "linear",
                normal(2, 13, 21),
                Constant(normal(21, 37)),
                Constant(normal(37)),
                activation=activation,
            )


EQUATIONS = ["abc,cd->abd", "bqhd,bkhd->bhqk", "ab,cd->dbac", "abc,cbd->", "ab,ab->ba"]


def test_einsum():
    with together() as check:
        for equation in EQUATIONS:
            sizes = dict(zip("abcdqhk", (2, 3, 5, 7, 4, 2, 9), strict=True))
            terms = equation.partition("->")[0].split(",")
            check("einsum", *(normal(*map(sizes.get, term)) for term in terms), equation=equation)


ATTENTIONS = [
    [(2, 3, 5, 7), (2, 3, 35, 7), (2, 3, 35, 9), (2, 1, 1, 35)],
    [(2, 3, 5, 7), (2, 1, 6, 7), (1, 6, 9)],
    [(5, 7), (6, 7), (6, 9), (2, 5, 6)],
    [(5, 7), (0, 7), (0, 9)],
]


def test_attention():
    with together() as check:
        for shapes in ATTENTIONS:
            check("attention", *(normal(*shape, seed=i) for i, shape in enumerate(shapes)), scale=0.4)


@pytest.mark.parametrize("attrs", [{}, {"zero_nans": True}, {"fill": -1e4}])
def test_attention_with_a_boolean_mask(attrs):
    mask = np.tril(np.ones((5, 19), bool), -1)  # the first query sees no key
    check("attention", normal(2, 5, 7), normal(2, 19, 7), normal(2, 19, 3), mask, scale=0.4, **attrs)


def in_layout(layout, x, w=None):
    """Data, and perhaps a filter, that were given with channels first."""
    if layout == "channels_last":
        x, w = np.moveaxis(x, 1, -1), w if w is None else np.moveaxis(w, (0, 1), (-1, -2))
    return x if w is None else (x, w)


def window_attrs(rank, **given):
    return {"strides": (1,) * rank, "dilations": (1,) * rank, "pads": ((0, 0),) * rank, **given}


CONVS = [
    ((2, 5, 9, 11), (35, 5, 3, 3), {"pads": ((1, 1), (1, 1))}),
    ((1, 19, 7, 6), (3, 19, 3, 3), {"pads": ((0, 2), (-1, 3))}),
    ((1, 3, 15, 13), (7, 3, 5, 2), {"strides": (2, 3), "dilations": (1, 2), "pads": ((2, 1), (0, 1))}),
    ((2, 17, 5, 5), (9, 17, 1, 1), {}),
    ((2, 17, 5, 5), (9, 17, 1, 1), {"strides": (2, 2)}),
    ((2, 6, 7, 7), (9, 2, 3, 3), {"groups": 3}),
    ((2, 19, 7, 21), (19, 1, 3, 3), {"groups": 19, "pads": ((1, 1), (1, 1))}),
    ((1, 5, 9, 9), (15, 1, 3, 2), {"groups": 5, "strides": (2, 1), "dilations": (2, 2)}),
    ((2, 4, 33), (6, 4, 5), {"dilations": (3,), "pads": ((6, 6),)}),
    ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"pads": ((1, 0), (0, 0), (1, 1))}),
    ((0, 5, 4, 4), (3, 5, 3, 3), {}),
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["direct", "gemm", "winograd"])
def test_conv(method, layout):
    with together(OpenCL(conv=method)) as check:
        for data, filters, attrs in CONVS:
            x, w = in_layout(layout, normal(*data), normal(*filters, seed=1) / 4)
            attrs = window_attrs(len(data) - 2, **attrs, layout=layout)
            check("conv", x, Constant(w), Constant(normal(filters[0])), **attrs, activation="relu")
            check("conv", x, w, **attrs)


TRANSPOSED_CONVS = [
    ((2, 5, 4, 3), (5, 7, 3, 2), {"strides": (2, 3), "pads": ((1, 0), (0, -2))}),
    ((1, 6, 9), (6, 2, 4), {"groups": 3, "strides": (2,), "dilations": (2,), "pads": ((1, 1),)}),
    ((1, 3, 1, 1), (3, 1, 2, 2), {"groups": 3}),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_conv_transpose(layout):
    with together() as check:
        for data, filters, attrs in TRANSPOSED_CONVS:
            x, w = in_layout(layout, normal(*data), normal(*filters, seed=1))
            bias = normal(filters[1] * attrs.get("groups", 1))
            attrs = window_attrs(len(data) - 2, **attrs, layout=layout)
            check("conv_transpose", x, Constant(w), bias, **attrs, activation="relu")
            check("conv_transpose", x, w, **attrs)


POOLS = [
    ("max_pool", (2, 19, 9, 8), {"window": (3, 3), "strides": (2, 2), "pads": ((1, 1), (0, 2))}),
    ("max_pool", (1, 3, 40), {"window": (3,), "dilations": (2,)}),
    ("avg_pool", (2, 19, 9, 8), {"window": (3, 2), "strides": (2, 1), "pads": ((1, 2), (1, 0))}),
    ("avg_pool", (1, 3, 9), {"window": (4,), "pads": ((1, 3),), "counted_pads": ((1, 1),)}),
    ("avg_pool", (1, 2, 3, 4, 5), {"window": (2, 2, 2), "dilations": (1, 2, 2)}),
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pools(layout):
    with together() as check:
        for op, data, attrs in POOLS:
            x = normal(*data) - 2
            x.flat[11] = np.nan
            check(op, in_layout(layout, x), **window_attrs(len(data) - 2, **attrs, layout=layout))


RESIZES = [
    {"axes": (1, 2), "sizes": (11, 40)},
    {"axes": (2, 0), "sizes": (7, 3), "coordinates": "align_corners", "antialias": True},
    {"axes": (1,), "sizes": (8,), "scales": (1.7,), "coordinates": "asymmetric", "rounding": "floor"},
    {"axes": (1,), "sizes": (0,)},
]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize(mode):
    with together() as check:
        for attrs in RESIZES:
            check("resize", normal(2, 5, 19), mode=mode, **attrs)


def test_a_bound_that_would_wrap_around_is_refused():
    with pytest.raises(nk.NNKitError, match="1000 does not fit in i8"):
        check("clip", np.arange(5, dtype=np.int8), high=1000)
