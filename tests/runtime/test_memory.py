import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnkit as nk
from nnkit.ir import Builder, emit
from nnkit.runtime import EXECUTORS, PLANNERS
from nnkit.runtime.planners import Claim, lower_bound, plan
from tests.support.runtime import Ufuncs, diamond, rows

OPS = ["sin", "add"]


def test_each_planner_on_a_case_where_they_differ():
    claims = [Claim(1, 0, 1), Claim(1, 1, 3), Claim(2, 2, 3)]
    plans = {name: planner(claims) for name, planner in PLANNERS.items()}
    assert plans == {"bump": [0, 1, 2], "first_fit": [0, 1, 2], "wic": [0, 2, 0]}
    assert lower_bound(claims) == 3


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_crowd_of_live_values_is_planned_without_overlap(planner):
    rng = np.random.default_rng(0)
    claims = [Claim(int(rng.integers(1, 4)), step, step + int(rng.integers(900))) for step in range(1500)]
    start, (size, first, last) = np.array(plan(planner, claims)), np.array(claims).T
    before = (start + size <= start[:, None]) | (last < first[:, None])
    assert (before | before.T | np.eye(len(claims), dtype=bool)).all()


def test_a_plan_that_no_machine_can_hold_is_refused():
    graph = nk.parse("graph g(x: f32[n]) {\n y = broadcast(x, shape=(n, n, n, n))\n return y\n}")
    with pytest.raises(nk.NNKitError, match="bytes on numpy"):
        nk.compile(graph, backend="numpy")(np.zeros(30_000))


@st.composite
def placed_graphs(draw):
    with Builder() as builder:
        values = [builder.input("x", nk.spec("f32[n]"))]
        for index in range(draw(st.integers(2, 24))):
            builder.stem = f"n{index}"
            operands = draw(st.lists(st.sampled_from(values[-6:]), min_size=1, max_size=2))
            values.append(emit(OPS[len(operands) - 1], *operands))
    graph = builder.finish([values[-1], draw(st.sampled_from(values[1:-1]))])
    return graph, {node.name: draw(st.sampled_from("abc")) for node in graph.nodes}


def surely_before(program, executor):
    """For each node, those that have ended when it starts, however the workers are timed."""
    earlier, last = {}, {}
    for name in program.memory.steps:
        worker = program.placement[name].backend if executor == "parallel" else ""
        direct = [n.name for n in program.graph.dependencies(program.graph.node(name))] + last.get(worker, [])
        earlier[name], last[worker] = set(direct).union(*(earlier[other] for other in direct)), [name]
    return earlier


@pytest.mark.parametrize(("executor", "planner"), list(itertools.product(EXECUTORS, PLANNERS)))
@given(case=placed_graphs())
def test_values_that_may_be_alive_together_never_overlap(executor, planner, case):
    graph, pins = case
    backends = [Ufuncs(name, OPS) for name in "abc"]
    program = nk.compile(
        graph, backend=backends, pin=pins, optimize=False, executor=executor, planner=planner
    )
    x = rows(1)[0]
    results, earlier = program(x), surely_before(program, executor)
    for arena in program.memory.arenas.values():
        assert arena.size >= arena.lower_bound and all(block.offset % 64 == 0 for block in arena.blocks)
        for old, new in itertools.combinations(arena.blocks, 2):
            if old.offset < new.offset + new.size and new.offset < old.offset + old.size:
                users = {node.name for node in (graph.producer(old.value), *graph.consumers(old.value))}
                assert users <= earlier[graph.producer(new.value).name]
                assert graph[old.value] not in graph.outputs
    expected = {"x": x}
    for node in graph.nodes:
        expected[node.output.name] = getattr(np, node.op)(*(expected[value.name] for value in node.inputs))
    np.testing.assert_array_equal(results, [expected[value.name] for value in graph.outputs])


def test_values_live_at_the_offsets_of_the_plan():
    addresses = {}

    class Spy(Ufuncs):
        def create(self, node, context):
            def add(*arrays):
                addresses.update((v.name, a.ctypes.data) for v, a in zip(node.inputs, arrays, strict=True))
                return np.add(*arrays)

            return add

    program = nk.compile(diamond()[0], backend=[Spy("spy", ["add"]), "numpy"])
    program(rows(3))
    offsets = {block.value: block.offset for block in program.memory.arenas["numpy"].blocks}
    assert addresses["right"] - addresses["left"] == offsets["right"] - offsets["left"] != 0
    assert addresses["left"] % 64 == 0 and program.memory.sizes == {"batch": 3}


@pytest.mark.parametrize("viewer", ["numpy", "xla"])
def test_a_view_of_the_arena_does_not_outlive_its_block(viewer):
    graph = nk.parse("""graph g(x: f32[4]) {
      a = exp(x)
      at: i64[1, nonzeros] = nonzero(x)
      head = slice(a, axes=(0,), starts=(0,), stops=(nonzeros,), steps=(1,))
      top = reduce_max(head, axes=(0,))
      b = sub(x, top)
      c = sin(b)
      d = cos(c)
      return head, d
    }""")
    program = nk.compile(graph, backend="numpy", pin={"head": viewer}, optimize=False, jit_after=9)
    np.testing.assert_allclose(program([1, 2, 0, 0])[0], np.exp([1, 2]), rtol=1e-6)
