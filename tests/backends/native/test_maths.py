"""The polynomials against float64's functions: their error in ulps, and their ends."""

import numpy as np
import pytest
from scipy.special import erf

from tests.support.native import CPUS, compiled, graph_of

MOST_ULPS = {"exp": 1.5, "log": 1.5, "log1p": 2.5, "tanh": 3, "erf": 3}
ENDS = [0.0, -0.0, 1e-45, -1e-45, 1, -1, 88.72, 88.73, -103.9, -104.1, 3e38, -3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("on", list(CPUS)[1::2])
@pytest.mark.parametrize("name", MOST_ULPS)
def test_error_over_all_of_float32(name, on):
    spread = np.arange(0, 2**32, 4099, dtype=np.int64).astype(np.uint32).view(np.float32)
    x = np.concatenate([np.float32(ENDS), spread, np.linspace(-105, 90, 200_001, dtype=np.float32)])
    ours = compiled(graph_of("x: f32[n]", f"y = {name}(x)"), on)(x)
    with np.errstate(all="ignore"):
        exact = (erf if name == "erf" else getattr(np, name))(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    special = ~np.isfinite(rounded) | (x == 0)
    np.testing.assert_array_equal(ours[special], rounded[special])
    np.testing.assert_array_equal(np.signbit(ours[:2]), np.signbit(rounded[:2]))
    errors = np.abs(ours[~special] - exact[~special]) / np.spacing(np.abs(rounded[~special]))
    assert errors.max() <= MOST_ULPS[name]


def test_division_is_exact_and_subnormals_are_kept():
    program = compiled(graph_of("x: f32[n]", "c: f32[] = const 41; y = div(x, c)"), optimize=True)
    x = np.float32([*(41 * np.arange(1000)), 41e-42])
    np.testing.assert_array_equal(program(x), x / np.float32(41))
    assert program(x)[-1] > 0
