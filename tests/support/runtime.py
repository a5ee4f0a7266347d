"""Small graphs and backends for the runtime's tests and benchmarks."""

import os
import subprocess
import sys
import time

import numpy as np

import nnkit as nk
from nnkit.ir.text.parser import parse_example
from tests.support.opencl import why_no_device

BACKENDS = ["numpy", "xla", *["opencl"] * (not why_no_device())]


def diamond():
    """Two branches that meet again, and what NumPy gives for them."""
    graph = parse_example("""
        graph diamond(x: f32[batch, 32]) {
          w: f32[32, 32] = const
          stem = matmul(x, w)
          left = sin(stem)
          right = tanh(stem)
          y = add(left, right)
          return y
        }""")
    return graph, lambda x: np.sin(x @ graph["w"].data) + np.tanh(x @ graph["w"].data)


def rows(count, width=32, seed=0):
    return np.random.default_rng(seed).standard_normal((count, width), np.float32)


def random_pins(graph, backends, seed, run_length=1):
    """Each run of nodes on a backend drawn from those that can take it."""
    rng, pins = np.random.default_rng(seed), {}
    able = {name: nk.compile(graph, backend=[name, "xla"], optimize=False).placement for name in backends}
    for index, node in enumerate(graph.nodes):
        if index % run_length == 0:
            drawn = backends[rng.integers(len(backends))]
        pins[node.name] = able[drawn][node.name].backend
    return pins


class Ufuncs(nk.Backend):
    """Runs some ops as the NumPy functions of the same names, after `before(node)` and a pause by op."""

    def __init__(self, name, ops, pauses=None, before=lambda node: None):
        self.name, self.ops, self.pauses, self.before = name, ops, pauses or {}, before

    def check(self, node, context):
        return None if node.op in self.ops else f"it has no {node.op}"

    def create(self, node, context):
        def run(*arrays):
            self.before(node)
            time.sleep(self.pauses.get(node.op, 0))
            return getattr(np, node.op)(*arrays)

        return run


def python(code, *arguments, **environment):
    """A fresh interpreter, started but not waited for."""
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, "JAX_PLATFORMS": "cpu", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output_of(process):
    try:
        text = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 0, text
    return text
