"""Past a limit, a model is refused or left unfolded: quickly, and in little memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

REFUSED = ("nodes", "recursion", "nesting", "nesting in text", "formula", "powers")
LEFT_ALONE = ("fill", "sum of a fill", "range", "doubling", "parts", "window", "trips")


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are set with setrlimit")
def test_limits_hold_under_a_cap_on_memory_and_time():
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.past_limits"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # each thread reserves memory
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        **dict.fromkeys(REFUSED, "LimitError"),
        **dict.fromkeys(LEFT_ALONE, "small"),
        **dict.fromkeys(("digits", "rank"), "problems"),
    }
