"""Random models with symbolic sizes give ONNX Runtime's results, however they reach a program."""

import numpy as np
import pytest

import nnkit as nk
from nnkit.formats.onnx.export import to_proto
from tests.support.random_models import random_feeds, random_model

ort = pytest.importorskip("onnxruntime")
SIZES = [dict(zip("abcd", sizes, strict=True)) for sizes in ((4, 4, 4, 4), (1, 5, 3, 5), (6, 3, 6, 1))]


def reference(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run(graph, feeds):
    return list(nk.compile(graph, backend="numpy", optimize=False).run(feeds).values())


def everything(graph, feeds):
    program = nk.compile(graph, backend="numpy", optimize=False)
    return program.run(feeds, outputs=list(graph.values)).values()


@pytest.mark.parametrize("first_seed", range(0, 100, 20))
def test_against_onnx_runtime(first_seed):
    compared = 0
    for seed in range(first_seed, first_seed + 20):
        model, sizes = random_model(seed), SIZES[seed % len(SIZES)]
        graph, feeds = nk.load(model), random_feeds(sizes, seed)
        try:
            plain = run(graph, feeds)
        except nk.NNKitError:
            continue  # ONNX Runtime cannot judge this: it lets empty tensors break the rules on shapes
        if not all(array.size for array in everything(graph, feeds)):
            continue
        wanted, fast = reference(model, feeds), nk.optimize(graph)
        ways = {
            "plain": plain,
            "optimised": run(fast, feeds),
            "native": list(nk.compile(graph, backend=["native", "numpy"]).run(feeds).values()),
            "native, as given": list(
                nk.compile(graph, backend=["native", "numpy"], optimize=False).run(feeds).values()
            ),
            "bound": run(fast.bind(a=sizes["a"], b=sizes["b"]), feeds),
            "parsed": run(nk.parse(str(fast), constants=fast.constants), feeds),
            "saved": reference(to_proto(fast), feeds),
        }
        for way, results in ways.items():
            for got, want in zip(results, wanted, strict=True):
                np.testing.assert_allclose(got, want, 1e-4, 1e-5, err_msg=f"{seed}, {way}", strict=True)
        compared += 1
    assert compared >= 5
