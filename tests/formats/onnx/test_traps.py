"""The small models in tests/cases, each written after a fault that another tool had."""

import pytest

import nnkit as nk
from tests.support.onnx_cases import TRAPS, assert_close, trap_runs


@pytest.mark.parametrize("options", [{"backend": "numpy", "optimize": False}, {}], ids=["plain", "default"])
@pytest.mark.parametrize("name", sorted(path.stem for path in TRAPS.glob("*.onnxtxt")))
def test_trap(name, options):
    program = nk.compile(nk.load(TRAPS / f"{name}.onnxtxt"), **options)
    for feeds, expected in trap_runs(name):
        if expected is None:
            with pytest.raises(nk.NNKitError):
                program.run(feeds)
        else:
            assert_close(list(program.run(feeds).values()), expected)
