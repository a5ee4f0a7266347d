import dataclasses
import subprocess
import sys
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pygraphviz
import pytest

import nnkit as nk
from nnkit.ir import Builder, Quantization, Type, Value, emit
from nnkit.view import solver
from tests.support import models
from tests.support.pictures import HOSTILE, Page, hostile, net, residual, shapes, shown, without_scopes

F32 = Type(np.dtype("float32"), (2,))


def titles(picture):
    return [box.title for box in picture.diagram.boxes]


def assert_apart(picture):
    for a, b in combinations(picture.layout.boxes.values(), 2):
        assert a.x + a.width <= b.x or b.x + b.width <= a.x or a.y + a.height <= b.y or b.y + b.height <= a.y


def test_every_edge_shows_its_dtype_and_shape():
    inner = "f32[batch, 4, side - 2, side - 2]"
    labels = sorted(line for edge in shapes(net().draw().svg, "nk-edge") for line in edge)
    assert labels == sorted(["f32[batch, 3, side, side]", inner, inner, inner, "f32[batch, 4]"])


def test_sizes_replace_symbols_without_moving_anything():
    formulas, numbers = net().draw(), net().draw(sizes={"batch": 2, "side": 10})
    assert ["f32[2, 4, 8, 8]"] in shapes(numbers.svg, "nk-edge")
    assert list(formulas.layout.boxes.values()) == list(numbers.layout.boxes.values())


def test_constants_are_text_in_their_reader():
    assert ["conv features", "f32[4, 3, 3, 3]"] in shapes(net().draw().svg, "nk-node")


def test_an_edge_shows_its_quantization():
    with Builder() as builder:
        x = Value.of("x", Type(np.dtype("int8"), (2,))).annotated(Quantization((0.5,), (-3,)))
        y = emit("neg", builder.add_input(x))
    assert ["i8[2]", "scale 0.5, zero -3"] in shapes(builder.finish([y]).draw().svg, "nk-edge")


def test_problems_are_marked_and_explained():
    g = nk.parse(
        "graph g(x: f32[4], y: f32[5]) {\n a = add(x, y)\n b = my.op(x)\n c = neg(x)\n return a, b, c\n}"
    )
    marked = sorted(" ".join(lines) for lines in shapes(g.draw().svg, "nk-problem"))
    assert [text.split()[0] for text in marked] == ["add", "my.op"]
    assert "Unknown op" in marked[1]
    assert all(problem.message in shown(g).text for problem in g.problems)


def test_repeated_blocks_are_shown_once_with_a_count():
    picture = residual(12).draw()
    assert titles(picture).count("sigmoid") == 1
    assert shapes(picture.svg, "nk-group") == [["▸ layer.1 … layer.11 × 11", "each like layer.0, 5 nodes"]]


def test_blocks_that_differ_are_not_called_alike():
    g = residual(12)
    nodes = [dataclasses.replace(n, op="exp") if n.name == "layer.6/neg" else n for n in g.nodes]
    assert {"layer.1 … layer.5", "layer.6", "layer.8 … layer.11"} <= set(
        titles(dataclasses.replace(g, nodes=tuple(nodes)).draw())
    )


def test_blocks_are_found_without_names():
    stacks = [box.part for box in residual(12, scoped=False).draw().diagram.boxes if box.subtitle == "× 11"]
    assert [node.op for node in stacks[0].model.nodes] == ["matmul", "sigmoid", "neg", "relu", "add"]


def test_unfold_inside_and_highlight_choose_what_is_open():
    g = residual(12)
    assert titles(g.draw(unfold="all")).count("sigmoid") == 12
    assert titles(g.draw(unfold=0)).count("sigmoid") == 0
    assert titles(g.draw(unfold=["layer.7"])).count("sigmoid") == 2
    assert [box.part.name for box in g.draw(highlight="layer.9/neg").diagram.boxes if box.mark] == [
        "layer.9/neg"
    ]
    alone = g.draw(inside="layer.3")
    assert [box.title for box in alone.diagram.boxes if box.kind == "port"] == ["layer.2/add", "layer.3/add"]


def test_shape_arithmetic_can_be_hidden():
    g = nk.parse("graph g(x: i64[n, 2]) {\n s = shape(x)\n y = add(x, s)\n return y\n}")
    assert "shape" in titles(g.draw())
    hidden = g.draw(shape_ops=False)
    assert "shape" not in titles(hidden)
    assert ["add y", "[n, 2]"] in shapes(hidden.svg, "nk-node")


