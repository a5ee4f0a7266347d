"""nnkit beside its peers: `python -m benchmarks.latency [MODEL ...] [--batch 1 8] [--lengths] [--first]`.

Each contender runs with its defaults in a process of its own, and they take turns, so that a slow moment
of the machine hits all alike. "The peer" is the faster of OpenVINO and ONNX Runtime, which gets the better of
the file as exported and the file after onnxscript's optimiser. A model is a reference model's name, or any
ONNX file, with `--size` for its symbols.
"""

import argparse
import compileall
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from importlib.metadata import version
from pathlib import Path

from tests.support import models

MODELS = ("minilm", "resnet50", "distilgpt2", "mobilenet", "piper")
TURN_SECONDS = 0.15
PAUSE_SECONDS = 0.1  # for the threads of the last contender to stop spinning
_REPEATS = 3


def open_nnkit(path, **options):
    import nnkit as nk

    program = nk.compile(nk.load(path), **options)
    return lambda feeds: next(iter(program.run(feeds).values()))


def open_onnx_runtime(path):
    import onnxruntime

    onnxruntime.set_default_logger_severity(4)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def open_openvino(path):
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})  # not bfloat16
    request = model.create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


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
        _, self.result, self.memory = self.ask([feeds])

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


def simplified(path, folder):
    import onnx
    import onnxscript.optimizer

    if not (folder / path.name).exists():
        onnx.save(onnxscript.optimizer.optimize(onnx.load(path)), folder / path.name)
    return folder / path.name


def model_and_feeds(name, batch, sizes):
    import nnkit as nk
    from nnkit.runtime.examples import example_sizes, generate

    if name in models.NAMES:
        return models.find(name), models.feeds(name, batch=batch)
    graph = nk.load(name)
    known = {symbol: size for symbol, size in sizes.items() if symbol in graph.symbols}
    return Path(name), generate(graph, example_sizes(graph, known, batch))


def flops(path, feeds):
    """Of the optimised graph, with every conv counted by its definition."""
    import nnkit as nk
    from nnkit.ops import Arrays, run_graph
    from nnkit.shapes import evaluate

    graph, sizes = nk.optimize(nk.load(path)), {}
    run_graph(Arrays(), graph, [feeds[value.name] for value in graph.inputs], sizes)
    return evaluate(graph.summary().total.flops, sizes)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def compare(names, batch, folder, peak, args):
    titles = "nnkit ms", "ORT ms", "OpenVINO ms", "over the peer (quartiles)", "of peak", "peak MB"
    print_header(f"batch {batch}", *titles)
    medians = []
    for name in names:
        path, feeds = model_and_feeds(name, batch, args.sizes)
        ours = Contender(open_nnkit, path, feeds, backend=args.backend)
        runtimes = [Contender(open_onnx_runtime, file, feeds) for file in (path, simplified(path, folder))]
        openvino = Contender(open_openvino, path, feeds)
        race([ours, *runtimes, openvino], args.rounds)
        models.assert_matches(ours.result, runtimes[0].result, name)
        runtime = min(runtimes, key=lambda peer: peer.seconds)
        low, median, high = ratios(ours, min(runtime, openvino, key=lambda peer: peer.seconds))
        medians.append(median)
        print_row(
            Path(name).stem,
            *(f"{each.seconds * 1e3:.1f}" for each in (ours, runtime, openvino)),
            f"{median:.2f} ({low:.2f}–{high:.2f})",
            f"{flops(path, feeds) / ours.seconds / peak:.0%}",
            ours.memory // 10**6,
        )
    print_row("geometric mean", "", "", "", f"{statistics.geometric_mean(medians):.2f}", "", "")


def first_results(names):
    """From the start of Python to the first result. Nothing is cached between processes but bytecode."""
    compileall.compile_dir(Path(__file__).parents[1] / "nnkit", quiet=1)  # as an installer does
    print_header("first result", "native s", "XLA s", "ratio")
    for name in names:
        times = {"native": [], "xla": []}
        for backend in [*times] * _REPEATS:
            code = (
                "import os, nnkit as nk; from tests.support.models import feeds, find;"
                f"nk.compile(nk.load(find({name!r})), backend={backend!r}).run(feeds({name!r})); os._exit(0)"
            )
            started = time.perf_counter()
            subprocess.run([sys.executable, "-c", code], check=True)
            times[backend].append(time.perf_counter() - started)
        ours, xla = map(statistics.median, times.values())
        print_row(name, f"{ours:.1f}", f"{xla:.1f}", f"{ours / xla:.2f}")


def lengths(names, backend):
    """After one call at another length. Each repeat has fresh processes, so that every length is new."""
    print_header("30 new lengths", "nnkit s", "ORT s", "ratio")
    for name in (name for name in names if name in ("minilm", "piper")):
        path, calls = models.find(name), [models.feeds(name, length=length) for length in range(20, 80, 2)]
        first, totals = models.feeds(name, length=9), []
        for _ in range(_REPEATS):
            pair = (
                Contender(open_nnkit, path, first, backend=backend),
                Contender(open_onnx_runtime, path, first),
            )
            totals.append([])
            for contender in pair:
                time.sleep(PAUSE_SECONDS)
                totals[-1].append(sum(contender.ask(calls)[0]))
            race(pair, 0)
        ours, theirs = sorted(totals, key=lambda pair: pair[0] / pair[1])[_REPEATS // 2]
        print_row(name, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}")


def system_facts(path):
    pairs = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_name():
    facts = system_facts("/proc/cpuinfo")
    vectors = next((flag for flag in ("avx512f", "avx2") if flag in facts.get("flags", "").split()), "")
    return f"{facts.get('model name', os.uname().machine)}, {os.cpu_count()} cores, {vectors}"


def main():
    from nnkit.backends.native import Native

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 8])
    parser.add_argument("--size", action="append", default=[], metavar="SYMBOL=N")
    parser.add_argument("--backend", help="in place of the default")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--lengths", action="store_true", help="time calls whose length keeps changing")
    parser.add_argument("--first", action="store_true", help="time the first result in a fresh process")
    args = parser.parse_args()
    args.sizes = {name: int(size) for name, size in (pair.split("=") for pair in args.size)}
    roof = Native().roof()
    versions = ", ".join(f"{name} {version(name)}" for name in ("llvmlite", "onnxruntime", "openvino"))
    print(f"{cpu_name()}; {roof.flops / 1e9:.0f} GFLOP/s, {roof.bytes / 1e9:.0f} GB/s; {versions}")
    with tempfile.TemporaryDirectory() as folder:
        for batch in args.batch:
            names = [name for name in args.names if batch == 1 or name not in ("piper", "distilgpt2")]
            compare(names, batch, Path(folder), roof.flops, args)
    if args.lengths:
        lengths(args.names, args.backend)
    if args.first:
        first_results(args.names)


if __name__ == "__main__":
    main()
