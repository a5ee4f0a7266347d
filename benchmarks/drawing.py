"""How long pictures take, how large they are, and how quickly they answer in a browser.

python -m benchmarks.drawing [--no-browser]

Each model is drawn in a fresh process, so the time includes importing `nnkit.view` and starting Graphviz.
In the browser, a time runs from the last input event to the frame after the page shows the answer.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import models

DRAW = """
import sys, time, nnkit as nk
graph = nk.load(sys.argv[1])
started = time.perf_counter()
html = graph._repr_mimebundle_()["text/html"]
print(len(graph.nodes), time.perf_counter() - started, len(html.encode()))
"""
SHOW = "import sys, nnkit.cli; sys.exit(nnkit.cli.main())"

# Resolves when the text of what `selector` finds has changed, and has been painted.
STOPWATCH = """(root, selector) => {
  const read = () => root.querySelector(selector).textContent;
  const before = read();
  let started;
  const start = () => (started = performance.now());
  const input = new AbortController();
  const options = { capture: true, signal: input.signal };
  for (const kind of ["pointerup", "keydown"]) addEventListener(kind, start, options);
  window.lap = new Promise((resolve) => {
    const observer = new MutationObserver(() => {
      if (read() === before) return;
      observer.disconnect();
      input.abort();
      requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - started)));
    });
    observer.observe(root, { childList: true, subtree: true, characterData: true });
  });
}"""

# For each model: the symbol to set, and a rule that changes the graph.
EXPLORED = {"minilm": ("sequence_length", "fuse_activation"), "resnet50": ("batch", "fuse_activation")}
ROUNDS = 6


def draw_each():
    print(f"{'model':12} {'nodes':>6} {'seconds':>8} {'kB':>6}")
    for name in filter(models.find, models.NAMES):
        command = [sys.executable, "-c", DRAW, models.find(name)]
        runs = [subprocess.check_output(command, text=True).split() for _ in range(3)]
        nodes, seconds, size = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
        print(f"{name:12} {nodes:6.0f} {seconds:8.2f} {size / 1000:6.0f}", flush=True)


def show_each():
    from tests.support.browser import chromium, open_file
    from tests.support.viewer import Viewer

    print(f"\n{'nnkit show':12} {'seconds':>8} {'kB':>6} {'median (worst) ms: click':>25} {'find':>10}")
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        for name in filter(models.find, models.NAMES):
            path, started = Path(folder, f"{name}.html"), time.perf_counter()
            subprocess.check_output([sys.executable, "-c", SHOW, "show", models.find(name), "-o", path])
            seconds = time.perf_counter() - started
            clicks, finds = map(spread, browse(Viewer(open_file(browser, path).page)))
            print(
                f"{name:12} {seconds:8.2f} {path.stat().st_size / 1000:6.0f} {clicks:>25} {finds:>10}",
                flush=True,
            )


def browse(viewer):
    def lap(act, *arguments):
        viewer.root.evaluate(STOPWATCH, ".nk-details")
        act(*arguments)
        return viewer.root.evaluate("window.lap")

    viewer.press("f")
    boxes = viewer.canvas.locator(".nk-group, .nk-node")
    clicks = [lap(boxes.nth(turn % 2).click) for turn in range(ROUNDS)]
    viewer.find("add")
    return clicks, [lap(viewer.press, "Enter") for _ in range(ROUNDS)]


def spread(times):
    return f"{statistics.median(times):.0f} ({max(times):.0f})"


def explore_each():
    from tests.support.browser import Lab, blank_notebook, chromium

    print(f"\n{'median (worst) ms':18} {'click':>12} {'size':>12} {'pass switch':>12}")
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab, chromium() as browser:
        notebook = lab.open(browser, "drawing.ipynb", blank_notebook())
        for name in filter(models.find, EXPLORED):
            notebook.run(f"import nnkit as nk\nnk.explore(nk.load({str(models.find(name))!r}))")
            laps = work(notebook.bench(), *EXPLORED[name])
            print(f"{name:18} {' '.join(spread(times).rjust(12) for times in laps)}", flush=True)


def work(bench, symbol, rule):
    def lap(selector, act, *arguments):
        bench.settle()
        bench.root.evaluate(STOPWATCH, selector)
        act(*arguments)
        return bench.root.evaluate("window.lap")

    bench.root.get_by_role("button", name="Fit").click()
    groups = bench.canvas.locator(".nk-group")
    clicks = [lap(".nk-details", groups.nth(turn % 2 + 2).click) for turn in range(ROUNDS)]
    sizes = [lap(".nk-canvas", bench.type, symbol, 2 + turn) for turn in range(ROUNDS)]
    bench.turn_to("Passes", "The result")
    switches = [lap(".nk-where", bench.rule(rule).click) for _ in range(ROUNDS)]
    return clicks, sizes, switches


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-browser", action="store_true", help="only draw")
    arguments = parser.parse_args()
    draw_each()
    if not arguments.no_browser:
        show_each()
        explore_each()