def test_subgraphs_are_drawn():
    import jax

    g = nk.trace(
        lambda xs: jax.lax.scan(lambda h, x: (jax.numpy.tanh(h + x), h), xs[0], xs), nk.spec("f32[5, 3]")
    )
    assert {"scan", "tanh", "add"} <= set(titles(g.draw()))
    assert ["▾ body"] in shapes(g.draw().svg, "nk-frame")


def test_long_edges_become_stubs_and_tall_graphs_bands():
    with Builder() as builder:
        x, mask = (builder.add_input(Value.of(name, F32)) for name in ("x", "mask"))
        for _ in range(450):
            x = x * mask
    picture = builder.finish([x]).draw(unfold="all")
    diagram = picture.diagram
    assert len(diagram.bands) == 2
    assert len(diagram.edges) + sum(len(box.stubs) for box in diagram.boxes) == 2 * 450 + 1
    assert ["from mask f32[2]"] in [box.stubs for box in diagram.boxes]
    assert len(picture.layout.boxes) == 453


@pytest.mark.parametrize("columns", [2, 3, 1000])
def test_columns_keep_every_box_and_edge(columns):
    tall, wide = (residual(4).draw(unfold="all", columns=n) for n in (1, columns))
    assert titles(wide) == titles(tall)
    assert len(wide.diagram.edges) + sum(len(box.stubs) for box in wide.diagram.boxes) == 2 + 4 * 6 + 1
    assert wide.layout.height < 1.5 * tall.layout.height / min(columns, 8)
    assert_apart(wide)


def test_columns_part_between_residual_blocks():
    bands = residual(4).draw(unfold="all", columns=3).diagram.bands
    assert [(band.entry.source.title, band.entry.target.title) for band in bands[1:]] == [
        ("add", "matmul")
    ] * 2


