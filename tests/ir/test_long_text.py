"""Long names and many inputs stay readable, and the text still reads back whole."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnkit as nk

FUSED = ";".join(f"model/{layer}/BiasAdd/ReadVariableOp/resource" for layer in ("relu", "norm", *"abcde"))


def chain(names, label=""):
    quoted = list(map(json.dumps, names))
    steps = "\n".join(f"{new} = neg({old})" for old, new in itertools.pairwise(quoted))
    return nk.parse(f"graph g({quoted[0]}: f32[2] {label}) {{\n{steps}\nreturn {quoted[-1]} }}")


def assert_reads_back(graph):
    again = nk.parse(str(graph), graph.constants)
    assert str(again) == str(graph)
    assert {name: v.annotations for name, v in again.values.items()} == {
        name: v.annotations for name, v in graph.values.items() if name in again
    }
    assert [(n.name, *map(str, n.outputs)) for n in again.nodes] == [
        (n.name, *map(str, n.outputs)) for n in graph.nodes
    ]


def test_a_long_name_is_spelled_out_once_below_the_graph():
    scales = f"@Quantization({(0.123456789,) * 20}, {(0,) * 20}, 0)"
    graph = chain([FUSED, f"{FUSED}/abs", f"{FUSED}/abs/more", f"{FUSED}1"], scales)
    body, _, footnotes = str(graph).partition("\n\n")
    assert max(map(len, body.splitlines())) < 130 and footnotes.count(FUSED) == 2
    assert all(len(repr(part)) < 250 for part in (graph, *graph.nodes, *graph.inputs))
    assert_reads_back(graph)


@given(st.lists(st.text('a/;…1"\\\n é', max_size=4), min_size=2, max_size=5, unique=True), st.booleans())
def test_any_long_names_read_back(parts, at_the_end):
    assert_reads_back(chain([FUSED + part if at_the_end else part + FUSED for part in parts]))


@pytest.mark.parametrize("name", ["vww_96_int8", "kws_ref_model_float32"])
def test_real_files(model_path, name):
    graph = nk.load(model_path(f"mlperf-tiny/{name}.tflite"))
    assert max(map(len, str(graph).partition("\n\n")[0].splitlines())) < 1000
    assert_reads_back(graph)


def test_a_language_models_ends():
    caches = [f"{layer}.{part}" for layer in range(30) for part in ("key", "value")]
    inputs = ", ".join(f'"past.{name}": f32[batch, 3, past_length, 64]' for name in caches)
    steps = "\n".join(f'"present.{name}" = neg("past.{name}")' for name in caches)
    outputs = ", ".join(f'"present.{name}"' for name in caches)
    graph = nk.parse(f"graph lm(ids: i64[batch, seq], {inputs}) {{\n{steps}\nreturn ids, {outputs} }}")
    assert "past.*.value (x30): f32[batch, 3, past_length, 64]" in repr(graph) and len(repr(graph)) < 400
    assert max(map(len, str(graph).splitlines())) < 110
    assert_reads_back(graph)


def test_ends_that_are_all_different_are_counted():
    inputs = ", ".join(f"x{size}: f32[{size}]" for size in range(50))
    assert "x5: f32[5], and 44 more) ->" in repr(nk.parse(f"graph g({inputs}) {{ return x0 }}"))
