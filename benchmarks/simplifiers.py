"""nk.optimize beside onnxsim, onnxslim and onnxscript: `python -m benchmarks.simplifiers [MODEL ...]`.

Each tool runs in a fresh process, and is timed from a parsed ModelProto with its own package imported.
The saved models then take turns in ONNX Runtime. Nodes are counted without Constant.
"""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import onnx

from tests.support import models

MODELS = ("minilm", "resnet50", "distilgpt2", "piper")
TOOLS = ("nnkit", "onnxsim", "onnxslim", "onnxscript")
RUN_SECONDS = 4


def count_nodes(graph):
    inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count_nodes, inner))


def simplifier(tool):
    if tool == "nnkit":
        from nnkit import load, optimize

        return lambda proto: optimize(load(proto))
    if tool == "onnxsim":
        import onnxsim

        return lambda proto: onnxsim.simplify(proto)[0]
    if tool == "onnxslim":
        import onnxslim

        return onnxslim.slim
    import onnxscript.optimizer

    return onnxscript.optimizer.optimize


def simplify(tool, source, target):
    """The seconds that it took, and the node count as text."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    run, proto = simplifier(tool), onnx.load(source)
    started = time.perf_counter()
    result = run(proto)
    seconds = time.perf_counter() - started
    if tool != "nnkit":
        onnx.save(result, target)
        return seconds, str(count_nodes(result.graph))
    from nnkit import save

    counts = {}
    for opset in (13, 20):
        save(result, target, opset=opset)
        counts[opset] = count_nodes(onnx.load(target).graph)
    onnx.checker.check_model(target, full_check=True)
    return seconds, f"{counts[20]} ({counts[13]} at opset 13)"


def latencies(paths, feeds):
    """For each file: its median time in ONNX Runtime, and its first output."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next
    sessions = {name: onnxruntime.InferenceSession(path, options) for name, path in paths.items()}
    results = {name: session.run(None, feeds)[0] for name, session in sessions.items()}
    times, until = {name: [] for name in paths}, time.perf_counter() + RUN_SECONDS
    while time.perf_counter() < until:
        for name, session in sessions.items():
            started = time.perf_counter()
            session.run(None, feeds)
            times[name].append(time.perf_counter() - started)
    return {name: (statistics.median(times[name]), results[name]) for name in paths}


def compare(name, tools, folder):
    source = models.find(name)
    paths, rows = {"the file": source}, {"the file": ("", count_nodes(onnx.load(source).graph))}
    for tool in tools:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                seconds, nodes = pool.submit(simplify, tool, source, folder / f"{tool}.onnx").result()
            except Exception as error:
                print(f"| {name} | {tool} | fails: {type(error).__name__} | | | | |")
                continue
        paths[tool], rows[tool] = folder / f"{tool}.onnx", (f"{seconds:.2f}", nodes)
    runs = latencies(paths, models.feeds(name))
    base, expected = runs["the file"]
    for tool, (seconds, nodes) in rows.items():
        latency, result = runs[tool]
        print(
            f"| {name} | {tool} | {nodes} | {seconds} | {paths[tool].stat().st_size / 1e6:.2f} "
            f"| {latency / base:.2f} | {models.relative_error(result, expected):.0e} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tools", nargs="*", default=TOOLS, choices=TOOLS)
    options = parser.parse_args()
    print("| model | tool | nodes | seconds | MB | time in ONNX Runtime / the file's | error |")
    print("|---|---|---|---|---|---|---|")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options.tools, Path(folder))


if __name__ == "__main__":
    main()
