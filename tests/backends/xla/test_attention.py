"""Attention on XLA against its definition in float64, at sizes that XLA hands to its library kernels."""

import numpy as np
import pytest
import scipy.special

import nnkit as nk
from nnkit.ir import Builder, Type, emit
from nnkit.shapes import symbol


def on_xla(*arrays, **attrs):
    with Builder() as builder:
        types = (Type(a.dtype, (symbol("n"), *a.shape[1:]) if a.ndim == 4 else a.shape) for a in arrays)
        inputs = [builder.input(name, each) for name, each in zip("qkvm", types, strict=False)]
        graph = builder.finish([emit("attention", *inputs, **attrs)])
    return nk.compile(graph, backend="xla")(*arrays)


def by_definition(q, k, v, mask=0, *, scale, zero_nans=False):
    with np.errstate(all="ignore"):
        scores = q.astype(np.float64) @ k.swapaxes(-1, -2) * scale
        scores = np.where(mask, scores, -np.inf) if np.asarray(mask).dtype == bool else scores + mask
        weights = scipy.special.softmax(scores, -1)
    return (np.nan_to_num(weights) if zero_nans else weights) @ v


def queries_keys_values(batch):
    return np.random.default_rng(0).standard_normal((3, batch, 4, 64, 16), np.float32)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("zero_nans", [False, True])
@pytest.mark.parametrize("kind", ["bool", "infinite", "lowest"])
def test_masks_and_rows_with_nothing_to_see(batch, zero_nans, kind):
    allowed = np.random.default_rng(1).random((batch, 1, 64, 64)) < 0.7
    allowed[0, 0, 5] = False
    hidden = -np.inf if kind == "infinite" else np.finfo(np.float32).min
    mask = allowed if kind == "bool" else np.where(allowed, 0, hidden).astype(np.float32)
    arrays, attrs = (*queries_keys_values(batch), mask), {"scale": 0.3, "zero_nans": zero_nans}
    np.testing.assert_allclose(on_xla(*arrays, **attrs), by_definition(*arrays, **attrs), atol=1e-5)


def test_a_nan_reaches_its_own_row_alone():
    q, k, v = queries_keys_values(1)
    q[0, 1, 7, 3] = np.nan
    np.testing.assert_allclose(on_xla(q, k, v, scale=0.3), by_definition(q, k, v, scale=0.3), atol=1e-5)


@pytest.mark.parametrize("rows", [2, 64])
def test_huge_scores_pick_one_value(rows):
    q, k, v = queries_keys_values(1)[..., :rows, :]
    np.testing.assert_allclose(on_xla(q * 1e12, k, v, scale=0.3), by_definition(q * 1e12, k, v, scale=0.3))


def test_no_keys_give_zeros():
    q, k, v = queries_keys_values(1)
    np.testing.assert_array_equal(on_xla(q, k[:, :, :0], v[:, :, :0], scale=1.0), np.zeros_like(q))
