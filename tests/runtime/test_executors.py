import _thread
import threading

import pytest

import nnkit as nk
from nnkit.runtime import EXECUTORS
from tests.support.models import assert_matches
from tests.support.runtime import Ufuncs, diamond, rows


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("nnkit")]


def test_parallel_runs_backends_at_once():
    graph, expected = diamond()
    meeting = threading.Barrier(2, timeout=30)
    sides = [Ufuncs(op, [op], before=lambda node: meeting.wait()) for op in ("sin", "tanh")]
    assert_matches(
        nk.compile(graph, backend=[*sides, "xla"], executor="parallel")(rows(2)), expected(rows(2))
    )


def test_parallel_cuts_a_stage_so_that_another_backend_can_start():
    program = nk.compile(diamond()[0], pin={"left": "numpy"}, executor="parallel")
    assert [[n.name for n in stage.nodes] for stage in program.stages if stage.jitted] == [
        ["stem"],
        ["right"],
        ["y"],
    ]


def test_dataflow_starts_the_longest_way_first():
    graph = nk.parse("graph g(x: f32[2]) {\n a = sin(x)\n b = cos(x)\n c = tanh(b)\n return a, c\n}")
    orders = {name: nk.compile(graph, backend="numpy", executor=name).memory.steps for name in EXECUTORS}
    assert orders["linear"] == ("a", "b", "c") and orders["dataflow"][0] == "b"


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_stops_the_workers_and_leaves_the_program_usable(executor, failure):
    graph, expected = diamond()
    failures, ran = [failure], []

    def before(node):
        ran.append(node.name)
        if node.name == "left" and failures:
            raise failures.pop()

    program = nk.compile(
        graph, backend=[Ufuncs("mine", ["sin", "add"], before=before), "xla"], executor=executor
    )
    with pytest.raises(failure):
        program(rows(2))
    assert ran == ["left"] and not workers()
    assert_matches(program(rows(2)), expected(rows(2)))


def test_an_interrupt_of_the_waiting_caller_stops_the_workers():
    graph, expected = diamond()
    interrupts = [_thread.interrupt_main]
    slow = Ufuncs("slow", ["sin"], {"sin": 0.3}, before=lambda node: interrupts and interrupts.pop()())
    program = nk.compile(graph, backend=[slow, "numpy"], executor="parallel")
    with pytest.raises(KeyboardInterrupt):
        program(rows(2))
    assert not workers()
    assert_matches(program(rows(2)), expected(rows(2)))
