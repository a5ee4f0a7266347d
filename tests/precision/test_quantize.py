"""nk.quantize, judged by ONNX Runtime."""

import numpy as np
import onnx
import pytest

import nnkit as nk
from nnkit.errors import InputError
from nnkit.ir.text.parser import parse_example
from nnkit.precision.quantize import quantize
from nnkit.runtime.examples import generate
from tests.support import models, photos
from tests.support.saving import ops_of, saved, session

ort = pytest.importorskip("onnxruntime")

WINDOW = "strides=(1, 1), pads=((1, 1), (1, 1)), dilations=(1, 1)"
NETWORK = f"""graph(x: f32[n, 8, 6, 6]) {{
    w1: f32[16, 8, 3, 3] = const
    w2: f32[16, 4, 3, 3] = const
    w3: f32[16, 10] = const
    b1: f32[16] = const
    b3: f32[10] = const
    a = conv(x, w1, b1, {WINDOW}, activation="relu") @name("first")
    b = conv(a, w2, {WINDOW}, groups=4) @name("second") @scope("block", "inner")
    c = add(a, b)
    d = relu(c)
    e = max_pool(d, window=(2, 2), {WINDOW})
    f = reduce_mean(e, axes=(2, 3))
    y = linear(f, w3, b3) @name("head")
    return y }}"""


@pytest.fixture(scope="module")
def network():
    return parse_example(NETWORK)


def samples(graph, seeds=range(8)):
    return (generate(graph, seed=seed) for seed in seeds)


def error_in_onnx_runtime(small, graph):
    (feeds,) = samples(graph, [99])
    return models.relative_error(*(session(saved(g)).run(None, feeds)[0] for g in (small, graph)))


def int8_layers(graph):
    layers = (node for node in graph.nodes if node.op in ("conv", "linear", "matmul"))
    return {node.name for node in layers if not node.inputs[1].is_constant}


@pytest.mark.parametrize("per_channel", [True, False])
def test_the_result_is_close_and_onnx_runtime_fuses_it(network, tmp_path, per_channel):
    small = nk.quantize(network, samples(network), per_channel=per_channel)
    assert 0 < error_in_onnx_runtime(small, network) < 0.03
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    for graph in (small, nk.optimize(small)):
        ort.InferenceSession(saved(graph).SerializeToString(), options)
        ops = ops_of(onnx.load(tmp_path / "fused.onnx"))
        assert (ops.count("QLinearConv"), ops.count("QLinearAdd"), ops.count("QGemm")) == (2, 1, 1)


def test_nnkit_runs_it_as_onnx_runtime_does(network):
    small, (feeds,) = nk.quantize(network, samples(network)), samples(network, [99])
    (expected,) = session(saved(small, 13)).run(None, feeds)
    assert models.relative_error(nk.compile(small).run(feeds)["y"], expected) < 2e-3
    assert small.history[-1].name == "quantize"


@pytest.mark.parametrize(
    ("keep", "left"),
    [("first", {"second", "head"}), (["conv"], {"head"}), (["block", "head"], {"first"})],
)
def test_layers_stay_in_float_by_name_op_or_scope(network, keep, left):
    assert int8_layers(nk.quantize(network, samples(network), keep_float=keep)) == left


def test_a_layer_is_kept_by_the_name_that_it_had_before_fusion():
    graph = parse_example("""graph(x: f32[n, 4]) { w: f32[4, 4] = const\n v: f32[4, 4] = const
        b: f32[4] = const\n h = matmul(x, w)\n i = add(h, b)\n j = relu(i)\n y = matmul(j, v)\n return y }""")
    assert int8_layers(nk.quantize(graph, samples(graph), keep_float="h")) == {"y"}


def test_the_fragile_layer_is_found_and_kept_in_float():
    rng = np.random.default_rng(0)
    fragile = rng.standard_normal((16, 16), np.float32)
    fragile[0] *= 300  # these meet only zeros, and make the steps coarse for the rest
    sturdy = rng.standard_normal((16, 16), np.float32)
    sturdy[:, 0] = 0
    graph = nk.parse(
        """graph(x: f32[n, 16]) { a: f32[16, 16] = const\n b: f32[16, 16] = const
        sturdy = matmul(x, a)\n h = relu(sturdy)\n fragile = matmul(h, b)\n return fragile }""",
        constants={"a": sturdy, "b": fragile},
    )
    small = nk.quantize(graph, samples(graph, range(30)))
    worst, other = small.sensitivity.rows
    assert (worst.name, worst.weights) == ("fragile", 256) and worst.output_error > 10 * other.output_error
    assert int8_layers(small) == {"sturdy"} and "float    fragile" in repr(small.sensitivity)
    forced = quantize(graph, samples(graph, range(30)), True, (), max_error=np.inf)
    assert error_in_onnx_runtime(small, graph) < min(0.02, error_in_onnx_runtime(forced, graph) / 5)


