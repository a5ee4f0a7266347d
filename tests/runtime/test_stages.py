import functools
import gc
import warnings
import weakref

import jax
import numpy as np
import pytest

import nnkit as nk
from nnkit.backends.recent import Recent
from nnkit.backends.xla import stage as xla_stage
from tests.support.models import assert_matches
from tests.support.runtime import diamond, output_of, python, rows

on_xla = functools.partial(nk.compile, backend="xla")


@pytest.fixture
def compiled(monkeypatch):
    """The ops of every stage that is compiled from here on."""
    seen, lowered = [], xla_stage.JitStage.lowered

    def record(stage, sizes):
        seen.append([node.op for node in stage.piece.nodes])
        return lowered(stage, sizes)

    monkeypatch.setattr(xla_stage, "_executables", Recent(128))
    monkeypatch.setattr(xla_stage.JitStage, "lowered", record)
    return seen


def test_neighbours_form_one_stage_whose_code_can_be_read():
    program = on_xla(diamond()[0])
    (stage,) = program.stages
    assert "tensor<5x32xf32>" in stage.stablehlo(batch=5) and "stablehlo.tanh" in program.source("right")
    assert "HloModule" in stage.hlo()
    assert program.memory_at(batch=5).xla[stage.name]["outputs"] == 5 * 32 * 4


def test_a_changed_pin_recompiles_only_the_stages_that_changed(compiled):
    graph = nk.parse(
        "graph g(x: f32[2]) {\n a = sin(x)\n b = exp(a)\n c = cos(b)\n y = tanh(c)\n return y\n}"
    )
    on_xla(graph, pin={"b": "numpy"})([1, 2])
    on_xla(graph, pin={"b": "numpy", "y": "numpy"})([1, 2])
    assert compiled == [["sin"], ["cos", "tanh"], ["cos"]]


def test_stages_are_shared_only_if_they_compute_the_same(compiled):
    def program(constant):
        text = f"graph g(x: f32[1]) {{\n k: f32[{len(constant)}] = const\n y = div(x, k)\n return y\n}}"
        return on_xla(nk.parse(text, constants={"k": np.float32(constant)}), optimize=False)

    assert [program([k])([1])[0] for k in (0.0, -0.0, 2.0)] == [np.inf, -np.inf, 0.5]
    assert [program([k] * 9999)([1])[0] for k in (2.0, 4.0)] == [0.5, 0.25]
    assert len(compiled) == 4


def test_a_long_chain_is_cut_into_stages_that_share_their_code(compiled, monkeypatch):
    monkeypatch.setattr("nnkit.runtime.stages.MOST_NODES_IN_A_STAGE", 2)
    graph = nk.trace(lambda x: x + x + x + x + x + x + x, nk.spec("f32[1]"))
    program = on_xla(graph, optimize=False)
    assert program([1]) == 7 and len(program.stages) == 3 and len(compiled) == 2


def test_a_size_from_data_recompiles_only_the_stage_that_uses_it(compiled):
    graph = nk.parse("graph g(x: f32[3]) {\n a = sin(x)\n at = nonzero(a)\n y = neg(at)\n return y\n}")
    program = on_xla(graph)
    assert [program(x).tolist() for x in ([0, 1, 1], [0, 0, 1])] == [[[-1, -2]], [[-2]]]
    assert compiled == [["sin"], ["neg"], ["neg"]]


def test_a_size_is_compiled_once_it_has_come_often_enough(compiled):
    graph, expected = diamond()
    program, counts = on_xla(graph, jit_after=3), []
    for size in (1, 2, 1, 1, 1, 2):
        assert_matches(program(rows(size)), expected(rows(size)))
        counts.append(len(compiled))
    assert counts == [0, 0, 0, 1, 1, 1]


def test_recompiling_is_reported_once_and_sizes_are_bounded(monkeypatch):
    monkeypatch.setattr(xla_stage, "SIZES_KEPT", 6)
    monkeypatch.setattr(xla_stage, "EMBEDDED_BYTES", 0)
    program = on_xla(diamond()[0])
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        for size in range(1, 9):
            program(rows(size))
    assert len(given) == 1 and "jit_after" in str(given[0].message)
    assert len(program.stages[0]._runner._ready) == 6
    assert len(program.contexts["xla"].constants) == 1


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_the_shared_cache_holds_no_weights(backend):
    weights = rows(32, 256)
    alive = weakref.ref(weights)
    text = "graph g(x: f32[n, 32]) {\n w: f32[32, 256] = const\n y = matmul(x, w)\n return y\n}"
    nk.compile(nk.parse(text, constants={"w": weights}), backend=backend)(rows(1))
    del weights
    gc.collect()
    jax.numpy.zeros(1).block_until_ready()  # JAX lets go of borrowed arrays when it is next used
    assert alive() is None


def test_jaxs_disk_cache_spares_the_next_process_the_compile(tmp_path):
    code = """
import jax, nnkit as nk
from tests.support.runtime import diamond, rows
jax.monitoring.register_event_listener(lambda name, **_: print(name))
nk.compile(diamond()[0], backend="xla")(rows(2))
"""
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert ["cache_hits" in output_of(python(code, **settings)) for _ in range(2)] == [False, True]


def test_running_on_numpy_imports_nothing_heavy():
    code = """
import sys, nnkit as nk
nk.compile(nk.parse("graph g(x: f32[2]) {\\n y = exp(x)\\n return y\\n}"), backend="numpy")([1, 2])
print(sorted({"jax", "ipywidgets", "graphviz", "pygraphviz", "pyopencl"} & sys.modules.keys()))
"""
    assert output_of(python(code)).strip() == "[]"
