from threading import Event

import numpy as np
import pytest

import nnkit as nk
from nnkit.passes.rule import Rule
from nnkit.stopping import Stopped, stopped_by
from tests.support.pictures import net, residual


def test_the_rewrite_engine_stops_before_the_next_node():
    request, seen = Event(), []

    def ask_to_stop(graph, node):
        seen.append(node)
        request.set()

    with stopped_by(request), pytest.raises(Stopped):
        nk.optimize(residual(4), passes=[Rule("ask_to_stop", (), ask_to_stop, "user", "")])
    assert len(seen) == 1


@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
def test_a_stopped_program_runs_again(executor):
    program, x = nk.compile(net(), backend="numpy", executor=executor), np.ones((1, 3, 5, 5), np.float32)
    expected, request = program(x), Event()
    request.set()
    with stopped_by(request), pytest.raises(Stopped):
        program(x)
    np.testing.assert_array_equal(program(x), expected)
