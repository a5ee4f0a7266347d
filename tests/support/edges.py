"""Arithmetic and casts at the ends of each dtype."""

import ml_dtypes
import numpy as np

from tests.support.core_ops import BINARY
from tests.support.native import graph_of

INTEGERS = ["i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"]
FLOATS = ["f16", "bf16", "f32", "f64"]


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        ends = np.iinfo(dtype)
        return (
            np.array([ends.min, ends.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 33, 64, ends.max], object)
            .clip(ends.min)
            .astype(dtype)
        )
    ends = ml_dtypes.finfo(dtype)
    sizes = [
        0,
        float(ends.smallest_subnormal),
        float(ends.tiny),
        0.5,
        1,
        1.5,
        2.5,
        3,
        41,
        float(ends.max),
        np.inf,
    ]
    return np.array([*sizes, *(-size for size in sizes), np.nan], float).astype(dtype)


def arithmetic(dtype):
    binary = BINARY.split() + ["and", "or", "xor", "shift_left", "shift_right"] * (dtype in INTEGERS)
    unary = ["neg", "abs", "sign", "floor", "ceil", "round", "relu"]
    if dtype == "bool":
        binary, unary = ["add", "mul", "maximum", "minimum", "equal", "less", "less_equal", "xor"], ["not"]
    lines = [f"y_{op} = {op}(a, b)" for op in binary] + [f"y_{op} = {op}(a)" for op in unary]
    returned = ", ".join(line.partition(" ")[0] for line in lines)
    graph = graph_of(f"a: {dtype}[n, 1], b: {dtype}[m]", "; ".join([*lines, f"return {returned}"]))
    return graph


def casts(dtype):
    targets = [*INTEGERS, *FLOATS, "bool"]
    lines = [f"to_{target} = cast(x, dtype={target})" for target in targets]
    graph = graph_of(f"x: {dtype}[n]", "; ".join([*lines, "return " + ", ".join(f"to_{t}" for t in targets)]))
    x = (
        np.array([0, 0.4, 1, 2.7, 100.5, 127, -0.9], graph.inputs[0].dtype)
        if dtype in FLOATS
        else edge_values(graph.inputs[0].dtype)
    )
    return graph, x
