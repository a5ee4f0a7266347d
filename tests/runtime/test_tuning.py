"""The tuning cache. The native backend's tests cover what is tuned."""

import shutil
from pathlib import Path

import pytest

import nnkit as nk
from nnkit.ir.text.parser import parse_example
from nnkit.runtime.tuning import read_cache

FIRST_FORMAT = Path(__file__).parents[1] / "fixtures" / "tuning-1.json"
GRAPH = parse_example("graph(x: f32[32, 64]) { w: f32[64, 64] = const\n y = matmul(x, w)\n return y }")


def test_the_first_format_still_opens_and_keeps_its_entries(tmp_path):
    cache = shutil.copy(FIRST_FORMAT, tmp_path / "cache.json")
    (row,) = nk.compile(GRAPH, backend="native", tune=cache).tuning.rows
    machines = read_cache(cache)
    assert machines.pop("a machine") == {"linear(f32[64, 512], f32[512, 512])": {"as it is": 0.0002}}
    assert list(machines.values()) == [{row.layer: row.seconds}]


def test_xla_has_nothing_to_tune(tmp_path):
    program = nk.compile(GRAPH, backend="xla", tune=tmp_path / "cache.json")
    assert not program.tuning.rows and "native" in repr(program.tuning)
    assert not (tmp_path / "cache.json").exists()


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 2}', "version 2"), ("{", "Delete it"), ("[]", "Delete it")]
)
def test_a_newer_or_broken_cache_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "cache.json").write_text(text)
    with pytest.raises(nk.NNKitError, match=f"cache.json.*{message}"):
        nk.compile(GRAPH, tune=tmp_path / "cache.json")