def classifier(front, back="y = identity(scores)", features=1, offset=0):
    """With samples whose features have these ranges. `front` makes `d` of `x`."""
    rng = np.random.default_rng(0)
    std = np.float32(features) * np.ones(16, "f")
    constants = {"std": std, "mean": 3 * std, "inverse": 1 / std, "c": np.full(4, offset, "f")}
    constants |= {"w": rng.standard_normal((16, 32), "f"), "v": rng.standard_normal((32, 4), "f")}
    declared = "".join(f"{name}: f32{list(data.shape)} = const\n" for name, data in constants.items())
    body = f"{front}; first = matmul(d, w); r = relu(first); scores = linear(r, v, c); {back}; return y"
    graph = nk.parse(f"graph(x: f32[n, 16]) {{ {declared} {body} }}".replace(";", "\n"), constants)
    return graph, [{"x": (rng.standard_normal((32, 16), "f") + 3) * std} for _ in range(8)]


def outputs(small, graph, feeds):
    return [session(saved(g), optimize=True).run(None, feeds)[0] for g in (small, graph)]


RANGES = np.geomspace(1e-3, 1e3, 16)
STANDARDISE = "s = sub(x, mean); d = div(s, std)"


@pytest.mark.parametrize(
    "front",
    [
        STANDARDISE,
        "s = sub(x, mean); d = mul(s, inverse)",
        "s = div(x, std); k: f32[] = const 3; d = sub(s, k)",
        "s = div(x, std); t = reshape(s, shape=(n, 4, 4)); d = reshape(t, shape=(n, 16))",
    ],
)
def test_features_are_standardised_before_they_are_rounded(front):
    graph, given = classifier(front, features=RANGES)
    small = nk.quantize(graph, given[1:])
    assert len(int8_layers(small)) == 2
    assert models.relative_error(*outputs(small, graph, given[0])) < 0.03


@pytest.mark.parametrize(
    ("back", "offset"),
    [("y = identity(scores)", 0), ("y = identity(scores)", 1e4), ("y = argmax(scores, axis=1)", 0)],
    ids=["scores", "scores with a large offset", "labels"],
)
def test_a_layer_that_reads_raw_features_stays_in_float(back, offset):
    graph, given = classifier(STANDARDISE, back, RANGES, offset)
    small = nk.quantize(nk.optimize(graph), given[1:])  # which folds the division into the weights
    assert [row.quantized for row in sorted(small.sensitivity.rows, key=lambda row: -row.weights)] == [
        False,
        True,
    ]
    found, exact = outputs(small, graph, given[0])
    assert np.mean(np.abs(found - exact) > 0.1 * exact.std()) < 0.07


def test_a_stray_sample_that_ruins_every_grid_is_noticed():
    graph, given = classifier("d = identity(x)")
    given[-1]["x"][0] *= 1e5
    with pytest.warns(UserWarning, match="No layer .* is quantised"):
        small = nk.quantize(graph, given[1:])
    assert models.relative_error(*outputs(small, graph, given[0])) < 1e-5


@pytest.mark.parametrize("name", ["mlp", "convnet", "resnet", "transformer"])
def test_traced_models_quantise_from_their_arguments(name):
    graph = getattr(nk.zoo, name)()
    small = nk.quantize(graph, (feeds["x"] for feeds in samples(graph)))
    assert error_in_onnx_runtime(small, graph) < 0.1


def test_zeros_everywhere_give_finite_scales(network):
    small = nk.quantize(network, [np.zeros((1, 8, 6, 6), np.float32)])
    assert np.isfinite(error_in_onnx_runtime(small, network))


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "no samples"),
        ({"x": 0}, {}, "iterable of feeds"),
        ([{"z": 0}], {}, "no input 'z'"),
        ([np.full((1, 8, 6, 6), np.nan)], {}, "Sample 0.*NaN"),
        ([np.zeros((1, 8, 6, 6))], {"keep_float": ["frist"]}, "'frist'.*'first'"),
    ],
)
def test_bad_arguments_are_explained(network, given, options, message):
    with pytest.raises(InputError, match=message):
        nk.quantize(network, given, **options)


def test_resnet50_is_a_quarter_of_the_size_and_close(model_path):
    pytest.importorskip("skimage"), pytest.importorskip("sklearn")
    source = model_path("resnet50")
    model = saved(nk.quantize(nk.load(source), photos.crops(photos.CALIBRATION, 5)))
    assert model.ByteSize() < 0.26 * source.stat().st_size
    feeds = {"pixel_values": np.concatenate(list(photos.crops(photos.EVALUATION, 3)))}
    assert (
        models.relative_error(
            session(model, optimize=True).run(None, feeds)[0], models.onnx_runtime(source, feeds)["logits"]
        )
        < 0.1
    )


@pytest.mark.parametrize("per_channel", [True, False])
def test_an_embedding_table_shrinks(per_channel):
    graph = parse_example("""graph(ids: i64[n, m]) { table: f32[500, 32] = const
        y = gather(table, ids, axis=0)\n return y }""")
    small = nk.quantize(graph, samples(graph), per_channel=per_channel)
    assert saved(nk.optimize(small)).ByteSize() < 0.3 * saved(graph).ByteSize()
    assert error_in_onnx_runtime(small, graph) < 0.02 and small.sensitivity.rows[0].weights == 16_000


def test_one_value_may_feed_layers_along_different_axes():
    graph = parse_example(f"""graph(x: f32[n, 8, 6, 6]) {{ w: f32[4, 8, 3, 3] = const\n v: f32[6, 5] = const
        b: f32[5] = const\n y = conv(x, w, {WINDOW})\n z = linear(x, v, b)\n return y, z }}""")
    assert error_in_onnx_runtime(nk.quantize(graph, samples(graph)), graph) < 0.03