def test_scopes_that_feed_each_other_can_be_folded():
    g = residual(8)
    nodes = [dataclasses.replace(n, scope=("ab"[i // 5 % 2],)) for i, n in enumerate(g.nodes)]
    boxes = {
        box.title: box for box in dataclasses.replace(g, nodes=tuple(nodes)).draw(unfold=0).diagram.boxes
    }
    assert boxes["a"] in boxes["b"].sources
    assert boxes["b"] in boxes["a"].sources
    assert len(boxes["a"].stubs + boxes["b"].stubs) == 1


def test_many_inputs_share_a_box():
    with Builder() as builder:
        y = emit("concat", *(builder.add_input(Value.of(f"x{i}", F32)) for i in range(200)), axis=0)
    assert "197 more inputs" in titles(builder.finish([y]).draw())


@pytest.mark.parametrize(
    "text", ["graph g() {\n k: f32[] = const 1.0\n return k\n}", "graph g(x: f32[0]) {\n return x\n}"]
)
def test_a_graph_without_nodes_draws(text):
    assert len(shapes(shown(nk.parse(text)).images[0], "nk-output")) == 1


def test_costs_colour_the_boxes_and_fill_the_legend():
    svg = net().draw(color="flops", sizes={"batch": 1, "side": 12}).svg
    conv = next(lines for lines in shapes(svg, "nk-node") if "conv features" in lines)
    assert "21.6 kFLOP" in conv  # 2 * 27 for each of 4 * 10 * 10 results
    assert "work at batch=1, side=12" in svg


def test_a_badge_stays_left_of_the_arrow_and_its_label():
    picture = residual(1).draw(color="flops", sizes={"batch": 12345})
    boxes = [e for e in ElementTree.fromstring(picture.svg).iter() if "nk-node" in e.get("class", "")]
    assert len(boxes) == 7
    for box in boxes:
        body, badge = (box.find(f".//*[@class='{name}']") for name in ("nk-body", "nk-badge"))
        assert float(badge.get("x")) + float(badge.get("width")) < float(body.get("width")) / 2


def test_colours_can_be_given():
    assert ["mine", "relu active"] in shapes(net().draw(color={"active": "mine"}).svg, "nk-node")
    assert ["nan", "relu active"] in shapes(net().draw(color={"active": np.nan, "y": 1}).svg, "nk-node")


def test_details_hold_weight_statistics():
    picture, weights = net().draw(), net().constants["w"]
    text = Page(picture.details(picture.outline.find("features"))).text
    assert f"{weights.min():.3g} to {weights.max():.3g}, mean {weights.mean():.3g}" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colour": "flops"}, "no option 'colour'"),
        ({"color": "time"}, "a profile 'time'"),
        ({"color": {"y": None}}, "numbers only"),
        ({"unfold": "nowhere"}, "no node, value or scope 'nowhere'"),
        ({"sizes": {"n": 1}}, "no size 'n'"),
        ({"sizes": {"batch": -1}}, "whole number"),
        ({"height": "tall"}, "pixels"),
        ({"columns": 0}, "whole number of columns"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(nk.NNKitError, match=message):
        net().draw(**options)


def test_names_stay_text_in_svg_and_html():
    picture = hostile().draw()
    assert [f"▾ {HOSTILE[0]}"] in shapes(picture.svg, "nk-frame")
    optimized = nk.optimize(hostile())
    program = nk.compile(hostile(), backend="numpy")
    results = (
        hostile(),
        optimized.history,
        optimized.history[-1],
        hostile().summary(),
        program,
        program.memory,
        program.profile(),
    )
    for page in map(shown, results):
        inner = [
            markup
            for s in page.scenes
            for markup in (*s["details"].values(), *(p["svg"] for p in s["pages"]))
        ]
        elements = page.elements + Page("".join(inner + page.images)).elements
        assert not any("onerror" in attributes for _, attributes in elements)
        assert sum(tag == "script" for tag, _ in elements) == bool(page.scenes)


def test_names_stay_text_in_dot():
    drawn = pygraphviz.AGraph(string=hostile().draw().dot).draw(format="svg", prog="dot")
    labels = {line for lines in shapes(drawn, "cluster") for line in lines}
    assert set(HOSTILE[:4]) <= labels
    assert len(shapes(drawn, "node")) == len(hostile().nodes) + 2


def test_saving_writes_each_format(tmp_path):
    for name in ("net.SVG", "net.dot", "net.html"):
        nk.save(net(), tmp_path / name, color="memory")
    assert len(shapes((tmp_path / "net.SVG").read_text("utf-8"), "nk-node")) == 4
    assert pygraphviz.AGraph(str(tmp_path / "net.dot")).number_of_edges() == 5
    assert Page((tmp_path / "net.html").read_text("utf-8")).scenes[-1]["color"] == "memory"


def test_a_failed_layout_leaves_the_old_file_and_a_text_output(tmp_path, monkeypatch):
    monkeypatch.setattr(solver, "_CHILD", "raise SystemExit('trouble in init_rank')")
    monkeypatch.setattr(solver, "_solved", {})
    (tmp_path / "old.svg").write_text("old")
    with pytest.raises(nk.NNKitError, match="trouble in init_rank"):
        nk.save(net(), tmp_path / "old.svg")
    assert (tmp_path / "old.svg").read_text() == "old"
    assert "There is no picture" in net()._repr_mimebundle_()["text/plain"]


def test_drawing_imports_nothing_heavy():
    script = (
        "import sys, nnkit as nk\n"
        "g = nk.optimize(nk.parse('graph g(x: f32[2]) {\\n y = neg(x)\\n return y\\n}'))\n"
        "assert 'text/html' in g._repr_mimebundle_() and g.history._repr_mimebundle_()\n"
        "print([name for name in ('jax', 'ipywidgets', 'matplotlib') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize("name", models.NAMES)
def test_a_real_model_opens_as_a_small_legible_picture(name, model_path):
    g = nk.load(model_path(name))
    html = g._repr_mimebundle_()["text/html"]
    assert len(html.encode()) < 1_000_000
    assert {node.name[-119:] for node in g.nodes} <= {
        entry[0][-119:] for entry in Page(html).scenes[0]["index"]
    }
    for picture in (g.draw(), without_scopes(g).draw()):
        assert 5 < len(picture.diagram.boxes) <= 70
        assert_apart(picture)


def test_a_hidden_node_has_a_drawn_one_to_stand_for_it():
    body = "unread = shape(x)\n s = shape(x)\n a = neg(x)\n y = add(a, s)\n return y"
    picture = nk.parse(f"graph g(x: i64[n, 2]) {{\n{body}\n}}").draw(shape_ops=False)
    stand_ins = {name: picture.outline.parts[last] for name, op, *_, last in picture.index() if op == "shape"}
    assert stand_ins["s"].name == "y"
    assert stand_ins["unread"] in [box.part for box in picture.diagram.boxes]
