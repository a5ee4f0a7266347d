"""OpenCL beside XLA and ONNX Runtime on the same CPU, and the three conv methods on each layer of resnet50.

Run as `python -m benchmarks.opencl [model ...]`.
"""

import statistics
import sys
import time
from collections import defaultdict

import onnxruntime as ort

import nnkit as nk
from nnkit.backends.opencl import OpenCL
from nnkit.backends.opencl.conv import METHODS, choose_method
from nnkit.ops.windows import split_filter, split_layout
from tests.support import models

ROUNDS = 9


def load(name):
    path = models.find(name) or sys.exit(f"{name} is absent: run `make models`")
    feeds = models.feeds(name)
    shapes = {key: ", ".join(map(str, array.shape)) for key, array in feeds.items()}
    return path, nk.optimize(nk.load(path, shapes=shapes)), feeds


def median_milliseconds(runs):
    """The runs take turns, so that a slow spell of the machine falls on all of them."""
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, run in runs.items():
            time.sleep(0.1)  # until the threads of the one before stop spinning
            run()
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def compare_backends(name):
    path, graph, feeds = load(name)
    opencl, xla = nk.compile(graph, backend=["opencl", "xla"]), nk.compile(graph, backend="xla")
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    error = models.relative_error(next(iter(opencl.run(feeds).values())), session.run(None, feeds)[0])
    ms = median_milliseconds(
        {
            "opencl": lambda: opencl.run(feeds),
            "xla": lambda: xla.run(feeds),
            "ort": lambda: session.run(None, feeds),
        }
    )
    placed = [opencl.placement[node.name].backend for node in opencl.graph.nodes if node.op != "identity"]
    print(
        f"{name:12}{ms['opencl']:10.1f}{ms['opencl'] / ms['xla']:8.2f}{ms['opencl'] / ms['ort']:8.2f}"
        f"{placed.count('opencl'):8} of {len(placed):<6}{error:9.0e}"
    )


def layer_of(node):
    made, taken, window = split_filter(node.inputs[1].shape, node.attrs["layout"])
    size = split_layout(node.output.shape, node.attrs["layout"])[2][0]
    return f"{window[0]}x{window[1]} stride {node.attrs['strides'][0]}, {taken} to {made}, {size} px"


def compare_methods():
    _, graph, feeds = load("resnet50")
    programs = {method: nk.compile(graph, backend=OpenCL(conv=method), exact=False) for method in METHODS}
    times, defaults = defaultdict(list), {}
    for _ in range(ROUNDS):
        for method, program in programs.items():
            profile = program.profile(feeds)
            for node in program.graph.nodes:
                if node.op == "conv" and choose_method(node, method, exact=False).name == method:
                    times[layer_of(node), method].append(1e3 * profile.nodes[node.name].seconds)
                    defaults[layer_of(node)] = choose_method(node, None, exact=False).name
    print(f"\n{'resnet50 layer, ms':36}{''.join(f'{method:>10}' for method in METHODS)}   default")
    for layer, default in defaults.items():
        cells = (f"{statistics.median(ms):.2f}" if (ms := times[layer, m]) else "-" for m in METHODS)
        print(f"{layer:36}{''.join(f'{cell:>10}' for cell in cells)}   {default}")


if __name__ == "__main__":
    print(OpenCL())
    print(f"{'model':12}{'OpenCL ms':>10}{'/ XLA':>8}{'/ ORT':>8}{'nodes on OpenCL':>18}{'error':>9}")
    for model in sys.argv[1:] or ("resnet50", "minilm", "mobilenet"):
        compare_backends(model)
    if not sys.argv[1:]:
        compare_methods()
