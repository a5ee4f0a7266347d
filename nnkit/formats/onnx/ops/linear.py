"""Matrix products."""

from __future__ import annotations

import string
from collections import Counter
from typing import Any

import numpy as np

from nnkit.errors import ShapeError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import AsDefined, never_negative
from nnkit.formats.onnx.ops.elementwise import scaled
from nnkit.ir import Value, emit, is_float
from nnkit.ops import build
from nnkit.ops.define import require_rank
from nnkit.shapes import Size, broadcast_shapes, require_same_shape, same

lowers("matmul", "onnx.MatMul", size_blind=True)(lambda a, b: a @ b)


@lowers("matmul", "onnx.GroupedMatMul", size_blind=True)
def grouped_matmul(x: Value, weights: Value, groups: Value, *bias: Value, transB: int = 0) -> AsDefined:
    return AsDefined(x, weights, never_negative(groups), *bias)


def transposed(matrix: Value, flag: int) -> Value:
    return build.move_axis(matrix, -1, -2) if flag and matrix.rank > 1 else matrix


@lowers("matmul", "onnx.Gemm", size_blind=True)
def gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
    transB: int = 0, opset: int = 13,
) -> Any:  # fmt: skip
    require_rank(a, "A", *((1,) if opset >= 29 else (2, 2)))
    require_rank(b, "B", 2, 2)
    a, b = transposed(a, transA), transposed(b, transB)
    if not is_float(a.dtype) and not (float(alpha).is_integer() and float(beta).is_integer()):
        wide = scaled(build.cast(a @ b, np.float64), alpha)
        return build.cast(wide if c is None else wide + scaled(build.cast(c, np.float64), beta), a.dtype)
    if c is None or beta == 0:
        return scaled(a @ b, alpha)
    c = scaled(c, beta)
    if alpha == 1 and c.shape[:-1] in ((), (1,)) and 0 < c.rank <= a.rank and same(c.shape[-1], b.shape[1]):
        return emit("linear", a, b, build.reshape(c, c.shape[-1:]))
    product = scaled(a @ b, alpha)
    require_same_shape(
        broadcast_shapes(product.shape, c.shape), product.shape, "C must not enlarge the product"
    )
    return product + c


@lowers("matmul", "onnx.Einsum", size_blind=True)
def einsum(*operands: Value, equation: str) -> Any:
    """The core's einsum has no ellipsis, no implicit result and no broadcasting, so all are spelled out."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ShapeError(
            f"the equation {equation!r} must have one term for each of the {len(operands)} inputs"
        )
    if not arrow:
        counts = Counter(letter for letter in left if letter.isalpha())
        result = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    hidden = [x.rank - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden, strict=True)]
    sizes: dict[str, Size] = {}
    for term, x in zip(terms, operands, strict=True):
        if len(term) != x.rank:
            raise ShapeError(f"the equation {equation!r} must have one letter for each axis of each input")
        for letter, size in zip(term, x.shape, strict=True):
            (sizes[letter],) = broadcast_shapes((sizes.get(letter, 1),), (size,))
    stretched = [
        build.broadcast(x, [sizes[letter] for letter in term])
        for term, x in zip(terms, operands, strict=True)
    ]
    return emit("einsum", *stretched, equation=f"{','.join(terms)}->{result.replace('...', spare)}")
