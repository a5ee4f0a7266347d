"""The figures that a click shows, against NumPy, the file and ONNX's own definitions."""

import base64
import io
import re

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import nnkit as nk
from nnkit.ir import Builder, Quantization, Type, Value, emit
from nnkit.view import plots, tensors
from nnkit.view.roles import input_roles
from tests.support.pictures import Page, net, onnx_file, shapes, shown

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return nk.load(onnx_file(tmp_path_factory.mktemp("model")), lower=False)


def details(graph, name):
    """As a notebook's output carries them."""
    (scene,) = shown(graph).scenes
    names = [kind != "output" and own for own, kind, *_ in scene["index"]]
    return Page(scene["details"][str(names.index(name))])


def words(page):
    return " ".join(page.text.split())


def test_one_outlier_in_a_large_weight_is_its_maximum(source):
    weights = source.constants["stem.weight"]
    expected = f"{weights.min():.3g} to 7.91, mean {weights.mean():.3g}, std {weights.std():.3g}"
    assert expected in details(source, "/stem/Conv").text


@pytest.mark.parametrize(
    "array",
    [
        RNG.standard_normal((300, 400), np.float32).T[::2],
        RNG.standard_normal(70_000) + 1e9,
        RNG.integers(-128, 128, 50_000).astype(np.int8),
        RNG.standard_normal(999).astype(ml_dtypes.bfloat16),
        np.concatenate([np.full(40_000, np.nan), [-np.inf, 3, 5]]),
        np.broadcast_to(np.float16([1, np.inf, 4]), (7, 3)),
        np.array([True, False, True]),
        np.array(2.5),
    ],
    ids=lambda array: f"{array.dtype}{list(array.shape)}",
)
def test_statistics_are_those_of_all_finite_elements(array):
    numbers = array.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    expected = finite.size, finite.min(), finite.max(), finite.mean(), finite.std()
    assert tensors.figures(array) == pytest.approx(expected, rel=1e-9)
    assert "nk-histogram" in tensors.statistics(array, 100)
    assert "[" in tensors.elements(array, 10)


def test_a_histogram_is_not_fooled_by_a_pattern_in_the_columns():
    array = np.tile(np.float32([0, 1]), 1024 * 50)[:-1]
    heights = [20 - int(y) for y in re.findall(r"V(\d+)h", tensors.statistics(array, 1024))]
    assert min(heights[0], heights[-1]) >= 17
    assert not any(heights[1:-1])


def test_a_files_own_ops_cost_what_they_lower_to(source):
    conv = next(lines for lines in shapes(source.draw(color="flops").svg, "nk-node") if "Conv" in lines)
    assert "960 kFLOP" in conv  # 2 * 30 * 25 for each of 40 * 4 * 4 results
    outline = source.draw().outline
    assert sum(map(outline.flops, source.nodes)) == source.summary().total.flops


def test_an_unknown_op_is_not_said_to_cost_nothing():
    g = nk.parse("graph g(x: f32[4]) {\n y = my.op(x)\n z = neg(x)\n return y, z\n}")
    assert "FLOP" not in details(g, "y").text
    assert "4 FLOP" in details(g, "z").text


def test_inputs_have_their_roles(source):
    assert input_roles(source.node("/stem/Conv")) == ["X", "W", "B"]
    assert input_roles(source.node("/head/Concat")) == ["inputs[0]", "inputs[1]"]
    assert input_roles(net().node("features")) == ["x", "w"]
    assert "W: stem.weight" in words(details(source, "/stem/Conv"))


def test_every_input_is_a_link():
    with Builder() as builder:
        inputs = [builder.add_input(Value.of(f"x{i}", Type(np.dtype("float32"), (2,)))) for i in range(40)]
        y = emit("concat", *inputs, axis=0)
    picture = builder.finish([y]).draw()
    links = [
        a["data-go"] for tag, a in Page(picture.details(picture.outline.find(y.name))).elements if tag == "a"
    ]
    assert [picture.outline.parts[int(id_)].name for id_ in links[:40]] == [value.name for value in inputs]


def test_attributes_scales_and_elements_keep_all_their_digits(source):
    assert "0.123456" in details(source, "/stem/LeakyRelu").text
    assert "0.0, 0.14285715, 0.2857143" in details(source, "/stem/Conv").text
    each = np.float32([0.0013318451, 0.25, 3e-9])
    notes = (
        Quantization((float(np.float32(0.5847029)),), (83,)),
        Quantization(tuple(each.tolist()), (0, 1, 2), 0),
    )
    with Builder() as builder:
        a, b = (Value.of(name, Type(np.dtype("int8"), (3,))) for name in "ab")
        y = emit("add", builder.add_input(a.annotated(notes[0])), builder.add_input(b.annotated(notes[1])))
    text = details(builder.finish([y]), y.name).text
    assert "scale 0.5847029, zero 83" in text
    assert (np.float32(re.findall(r"\d: (\S+), zero", text)) == each).all()


def test_a_tflite_file_names_its_roles_and_lists_its_scales(model_path):
    g = nk.load(model_path("mlperf-tiny/kws_ref_model.tflite"), lower=False)
    assert all(input_roles(g.nodes[0]))
    listed = re.findall(r"\d: (\S+), zero", details(g, g.nodes[0].name).text)[:64]
    assert (np.float32(listed) == np.float32(g.nodes[0].inputs[1].quantization.scale)).all()


def test_a_lowered_model_still_knows_its_properties(source):
    for graph in (source, nk.optimize(source)):
        text = words(Page(shown(graph).scenes[0]["pages"][0]["about"]))
        assert all(said in text for said in ("opset onnx 17", "producer kiln 2.5", "labels cat, <dog>"))


def png(subject):
    return Image.open(io.BytesIO(base64.b64decode(subject._repr_mimebundle_()["image/png"])))


def test_a_host_without_html_gets_a_png_with_the_labels_drawn():
    picture = net().draw()
    image = png(picture)
    zoom = image.info["dpi"][0] / 96
    width = int(re.search(r' width="(\d+)"', picture.svg)[1])
    assert image.width / zoom == pytest.approx(width, abs=1)
    other = png(net().draw(sizes={"batch": 7}))  # the same boxes, with other text
    assert other.size == image.size
    assert other.tobytes() != image.tobytes()


def test_results_with_figures_get_a_png_and_tables_stay_text():
    history = nk.optimize(net()).history
    for subject in (history.rewrites[-1], nk.compile(net(), backend="numpy").memory):
        assert png(subject).convert("L").getextrema()[0] < 100
    assert "image/png" not in history._repr_mimebundle_()


def test_a_chart_has_no_paper_of_its_own():
    svg = Page(plots.heat_map(np.eye(3))).images[0]
    assert "#ffffff" not in svg
