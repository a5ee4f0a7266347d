"""The runtime's own figures: `python -m benchmarks.scheduling [heft] [memory] [calls]`."""

import argparse
import statistics
import time

import jax
import numpy as np

import nnkit as nk
from benchmarks.latency import print_header, print_row
from nnkit.runtime import PLANNERS
from nnkit.runtime.examples import generate
from tests.support import models
from tests.support.runtime import BACKENDS

MODELS = ("resnet50", "minilm")


def race(calls, rounds, repeats=1, pause=0.0):
    """Median seconds of each call. They take turns, with a pause for idle threads to stop spinning."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(pause)
            call()
            started = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - started) / repeats)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def heft():
    print_header(
        "model", *(f"{name} ms" for name in (*BACKENDS, "heft")), "over best", "predicted over measured"
    )
    for name in MODELS:
        graph, feeds = nk.load(models.find(name)), models.feeds(name)
        programs = {backend: nk.compile(graph, backend=[backend, "xla"]) for backend in BACKENDS}
        programs["heft"] = nk.compile(graph, backend=BACKENDS, scheduler="heft")
        times = race(
            {key: lambda p=p, feeds=feeds: p.run(feeds) for key, p in programs.items()}, 7, pause=0.1
        )
        best, predicted = min(map(times.get, BACKENDS)), programs["heft"].profile(feeds).predicted_seconds
        cells = (f"{seconds * 1e3:.1f}" for seconds in times.values())
        print_row(name, *cells, f"{times['heft'] / best:.2f}", f"{predicted / times['heft']:.2f}")


def memory():
    print_header("arena over lower bound", "lower bound MB", *PLANNERS)
    for name in MODELS:
        graph = nk.load(models.find(name))
        plans = [nk.compile(graph, backend="numpy", planner=planner).memory for planner in PLANNERS]
        print_row(
            name, f"{plans[0].lower_bound / 1e6:.1f}", *(f"{p.size / p.lower_bound:.2f}" for p in plans)
        )


def calls():
    print_header("traced function", "nnkit µs", "jax.jit µs", "difference µs")
    cases = {"tanh of 4 numbers": (jax.numpy.tanh, np.ones(4, np.float32))}
    for name in nk.zoo.__all__:
        model = getattr(nk.zoo, name)
        cases[name] = jax.tree_util.Partial(model.apply, model.init()), *generate(model()).values()
    for name, (function, x) in cases.items():
        program, jitted = nk.compile(nk.trace(lambda x, f=function: f(x), x)), jax.jit(function)
        contenders = {
            "ours": lambda p=program, x=x: p(x),
            "jit": lambda f=jitted, x=x: f(x).block_until_ready(),
        }
        ours, theirs = (seconds * 1e6 for seconds in race(contenders, 25, repeats=20).values())
        print_row(name, f"{ours:.0f}", f"{theirs:.0f}", f"{ours - theirs:+.0f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (heft, memory, calls)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for part in parser.parse_args().parts:
        parts[part]()
