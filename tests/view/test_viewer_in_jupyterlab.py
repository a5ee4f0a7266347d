"""A picture in a notebook, whose single letters are commands that can destroy a cell."""

import nbformat
import pytest

pytest.importorskip("playwright", reason="The browser tests need playwright.")
pytest.importorskip("jupyterlab", reason="The browser tests need jupyterlab.")

from playwright.sync_api import expect

from tests.support.browser import Lab, blank_notebook, chromium, find_chromium
from tests.support.viewer import Viewer

pytestmark = pytest.mark.skipif(not find_chromium(), reason="The browser tests need chromium on the PATH.")

CELL = "import nnkit.ops\nfrom tests.support.pictures import residual\nresidual(12)"
COMMANDS = "ddmaxb"  # delete, make Markdown, insert above, cut, insert below


def test_keys_are_the_viewers_except_those_that_save_and_run(tmp_path):
    with Lab(tmp_path) as lab, chromium() as browser:
        notebook = lab.open(browser, "keys.ipynb", blank_notebook())
        notebook.run(CELL)
        page = notebook.page
        viewer, prompts = Viewer(page), page.locator(".jp-InputPrompt")

        viewer.click(viewer.search)
        viewer.type("sigmoid")
        viewer.click(viewer.hits.nth(3))
        viewer.expect_selected("layer.3/sigmoid")
        viewer.type(COMMANDS)
        expect(viewer.search).to_have_value(f"sigmoid{COMMANDS}")
        viewer.press("Tab")
        expect(viewer.root.get_by_title("Colour by")).to_be_focused()
        for target in (viewer.details.locator("a").first, viewer.details.locator("h4"), viewer.box("relu")):
            viewer.click(target)
            viewer.type(COMMANDS)
        for name in ("×", "‹ Back", "Fit"):
            viewer.push(name)
            viewer.type(COMMANDS)
        viewer.click(viewer.box("layer.3"))
        viewer.press("ArrowDown", "Enter")
        expect(viewer.where).to_contain_text("layer.4: 5 nodes")

        with page.expect_response(
            lambda response: response.request.method == "PUT" and "keys.ipynb" in response.url
        ):
            viewer.press("Control+s")
        cells = nbformat.read(tmp_path / "keys.ipynb", 4).cells
        assert [(cell.cell_type, cell.source) for cell in cells] == [("code", CELL)]
        viewer.press("Shift+Enter")
        expect(prompts).to_have_text(["[2]:", "[ ]:"])
        viewer.find("layer.1/neg")
        viewer.press("Shift+Enter")
        expect(prompts.first).to_have_text("[3]:")

        notebook.command("docmanager:save")
        page.reload()
        viewer.find("layer.9/relu")
        viewer.expect_selected("layer.9/relu")
        assert not notebook.take_complaints()
