"""Many devices. Each test needs a process of its own, because JAX fixes its devices when it starts."""

import socket

from tests.support.runtime import output_of, python

CHECK = """
import numpy as np, nnkit as nk, pytest
from tests.support.models import assert_matches
from tests.support.runtime import diamond, rows
model = nk.zoo.mlp
graph, x = model(), rows(8, 784)
expected = np.asarray(model.apply(model.init(), x))
weight = next(name for name, array in graph.constants.items() if array.shape == (784, 128))
"""


def test_four_host_devices_match_one():
    code = """
import jax
from jax.sharding import PartitionSpec as P
shard = {"x": P("data"), weight: (None, "model")}
for mesh in ({"data": 2, "model": 2}, jax.make_mesh((2, 2), ("data", "model"))):
    program = nk.compile(graph, mesh=mesh, shard=shard)
    assert_matches(program(x), expected)
assert program.shardings[weight] == "P(None, 'model')"
assert "P('data', 'model')" in program.shardings.values() and "f32[4,784]" in program.stages[0].hlo()
with pytest.raises(nk.NNKitError, match="size 3, which 2 devices"):
    program(x[:3])
program = nk.compile(graph, mesh={"data": 4}, shard={"x": "data"}, pin={"hidden2": "numpy"})
assert "data" in program.shardings["x"]
assert_matches(program(x), expected)

import nnkit.backends.xla.stage
nnkit.backends.xla.stage.EMBEDDED_BYTES = 0
graph, function = diamond()
pin = {"stem": "xla:cpu:1", "left": "xla:cpu:2", "right": "numpy", "y": "xla:cpu:1"}
for options in ({}, {"executor": "parallel"}, {"jit_after": 2}):
    program = nk.compile(graph, pin=pin, **options)
    assert len(program.graph.nodes) == 8
    for feed in (rows(2), jax.numpy.asarray(rows(2))):
        assert_matches(program(feed), function(rows(2)))
    assert [w.device.id for w in program.contexts["xla:cpu:1"].constants.values()] == [1]
graph = nk.parse("graph g(x: i64[n]) {\\n a = neg(x)\\n at = nonzero(a)\\n y = neg(at)\\n return a, y\\n}")
a, y = nk.compile(graph, backend="xla:cpu:3")([0, 2**40])
print(a.tolist(), y.tolist())
"""
    assert f"[0, {-(2**40)}] [[-1]]" in output_of(python(CHECK + code, JAX_NUM_CPU_DEVICES="4"))


def test_two_local_processes_match_one():
    join = """
import functools, sys, jax
from jaxlib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
address = f"127.0.0.1:{sys.argv[1]}"
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
"""
    code = """
program = nk.compile(graph, mesh={"data": 2}, shard={"x": "data"})
assert_matches(program(x), expected)
print("devices", jax.device_count(), program.shardings["x"])
"""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    processes = [python(join + CHECK + code, port, rank, NO_PROXY="127.0.0.1") for rank in range(2)]
    try:
        assert all("devices 2 P('data', None)" in output_of(process) for process in processes)
    finally:
        for process in processes:
            process.kill()
