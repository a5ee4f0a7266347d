"""The GPU tests, then nnkit beside plain `jax.jit` and ONNX Runtime: `python -m benchmarks.gpu`.

Every contender takes and gives NumPy arrays, so each pays for its copies. Without a GPU this skips;
`--on-cpu` goes through the same steps on the CPU.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the tests and ONNX Runtime need room too

import jax
import numpy as np

import nnkit as nk
from benchmarks.latency import print_header, print_row
from benchmarks.scheduling import race
from nnkit.runtime.examples import generate
from tests.support import models

MODELS = ("minilm", "resnet50", "distilgpt2", "mobilenet")
TESTS = Path(__file__).parents[1] / "tests" / "backends" / "xla" / "test_gpu.py"


def plain_jit(graph, feeds):
    """The graph as it was loaded, with none of nnkit's passes."""
    jitted = jax.jit(nk.to_jax(graph))

    def call():
        with jax.enable_x64(True), jax.default_matmul_precision("float32"):
            return np.asarray(jax.tree.leaves(jitted(*(feeds[value.name] for value in graph.inputs)))[0])

    return call


def onnx_runtime(path, feeds):
    """The call, and the provider that serves it."""
    import onnxruntime

    wanted = [("CUDAExecutionProvider", {"use_tf32": 0}), ("CPUExecutionProvider", {})]
    present = [provider for provider in wanted if provider[0] in onnxruntime.get_available_providers()]
    session = onnxruntime.InferenceSession(str(path), providers=present)
    return lambda: session.run(None, feeds)[0], session.get_providers()[0]


def compare(name, graph, feeds, backend, path=None):
    program = nk.compile(graph, backend=backend)
    calls = {"nnkit": lambda: next(iter(program.run(feeds).values())), "jit": plain_jit(graph, feeds)}
    provider = None
    if path and importlib.util.find_spec("onnxruntime"):
        calls["ort"], provider = onnx_runtime(path, feeds)
    for call in calls.values():
        models.assert_matches(call(), calls["nnkit"](), name)
    times = {key: f"{seconds * 1e3:.2f}" for key, seconds in race(calls, 9, repeats=3).items()}
    print_row(name, times["nnkit"], times["jit"], f"{times['ort']} ({provider})" if provider else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*nk.zoo.__all__, *MODELS])
    parser.add_argument("--on-cpu", action="store_true")
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu" and not arguments.on_cpu:
        print("Skipped: JAX finds no GPU.")
        return 0
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "--noconftest", TESTS]).returncode
    backend = "xla:cpu" if arguments.on_cpu else "xla:gpu"
    print_header(jax.devices(backend[4:])[0].device_kind, "nnkit ms", "jax.jit ms", "ONNX Runtime ms")
    for name in arguments.models:
        if name in nk.zoo.__all__:
            graph = getattr(nk.zoo, name)()
            compare(name, graph, generate(graph), backend)
        elif path := models.find(name):
            compare(name, nk.load(path), models.feeds(name), backend, path)
        else:
            print_row(name, "absent: run `make models`", "", "")
    return failed


if __name__ == "__main__":
    sys.exit(main())
