"""A pin moves what a picture shows, and leaves the rest of the graph alone."""

import random
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import nnkit as nk
from nnkit.errors import InputError
from nnkit.runtime.examples import generate
from nnkit.runtime.placing.pins import UnknownPins
from nnkit.view.outline import Outline
from nnkit.view.parts import Group
from tests.runtime.test_placement import Remote
from tests.support import models
from tests.support.runtime import Ufuncs, diamond, rows

SQUEEZENET = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
FIRST = "xla"  # its target rules change layouts, and write convs out as many nodes


def looped(x):
    def step(state, row):
        with jax.named_scope("cell"):
            state = jnp.tanh(state * 0.5 + row)
        return jax.lax.cond(state.sum() > 0, jnp.sin, jnp.cos, state), None

    return jnp.tanh(jax.lax.scan(step, jnp.zeros(4), jnp.tanh(x))[0])


@pytest.fixture(scope="module", params=[*nk.zoo.__all__, "looped", "squeezenet", "minilm"])
def graph(request, model_path):
    if request.param == "looped":
        return nk.trace(looped, nk.spec("f32[n, 4]"))
    if request.param in nk.zoo.__all__:
        return getattr(nk.zoo, request.param)()
    return nk.load(SQUEEZENET if request.param == "squeezenet" else model_path(request.param))


def pinned(graph, keys, **options):
    return nk.compile(graph, backend=FIRST, pin=dict.fromkeys(keys, "numpy"), **options)


def moved(program):
    return [node for node in program.graph.nodes if program.placement[node].backend == "numpy"]


def names(nodes):
    return {node.name for node in nodes}


def wiring(graph):
    return [(node.name, repr(node)) for node in graph.nodes]


def parts(graph, most_nodes=10):
    """Every group of the picture, and a seeded choice of its nodes."""
    shown = [part for part in Outline(graph).parts if part.own_nodes]
    nodes = [part for part in shown if not isinstance(part, Group)]
    chosen = random.Random(0).sample(nodes, min(most_nodes, len(nodes)))
    return [*(part for part in shown if isinstance(part, Group)), *chosen]


def outermost(graph, nodes):
    """The names of the nodes, or of the control flow that holds them."""
    return {
        outer.name
        for outer in graph.nodes
        if outer in nodes or any(inner in nodes for body in outer.subgraphs for inner in body.walk())
    }


def test_whatever_the_picture_of_a_program_shows_moves_alone(graph):
    shown = nk.compile(graph, backend=FIRST).graph
    scopes = {"/".join(node.scope[:depth]) for node in graph.walk() for depth in range(9)}
    for part in parts(shown):
        by_name = isinstance(part, Group) and part.name not in scopes | names(shown.nodes)
        for keys in [part.own_nodes, [part.name]] if by_name else [part.own_nodes]:
            program = pinned(graph, keys)
            assert names(moved(program)) == outermost(shown, part.own_nodes), part
            assert wiring(program.graph) == wiring(shown), part


def test_whatever_the_picture_of_an_optimised_graph_shows_moves_alone(graph):
    shown = nk.optimize(graph)
    for part in parts(shown):
        wanted = {(name, shown.node(name).op) for name in outermost(shown, part.own_nodes)}
        keys = [node if node.name in nk.ir.OPS else node.name for node in part.own_nodes]
        program = pinned(graph, keys if part.id % 2 else part.own_nodes)
        assert {(node.name, node.op) for node in moved(program)} == wanted, part
        assert wiring(program.placed_graph) == wiring(shown), part


