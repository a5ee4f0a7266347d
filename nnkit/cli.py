"""The `nnkit` command: a thin shell around the public functions."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nnkit import api
from nnkit.errors import InputError, NNKitError
from nnkit.ir import Graph


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 1 if the model is at fault, 2 for wrong usage and 130 if interrupted."""
    args = _parser().parse_args(argv)
    try:
        with _progress(f"loading {args.model}"):
            graph = api.load(args.model, shapes=dict(args.shape), lower=args.lower)
        return int(args.run(graph, args) or 0)
    except NNKitError as error:
        print(f"nnkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def show(graph: Graph, args: argparse.Namespace) -> int:
    """Draw a model's own ops into an HTML, SVG or DOT file, and print its problems."""
    path = args.output or Path(Path(args.model).with_suffix(".html").name)
    if path.exists() and path.samefile(Path(args.model).expanduser()):
        raise InputError(f"{str(path)!r} is the model itself. Name another file for the picture with -o.")
    with _progress("drawing"):
        api.save(graph, path)
    print(path)
    return _report_problems(graph)


def summary(graph: Graph, args: argparse.Namespace) -> int:
    """List a model's inputs, outputs, constraints, costs and problems."""
    sections = {"Inputs": graph.inputs, "Outputs": graph.outputs, "Constraints": graph.constraints}
    for title, items in sections.items():
        print(f"{title}:", *(map(repr, items) if items else ["none"]), sep="\n  ")
    print(f"\n{graph.summary(args.depth).at(**dict(args.size))!r}")
    return _report_problems(graph)


def optimize(graph: Graph, args: argparse.Namespace) -> None:
    """Optimise a model, save it as .onnx or .nnk, and compare it with the original."""
    before = _figures(args.model, shapes=dict(args.shape))
    with _progress("optimising"):
        result = api.optimize(graph, passes=args.passes, skip=args.skip, verify=args.verify)
    with _progress(f"saving {args.output}"):
        api.save(result, args.output, **({"opset": args.opset} if args.opset else {}))
    after = _figures(args.output)
    names = [*sorted((before.keys() | after.keys()) - {"nodes", "bytes"}), "nodes", "bytes"]
    width = max(map(len, names))
    print(f"{'':{width}}  {'before':>13}  {'after':>13}")
    for name in names:
        print(f"{name:{width}}  {before[name]:13,}  {after[name]:13,}{'  *' * (after[name] < before[name])}")


def bench(graph: Graph, args: argparse.Namespace) -> None:
    """Time a model on generated inputs."""
    from nnkit.runtime.examples import generate

    feeds = generate(graph, dict(args.size))
    started = time.perf_counter()
    with _progress("compiling"):
        program = api.compile(graph, backend=args.backend, sizes=dict(args.size) or None)
        program.run(feeds)
    first, times = time.perf_counter() - started, []
    for run in range(args.runs):
        with _progress(f"run {run + 1} of {args.runs}"):
            started = time.perf_counter()
            program.run(feeds)
            times.append(1000 * (time.perf_counter() - started))
    print("Inputs:", ", ".join(f"{name} {list(array.shape)}" for name, array in feeds.items()))
    print(f"First result after {first:.2f} s")
    print(f"Median {statistics.median(times):.2f} ms, from {min(times):.2f} to {max(times):.2f}")


def _report_problems(graph: Graph) -> int:
    for problem in (*graph.problems, *graph.warnings):
        print(f"\n{problem.message}", file=sys.stderr)
    return 1 if graph.problems else 0


def _figures(path: str, shapes: dict[str, str] | None = None) -> Counter[str]:
    nodes = api.load(path, shapes=shapes, lower=False).nodes
    counts = Counter(node.op.removeprefix("onnx.") for node in nodes)
    return counts + Counter(nodes=len(nodes), bytes=Path(path).expanduser().stat().st_size)


@contextmanager
def _progress(text: str) -> Iterator[None]:
    """A line on a terminal that says what is going on, and is wiped when that is over."""
    shown = sys.stderr.isatty()
    print(f"{text}..." * shown, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print("\r\x1b[K" * shown, end="", file=sys.stderr, flush=True)


def shape(text: str) -> tuple[str, str]:
    name, dims = text.rsplit("=", 1)
    return name, dims


def size(text: str) -> tuple[str, int]:
    name, number = text.split("=")
    return name, int(number)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".html", ".svg", ".dot"):
        raise argparse.ArgumentTypeError(
            f"a picture's name ends with .html, .svg or .dot, and {text!r} does not"
        )
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nnkit", description="A neural-network compiler that you can see into."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    made = {}
    for run in (show, summary, optimize, bench):
        made[run] = command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run, lower=run is not show)
        command.add_argument("model", help="an .onnx, .onnxtxt, .tflite, .pb, .pbtxt or .nnk file")
        command.add_argument(
            "--shape",
            type=shape,
            action="append",
            default=[],
            metavar="INPUT=DIMS",
            help="such as x=batch,3,224,224",
        )
    for run in (summary, bench):
        made[run].add_argument(
            "--size", type=size, action="append", default=[], metavar="SYMBOL=N", help="such as batch=8"
        )
    made[show].add_argument("-o", "--output", type=picture, help="by default the model's name with .html")
    made[show].add_argument("--lower", action="store_true", help="draw the core ops instead")
    made[summary].add_argument("--depth", type=count, help="how many levels of scopes to list")
    made[optimize].add_argument("output")
    made[optimize].add_argument("--passes", nargs="+", metavar="NAME", help="presets, families or rules")
    made[optimize].add_argument("--skip", nargs="+", default=(), metavar="NAME", help="families or rules")
    made[optimize].add_argument("--opset", type=count, help="from 13 up; 20 by default")
    made[optimize].add_argument("--verify", action="store_true", help="run before and after, and compare")
    made[bench].add_argument("--backend", nargs="+", metavar="NAME", help="in order of preference")
    made[bench].add_argument("--runs", type=count, default=20)
    return parser
