"""nnkit beside ONNX Runtime: `python -m benchmarks.latency [MODEL ...] [--batch 1 8] [--ablate] [--lengths]`.

Each contender runs with its defaults in a process of its own, and they take turns, so that a slow moment
of the machine hits all alike. ONNX Runtime gets the better of the file as exported and the file after
onnxscript's optimiser.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from tests.support import models

MODELS = ("minilm", "resnet50", "distilgpt2", "mobilenet", "piper")
TURN_SECONDS = 0.15
PAUSE_SECONDS = 0.1  # for the threads of the last contender to stop spinning


def open_nnkit(path, **options):
    import nnkit as nk

    program = nk.compile(nk.load(path), **options)
    return lambda feeds: next(iter(program.run(feeds).values()))


def open_onnx_runtime(path):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def serve(pipe, opener, path, options):
    """Answer each list of feeds with the time of every call, the last result and the peak memory."""
    warnings.simplefilter("ignore")
    run = None
    for batches, seconds in iter(pipe.recv, None):
        times, until = [], time.perf_counter() + seconds
        while not times or time.perf_counter() < until:
            for feeds in batches:
                started = time.perf_counter()
                run = run or opener(path, **options)
                result = run(feeds)
                times.append(time.perf_counter() - started)
        peak = int(system_facts("/proc/self/status")["VmHWM"].split()[0]) * 1024
        pipe.send((times, None if seconds else result, peak))


class Contender:
    def __init__(self, opener, path, feeds, **options):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, opener, str(path), options), daemon=True)
        self.process.start()
        theirs.close()
        self.feeds, self.turns = feeds, []
        (self.first,), self.result, self.memory = self.ask([feeds])

    def ask(self, batches, seconds=0):
        self.pipe.send((batches, seconds))
        return self.pipe.recv()

    def take_turn(self):
        time.sleep(PAUSE_SECONDS)
        self.ask([self.feeds], 1e-9)  # brings the weights back into the caches
        times, _, self.memory = self.ask([self.feeds], TURN_SECONDS)
        self.turns.append(statistics.median(times))

    @property
    def seconds(self):
        return statistics.median(self.turns)


def race(contenders, rounds):
    for _ in range(rounds):
        for contender in contenders:
            contender.take_turn()
    for contender in contenders:
        contender.process.kill()


def ratios(ours, theirs):
    """The quartiles of the ratios of neighbouring turns."""
    return statistics.quantiles([a / b for a, b in zip(ours.turns, theirs.turns, strict=True)], n=4)


def simplified(name, folder):
    import onnx
    import onnxscript.optimizer

    path = folder / f"{name}.onnx"
    if not path.exists():
        onnx.save(onnxscript.optimizer.optimize(onnx.load(models.find(name))), path)
    return path


def matmul_peak():
    """XLA's best rate, in FLOP/s, on a product of large matrices."""
    import jax

    x, product = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a)
    times = []
    for _ in range(12):
        started = time.perf_counter()
        product(x).block_until_ready()
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def flops(name, feeds):
    """Of the optimised graph, before any target rule saves some."""
    import nnkit as nk
    from nnkit.ops import Arrays, run_graph
    from nnkit.shapes import evaluate

    graph, sizes = nk.optimize(nk.load(models.find(name))), {}
    run_graph(Arrays(), graph, [feeds[value.name] for value in graph.inputs], sizes)
    return evaluate(graph.summary().total.flops, sizes)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def compare(names, batch, rounds, folder, peak):
    titles = "nnkit ms", "ORT ms", "ratio (quartiles)", "of peak", "first result s", "peak MB", "file MB"
    print_header(f"batch {batch}", *titles)
    medians = []
    for name in names:
        path, feeds = models.find(name), models.feeds(name, batch=batch)
        files = path, simplified(name, folder)
        ours, *peers = (
            Contender(open_nnkit, path, feeds),
            *(Contender(open_onnx_runtime, f, feeds) for f in files),
        )
        race([ours, *peers], rounds)
        models.assert_matches(ours.result, peers[0].result, name)
        theirs = min(peers, key=lambda peer: peer.seconds)
        low, median, high = ratios(ours, theirs)
        medians.append(median)
        print_row(
            name,
            f"{ours.seconds * 1e3:.1f}",
            f"{theirs.seconds * 1e3:.1f}",
            f"{median:.2f} ({low:.2f}–{high:.2f})",
            f"{flops(name, feeds) / ours.seconds / peak:.0%}",
            f"{ours.first:.1f}",
            ours.memory // 10**6,
            path.stat().st_size // 10**6,
        )
    print_row("geometric mean", "", "", f"{statistics.geometric_mean(medians):.2f}", *[""] * 4)


def ablate(names, rounds):
    import nnkit as nk
    from nnkit.passes import RULES

    print_header("model", "time without a pass, over time with all")
    for name in names:
        path, feeds = models.find(name), models.feeds(name)
        used = {step.name for step in nk.compile(nk.load(path)).graph.history}
        rules = [rule.name for rule in RULES.values() if rule.family == "target" and rule.name in used]
        ours = Contender(open_nnkit, path, feeds)
        others = [Contender(open_nnkit, path, feeds, skip=[rule]) for rule in rules]
        race([ours, *others], rounds)
        cells = (f"`{rule}` {ratios(other, ours)[1]:.2f}" for rule, other in zip(rules, others, strict=True))
        print_row(name, ", ".join(cells))


def lengths(names):
    print_header("30 new lengths, `jit_after=2`", "nnkit s", "ORT s", "ratio")
    for name in (name for name in names if name in ("minilm", "piper")):
        path, calls = models.find(name), [models.feeds(name, length=length) for length in range(20, 80, 2)]
        first = models.feeds(name, length=9)
        contenders = (
            Contender(open_nnkit, path, first, jit_after=2),
            Contender(open_onnx_runtime, path, first),
        )
        ours, theirs = (sum(contender.ask(calls)[0]) for contender in contenders)
        race(contenders, 0)
        print_row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.1f}")


def system_facts(path):
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_name():
    facts = system_facts("/proc/cpuinfo")
    vectors = next((flag for flag in ("avx512f", "avx2") if flag in facts.get("flags", "").split()), "")
    return f"{facts.get('model name', os.uname().machine)}, {os.cpu_count()} cores, {vectors}"


def main():
    import jax
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--ablate", action="store_true", help="leave each target pass out in turn")
    parser.add_argument("--lengths", action="store_true", help="time calls whose length keeps changing")
    args = parser.parse_args()
    peak = matmul_peak()
    versions = f"JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}, NumPy {np.__version__}"
    print(f"{cpu_name()}; matmul peak {peak / 1e9:.0f} GFLOP/s; {versions}")
    with tempfile.TemporaryDirectory() as folder:
        for batch in args.batch:
            names = [name for name in args.names if batch == 1 or name != "piper"]
            compare(names, batch, args.rounds, Path(folder), peak)
    if args.ablate:
        ablate(args.names, args.rounds)
    if args.lengths:
        lengths(args.names)


if __name__ == "__main__":
    main()
