"""Ten times the nodes should cost about ten times as much: `python -m benchmarks.scaling`.

Each size runs in a fresh process. Time is CPU time, and memory is the growth of the peak.
"""

import multiprocessing
import time

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.latency import print_header, print_row, system_facts

SIZES = (4_000, 40_000)


def chain(count):
    """Layers in which the rules find something to fuse, something to remove and something to leave."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for i in range(0, count, 5):
        for name, shape in ((f"w{i}", (4, 4)), (f"b{i}", (4,))):
            weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32), name))
        steps = [("MatMul", [f"w{i}"]), ("Add", [f"b{i}"]), ("Relu", []), ("Identity", []), ("Sin", [])]
        for j, (op, others) in enumerate(steps, i):
            nodes.append(helper.make_node(op, [f"v{j}", *others], [f"v{j + 1}"]))
    x, y = (helper.make_tensor_value_info(f"v{i}", TensorProto.FLOAT, ["n", 4]) for i in (0, count))
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


def kilobytes(field):
    return int(system_facts("/proc/self/status")[field].split()[0])


def measure(count):
    import nnkit as nk

    x = np.ones((2, 4), np.float32)
    steps = {
        "load": nk.load,
        "optimise": nk.optimize,
        "place and plan": lambda graph: (p := nk.compile(graph, backend="numpy", optimize=False), p.memory)[
            0
        ],
        "run": lambda program: program(x),
    }
    for result in (chain(10), chain(count)):  # the first takes the imports
        figures, before = {}, kilobytes("VmRSS")
        for name, step in steps.items():
            started = time.process_time()
            result = step(result)
            figures[f"{name}, s"] = time.process_time() - started
    return {**figures, "in all, s": sum(figures.values()), "memory, MB": (kilobytes("VmHWM") - before) / 1000}


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = ([pool.apply(measure, [size]) for _ in range(3)] for size in SIZES)
    print_header("best of 3", *(f"{size:,} nodes" for size in SIZES), "ratio")
    for name in small[0]:
        a, b = (min(run[name] for run in runs) for runs in (small, large))
        print_row(name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}")


if __name__ == "__main__":
    main()
