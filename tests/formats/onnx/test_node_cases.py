"""The node cases of the `onnx` package. Set NNKIT_ALL_CASES=1 to run them all on XLA too."""

import os
import re

import pytest

import nnkit as nk
from tests.support.onnx_cases import as_array, assert_close, is_standard, node_cases

TIED_TO_NUMPYS_GENERATOR = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")

# The expected values round each step of a softmax to float16. ONNX Runtime is as far from them as we are.
LOOSER = {"test_attention_4d_causal_fp16": 2e-3, "test_attention_4d_causal_fp16_expanded": 2e-3}
# A compiled tanh is a few ulps from NumPy's, and `1 + tanh(x)` near 0 magnifies that in one element.
LOOSER_IF_COMPILED = {"test_geglu_tanh": 3e-3, "test_geglu_tanh_expanded": 3e-3}


def outcomes(cases, backend):
    """The names of the cases that pass, that are refused, and that fail (with the failure)."""
    passed, refused, failed = [], [], {}
    looser = LOOSER if backend == "numpy" else LOOSER | LOOSER_IF_COMPILED
    for case in cases:
        if TIED_TO_NUMPYS_GENERATOR.match(case.name):
            continue
        try:
            program = nk.compile(nk.load(case.model), backend=backend)
            for inputs, outputs in case.data_sets:
                feeds = {
                    info.name: as_array(data)
                    for info, data in zip(case.model.graph.input, inputs, strict=True)
                }
                results = list(program.run(feeds).values())
                assert_close(results, as_array(list(outputs)), looser.get(case.name, case.rtol), case.atol)
            passed.append(case.name)
        except nk.NNKitError:
            refused.append(case.name)
        except Exception as error:
            failed[case.name] = repr(error)[:200]
    return passed, refused, failed


@pytest.mark.parametrize("backend", ["numpy", "native", "xla"])
def test_cases_on_standard_tensors(backend):
    cases = [case for _, case in sorted(node_cases().items()) if is_standard(case)]
    cases = cases if backend != "xla" or os.environ.get("NNKIT_ALL_CASES") else cases[::16]
    passed, refused, failed = outcomes(cases, backend)
    assert failed == {}
    expected = "image_decoder|dequantizepacked|dilations_large" + "|_det_" * (backend == "native")
    assert [name for name in refused if not re.search(expected, name)] == []
    assert len(passed) >= 0.96 * len(cases) > 80


def test_cases_on_other_types_pass_or_are_refused():
    passed, refused, failed = outcomes([c for c in node_cases().values() if not is_standard(c)], "numpy")
    assert failed == {}
    assert {"test_sequence_map_add_2_sequences", "test_loop13_seq"} <= set(passed)
    assert "test_equal_string" in refused
