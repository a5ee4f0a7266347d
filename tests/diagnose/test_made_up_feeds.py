"""Without feeds, `nk.compare` and `verify=True` must still reach the numbers on which two graphs differ."""

import pytest

import nnkit as nk
from nnkit.diagnose import VerificationError
from tests.support.rewriting import graph_of


@pytest.mark.parametrize("type_", ["f32[]", "f32[4]", "i32[3]"])
def test_compare_tries_negative_numbers_in_short_inputs(type_):
    size, same = (graph_of(f"(x: {type_}) {{ y = {op}(x) }}") for op in ("abs", "identity"))
    assert not nk.compare(size, same).matches
    assert nk.compare(size, nk.compile(size, backend="numpy")).matches


@pytest.mark.parametrize("tolerance", ["1e-3", -1, float("nan")])
def test_compare_refuses_a_tolerance_that_is_no_size(tolerance):
    graph = graph_of("(x: f32[4]) { y = exp(x) }")
    with pytest.raises(nk.NNKitError, match="tolerance= must be a number"):
        nk.compare(graph, graph, tolerance=tolerance)


@pytest.mark.parametrize(
    "text",
    [
        "(x: f32[2]) { y = clip(x, high=255.0) }",
        "(x: f16[2]) { y = clip(x, low=-1000.0) }",
        "(x: i32[2]) { last: i32[] = const 511; y = minimum(x, last) }",
        "(x: i32[2]) { narrow = cast(x, dtype=i8); y = cast(narrow, dtype=i32) }",
    ],
)
def test_verify_goes_beyond_far_thresholds(text):
    @nk.rule("clip", "minimum", "cast")
    def forget_the_bound(graph, node):
        return bounded.inputs[0] if node.output.name == "y" else None

    bounded = graph_of(text)
    with pytest.raises(VerificationError, match="forget_the_bound"):
        nk.optimize(bounded, passes=[forget_the_bound], verify=True)