@pytest.mark.parametrize("name", nk.zoo.__all__)
def test_a_program_with_moved_pieces_gives_the_right_numbers(name):
    model = getattr(nk.zoo, name)
    (x,) = generate(graph := model()).values()
    nodes = nk.compile(graph, backend=FIRST).graph.nodes
    program = pinned(graph, nodes[: len(nodes) // 3 : 2], jit_after=9)
    models.assert_matches(program(x), model.apply(model.init(), x))


def test_names_that_are_read_off_a_program_mean_its_nodes():
    graph = nk.zoo.resnet()
    shown = nk.compile(graph, backend=FIRST).graph
    pieces = names(node for node in shown.nodes if node.scope == ("block1", "depthwise"))
    program = pinned(graph, pieces)
    assert len(pieces) > 9 and names(moved(program)) == pieces and wiring(program.graph) == wiring(shown)
    assert [node.op for node in moved(pinned(graph, ["block1/depthwise/conv"]))] == ["conv"]


def test_one_name_means_the_fused_node_and_the_given_node_means_the_piece():
    graph = nk.zoo.transformer()
    assert [node.op for node in moved(pinned(graph, ["norm1/div"]))] == ["layer_norm"]
    assert [node.op for node in moved(pinned(graph, [graph.node("norm1/div")]))] == ["div"]
    assert [node.op for node in moved(pinned(graph, ["norm1/sub", "norm1/div"]))] == ["sub", "div"]


def test_a_node_is_not_fused_into_one_that_its_backend_cannot_run():
    program = nk.compile(nk.zoo.mlp(), pin={"head/dot": Ufuncs("mine", ["matmul"])})
    assert [node.op for node in program.contexts["mine"].nodes] == ["matmul"]


def test_a_scope_that_would_be_folded_away_is_kept():
    program = pinned(nk.zoo.resnet(), ["stem/norm"])
    assert {node.scope for node in moved(program)} == {("stem", "norm")}


def test_a_node_named_after_its_op_can_be_pinned_alone():
    graph = nk.trace(lambda x: jnp.tanh(jnp.sin(jnp.tanh(x))), nk.spec("f32[n]"))
    assert names(moved(pinned(graph, [graph.node("tanh")]))) == {"tanh"}
    assert len(moved(pinned(graph, ["tanh"]))) == 2


def test_the_later_of_two_pins_of_a_node_wins():
    graph = nk.zoo.resnet()
    first = nk.compile(graph, backend=FIRST).graph.nodes[:5]
    again = pinned(graph, first).graph.nodes[:4]
    pin = dict.fromkeys(first, "numpy") | dict.fromkeys(again, FIRST)
    assert names(moved(nk.compile(graph, backend=FIRST, pin=pin))) == {first[4].name}


def test_a_selection_may_hold_copies_and_their_readers():
    graph, expected = diamond()
    backend = [Remote("remote", ["sin", "tanh"]), FIRST]
    shown = nk.compile(graph, backend=backend).graph
    program = nk.compile(graph, backend=backend, pin=dict.fromkeys(shown.nodes, "numpy"))
    assert len(shown.nodes) > len(graph.nodes) and names(moved(program)) == names(graph.nodes)
    models.assert_matches(program(rows(2)), expected(rows(2)))


def test_a_pin_in_a_body_moves_the_loop_that_holds_it():
    graph, x = nk.trace(looped, nk.spec("f32[n, 4]")), rows(3, width=4)
    sin, cos = (next(node for node in graph.walk() if node.op == op) for op in ("sin", "cos"))
    cell = next("/".join(node.scope) for node in graph.walk() if "cell" in node.scope)
    for key in (sin, cell):
        program = pinned(graph, [key])
        assert [node.op for node in moved(program)] == ["scan"]
        assert "inside it" in program.placement[sin].reason
    np.testing.assert_allclose(program(x), looped(x), rtol=1e-5)
    with pytest.raises(InputError, match="runs on one backend as a whole"):
        nk.compile(graph, pin={sin: "numpy", cos: FIRST})


def test_a_group_loses_to_a_node_and_a_misspelt_one_is_named():
    graph = nk.load(SQUEEZENET)
    block = Outline(nk.compile(graph, backend=FIRST).graph).find("block 1").own_nodes
    program = nk.compile(graph, backend=FIRST, pin={block[0]: FIRST, "block 1": "numpy"})
    assert names(moved(program)) == names(block[1:])
    assert program.placement[block[1]].reason == "pinned by its group 'block 1'"
    with pytest.raises(InputError, match=r"Cannot pin 'blok 1'.*'block 1'"):
        pinned(graph, ["blok 1"])


def test_nodes_that_other_options_do_not_make_are_refused():
    graph = nk.zoo.resnet()
    pieces = [node for node in nk.compile(graph, backend=FIRST).graph.nodes if node.op == "slice"]
    with pytest.raises(UnknownPins, match=r"Cannot pin the slice node.*same options") as caught:
        pinned(graph, [*pieces, "stem"], optimize=False)
    assert list(caught.value.keys) == pieces


@pytest.mark.parametrize("tail", ["y = identity(a)", "b = neg(a)\n y = neg(b)"])
def test_a_pin_holds_on_a_node_that_comes_to_write_the_output(tail):
    graph = nk.parse(f"graph(x: f32[3]) {{\n a = exp(x)\n {tail}\n return y }}")
    program = nk.compile(graph, pin={"a": "numpy"})
    assert [(node.op, program.placement[node].backend) for node in program.graph.nodes] == [("exp", "numpy")]
