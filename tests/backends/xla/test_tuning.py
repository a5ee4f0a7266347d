import json
from pathlib import Path

import numpy as np
import pytest

import nnkit as nk
from nnkit.ir.parser import parse_example
from nnkit.runtime.tuning import read_cache
from tests.support.models import assert_matches

GRAPH = parse_example("""graph(x: f32[n, 4, 8, 8]) {
  w: f32[4, 4, 3, 3] = const
  a = conv(x, w, strides=(1, 1), pads=((1, 1), (1, 1)), dilations=(1, 1))
  y = conv(a, w, strides=(1, 1), pads=((1, 1), (1, 1)), dilations=(1, 1))
  return y
}""")


def test_tuning_measures_once_and_then_follows_its_cache(tmp_path):
    cache, x = tmp_path / "new" / "tuning.json", np.random.default_rng(0).random((2, 4, 8, 8), np.float32)
    expected = nk.compile(GRAPH, backend="numpy", optimize=False)(x)
    program = nk.compile(GRAPH, backend="xla", tune=cache, exact=False)
    assert list(program.tuning.rows[0].seconds) == ["as it is", "winograd_conv", "conv_as_matmul"]
    assert "winograd_conv" in repr(program.tuning)
    assert_matches(program(x), expected)

    saved = json.loads(cache.read_text())
    (layers,) = saved["machines"].values()
    layers[program.tuning.rows[0].layer]["winograd_conv"] = 1e-9
    cache.write_text(json.dumps(saved))
    steered = nk.compile(GRAPH, backend="xla", tune=cache, exact=False)
    assert [rewrite.rule for rewrite in steered.graph.history.rewrites].count("winograd_conv") == 2
    assert_matches(steered(x), expected)
    assert "winograd_conv" not in repr(nk.compile(GRAPH, backend="xla", tune=cache).graph.history)


def test_the_first_format_still_opens():
    machines = read_cache(Path(__file__).parents[2] / "fixtures" / "tuning-1.json")
    assert machines == {"a machine": {"linear(f32[64, 512], f32[512, 512])": {"as it is": 0.0002}}}


@pytest.mark.parametrize(
    ("text", "message"), [('{"version": 2}', "version 2"), ("{", "Delete it"), ("[]", "Delete it")]
)
def test_a_newer_or_broken_cache_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "cache.json").write_text(text)
    with pytest.raises(nk.NNKitError, match=f"cache.json.*{message}"):
        nk.compile(GRAPH, tune=tmp_path / "cache.json")
