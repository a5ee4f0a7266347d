"""Work-group schedules under Oclgrind, which finds data races, split barriers and stray accesses."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("pyopencl")
pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="needs Oclgrind: apt install oclgrind")


def simulated(suite):
    """Its exit status, and what it reports under the name of each case."""
    # Optimising would bring in instructions that the simulator does not know.
    options = ["--data-races", "--max-errors", "3", "--build-options", "-cl-opt-disable"]
    command = ["oclgrind", *options, sys.executable, "-m", "tests.support.simulated", suite]
    root, env = Path(__file__).parents[3], {**os.environ, "PYOPENCL_NO_CACHE": "1"}
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=root, env=env)
    return result.returncode, result.stderr.splitlines()


@pytest.mark.parametrize("suite", ["layers", "layers_for_a_cpu", "ops", "dtypes", "any_schedule"])
def test_results_are_right_and_nothing_is_reported(suite):
    status, lines = simulated(suite)
    assert status == 0 and lines and all(line.startswith("# ") for line in lines), "\n".join(lines)


def test_a_missing_barrier_is_reported():
    assert any("data race" in line for line in simulated("without_barriers")[1])
