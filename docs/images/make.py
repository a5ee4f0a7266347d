"""Takes the screenshots of the README and the docs in real JupyterLab: python -m docs.images.make

It needs Chromium, and the model minilm, which `make models` fetches.
"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

import nnkit as nk
from tests.support import models
from tests.support.browser import Lab, blank_notebook, box, chromium

HERE = Path(__file__).parent


def shoot(notebook, element, name, height=None):
    notebook.page.mouse.move(0, 0)
    notebook.page.evaluate("document.activeElement.blur()")
    area = element.bounding_box()
    notebook.page.screenshot(path=HERE / name, clip=area | {"height": min(area["height"], height or 2000)})


def main():
    minilm = models.find("minilm") or sys.exit("The model minilm is absent. Run `make models` first.")
    nk.save(nk.optimize(nk.zoo.convnet()), HERE / "convnet.svg", color="flops")
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab, chromium() as browser:
        screen = {"viewport": {"width": 1340, "height": 1500}, "device_scale_factor": 1.5}
        notebook = lab.open(browser, "screenshots.ipynb", blank_notebook(), **screen)
        names = dict.fromkeys(models.feeds("minilm"), "batch, seq")
        notebook.run(f"import nnkit as nk\ng = nk.load({str(minilm)!r}, shapes={names})\ng.draw(height=620)")
        viewer = notebook.page.locator(".nk-viewer")
        box(viewer, "intermediate").click()
        shoot(notebook, viewer, "graph.png")

        notebook.run("nk.explore(g, height=560)")
        bench = notebook.bench()
        bench.type_size("seq", 600)
        expect(bench.panel).to_contain_text("Nearest legal sizes")
        bench.settle()
        shoot(notebook, bench.root, "shapes.png")

        notebook.run("nk.explore(nk.zoo.resnet(), sizes={'batch': 8}, height=560)")
        bench = notebook.bench()
        bench.turn_to("Passes", "The result")
        bench.press("‹ Earlier")
        expect(bench.panel).to_contain_text("Step")
        bench.find("stem/conv")
        shoot(notebook, bench.root, "passes.png")

        notebook.command("apputils:change-theme", theme="JupyterLab Dark")
        bench.turn_to("Backends", "on xla")
        bench.find("block1")
        bench.press("Pin")
        expect(bench.status).to_contain_text("pin=")
        bench.choose("show", "timeline")
        expect(bench.below).to_contain_text("One call")
        bench.root.get_by_title("Colour by").select_option("backend")
        expect(bench.legend).to_contain_text("numpy")
        bench.settle()
        shoot(notebook, bench.root, "backends.png", height=825)


if __name__ == "__main__":
    main()
