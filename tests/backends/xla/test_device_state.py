"""What outlives a call: compiled code, weights on a device, and the threads that a fork leaves behind."""

import sys

import numpy as np
import pytest

import nnkit as nk
from tests.support.runtime import BACKENDS, output_of, python, rows


def test_a_new_program_sees_what_its_op_reads_now():
    settings = {}
    scaled = nk.op("state.scaled")(lambda x: x * settings["gain"])
    for settings["gain"] in (2.0, 5.0):
        program = nk.compile(nk.trace(lambda x: scaled(x), nk.spec("f32[2]")), backend="xla")
        assert program(np.ones(2, np.float32)).tolist() == [settings["gain"]] * 2


class Counting(nk.Backend):
    name = "counting"

    def __init__(self):
        self.uploaded = []

    def check(self, node, context):
        return None

    def create(self, node, context):
        return {"matmul": np.matmul, "neg": np.negative}[node.op]

    def upload(self, array, out=None):
        self.uploaded += [array] * (out is None)
        return super().upload(array, out)


def test_variants_share_weights_that_are_equal_and_no_others():
    w = rows(64, 64)
    nearly = w.copy()
    nearly[0, 1] += 1  # where no sample of the array looks
    graph = nk.parse(
        """graph(x: f32[n, 64]) { w: f32[64, 64] = const\n v: f32[64, 64] = const
        t = neg(w)\n a = matmul(x, t)\n u = neg(v)\n b = matmul(a, u)\n y = neg(b)\n return y }""",
        {"w": w, "v": nearly},
    )
    backend, x = Counting(), rows(2, 64)
    program = nk.compile(graph, backend=backend)
    np.testing.assert_allclose(program(x), -(x @ w @ nearly), atol=1e-3)
    np.testing.assert_allclose(program.run({"x": x}, outputs=["a"])["a"], -x @ w, atol=1e-4)
    assert len(backend.uploaded) == 2


def test_variants_add_no_weights_to_an_xla_device():
    code = """
import jax, numpy as np, nnkit as nk
def held():
    return sum(a.nbytes for a in jax.live_arrays() if a.device == jax.devices("cpu")[1])
graph, feeds = nk.zoo.mlp(), {"x": np.ones((1, 784), "f4")}
program = nk.compile(graph, backend="xla:cpu:1")
program.run(feeds)
before = held()
for node in graph.nodes[-4:-1]:
    program.run(feeds, outputs=[node.output])
assert held() == before > 0
"""
    output_of(python(code, JAX_NUM_CPU_DEVICES="2"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_a_forked_worker_is_told_to_spawn_where_it_would_hang():
    code = """
import multiprocessing, sys, numpy as np, nnkit as nk
graph, x = nk.parse("graph(x: f32[n, n]) { y = matmul(x, x)\\n return y }"), np.ones((256, 256), "f4")
programs = {name: nk.compile(graph, backend=name) for name in sys.argv[1:]}
def work(name, afresh=False):
    try:
        return (nk.compile(graph, backend=name) if afresh else programs[name])(x)[0, 0]
    except nk.NNKitError as error:
        return "spawn" in str(error) and "refused"
assert {work(name) for name in programs} == {256}
with multiprocessing.get_context("fork").Pool(1) as pool:
    for name in programs:
        for afresh in (False, True):
            answer = pool.apply_async(work, (name, afresh)).get(timeout=60)
            assert answer == ("refused" if name in ("xla", "opencl") else 256), (name, answer)
"""
    output_of(python(code, *BACKENDS))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_a_fork_matters_only_once_someone_has_started_xla():
    code = """
import multiprocessing, jax, nnkit as nk
graph = nk.parse("graph(x: f32[1]) { y = neg(x)\\n return y }")
def work():
    try:
        return nk.compile(graph, backend="xla")([1.0])[0]
    except nk.NNKitError as error:
        return "spawn" in str(error) and "refused"
for wanted in (-1, "refused"):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(work).get(timeout=60) == wanted
    jax.numpy.ones(2)
"""
    output_of(python(code))
