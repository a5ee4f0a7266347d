import json
from pathlib import Path

import pytest

import nnkit as nk
from nnkit.errors import FormatError
from nnkit.runtime import Costs
from nnkit.runtime.placing.costs import kind, work
from tests.support.models import assert_matches
from tests.support.runtime import Ufuncs, diamond, rows

FIXTURE = Path(__file__).parents[1] / "fixtures" / "costs_v1.json"
OPS = ["matmul", "sin", "tanh", "add"]


def schedule(graph, milliseconds, copy=0.0, **options):
    """The program for a table with these times, by backend and then by node in order."""
    table = [
        (backend, kind(node), work(node, {"batch": 1}), time / 1e3)
        for backend, times in milliseconds.items()
        for node, time in zip(graph.nodes, times, strict=True)
    ]
    table += [(a, f"copy from {b}", 128, copy / 1e3) for a in milliseconds for b in milliseconds]
    backends = [Ufuncs(name, OPS) for name in milliseconds]
    program = nk.compile(graph, backend=backends, scheduler="heft", costs=Costs(table), **options)
    return program, "".join(placement.backend for placement in program.placement.values())


def test_branches_are_split_only_where_workers_overlap():
    graph, expected = diamond()
    times = {"a": [1, 10, 10, 1], "b": [2, 11, 11, 2]}
    assert schedule(graph, times)[1] == "aaaa"
    program, placed = schedule(graph, times, executor="parallel")
    assert placed[1] != placed[2] and "earliest finish" in program.placement["left"].reason
    assert program.placement["left"].costs == pytest.approx({"a": 0.010, "b": 0.011})
    assert program.profile({"x": rows(1)}).predicted_seconds == pytest.approx(0.0135, abs=0.001)
    assert_matches(program(rows(2)), expected(rows(2)))


def test_a_copy_is_paid_for_a_gain_that_only_several_nodes_make():
    chain = "graph g(x: f32[1, 32]) {\n a = sin(x)\n b = tanh(a)\n c = add(b, b)\n return c\n}"
    times = {"a": [1, 10, 10], "b": [30, 4, 4]}
    assert schedule(nk.parse(chain), times, copy=8)[1] == "abb"
    assert schedule(nk.parse(chain), times, copy=13)[1] == "aaa"
    assert schedule(nk.parse(chain), times, copy=8, pin={"c": "a"})[1] == "aaa"


def test_measuring_fills_a_table_that_can_be_used_again(tmp_path):
    graph, expected = diamond()
    backends = [Ufuncs("some", ["sin"]), "numpy", "xla"]
    program = nk.compile(graph, backend=backends, scheduler="heft")
    assert set(program.placement["left"].costs) == {"some", "numpy", "xla"}
    assert program.placement["y"].declined == {"some": "it has no add"}
    assert_matches(program(rows(2)), expected(rows(2)))
    program.costs.save(tmp_path / "costs.json")
    again = nk.compile(graph, backend=backends, scheduler="heft", costs=tmp_path / "costs.json")
    assert again.costs.rows == program.costs.rows


def test_sizes_from_data_and_loops_can_be_scheduled():
    graph = nk.parse("graph g(x: f32[n]) {\n a = sin(x)\n at = nonzero(a)\n y = neg(at)\n return y\n}")
    program = nk.compile(graph, backend=["numpy", "xla"], scheduler="heft", sizes={"n": 9})
    assert program([0, 1]).tolist() == [[-1]] and program.profile().predicted_seconds > 0


def test_a_saved_table_opens_and_interpolates():
    costs = Costs.load(FIXTURE)
    times = [costs.seconds("xla", "conv f32", size) for size in (500, 1000, 2000, 3000, 6000)]
    assert times == pytest.approx([0.0005, 0.001, 0.0015, 0.002, 0.004])
    assert costs.seconds("numpy", "conv f32", 1000) is None


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (FIXTURE.read_text().replace('"version": 1', '"version": 7'), "version 7.*Upgrade"),
        (FIXTURE.read_text().replace("0.002", "NaN"), "A row of costs"),
        (FIXTURE.read_text()[:70], "line"),
        ("[]", "not a cost table"),
        ("[" * 100_000, ""),
    ],
    ids=["newer", "nan", "cut off", "other", "deep"],
)
def test_a_bad_table_is_refused_by_name(tmp_path, text, words):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(FormatError, match=f"bad.json.*{words}"):
        Costs.load(tmp_path / "bad.json")


def test_a_profile_covers_every_node_and_exports_a_trace(tmp_path):
    program = nk.compile(diamond()[0], backend="xla", pin={"left": "numpy"})
    profile = program.profile({"x": rows(2)})
    assert profile.nodes.keys() == program.placement.keys() and profile.nodes["stem"].flops == 2 * 2 * 32 * 32
    assert profile.nodes["stem"].estimated and not profile.nodes["left"].estimated
    assert list(profile.stages) == [stage.name for stage in program.stages]
    assert sum(node.seconds for node in profile.nodes.values()) == pytest.approx(sum(profile.stages.values()))
    profile.save(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {record["tid"]: record["args"]["name"] for record in records if record["name"] == "thread_name"}
    assert [lanes[record["tid"]] for record in records if record["ph"] == "X"] == ["xla", "numpy", "xla"]
