"""Real JupyterLab in real Chromium, on the loopback interface, for tests, benchmarks and screenshots."""

import ast
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = 90_000  # milliseconds; reached only when something is broken
ROOT = Path(__file__).parents[2]

_QUIET = (
    "--disable-background-networking --disable-component-update --disable-domain-reliability "
    "--disable-sync --no-pings --no-proxy-server"
)
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}
_PANEL = "window.jupyterapp.shell.currentWidget"

expect.set_options(timeout=PATIENCE)


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET.split())
        yield browser
        browser.close()


class Tab:
    """A page that may load only from `home`. It notes every other request, and every error."""

    def __init__(self, browser, home, **options):
        self.page = browser.new_context(**{"viewport": {"width": 1280, "height": 1000}, **options}).new_page()
        self.page.set_default_timeout(PATIENCE)
        self.errors, self.requests, self.expected = [], [], None
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.page.route(lambda url: not url.startswith((home, "data:", "blob:")), self._refuse)

    def take_complaints(self):
        """The requests, and the errors without the `expected` text, since this was last asked."""
        errors = [error for error in self.errors if not (self.expected and self.expected in error)]
        requests, self.errors, self.requests = self.requests, [], []
        return errors + requests

    def _refuse(self, route):
        self.requests.append(route.request.url)
        route.abort()


def open_file(browser, path, **options):
    tab = Tab(browser, path.as_uri(), **options)
    tab.page.goto(path.as_uri())
    return tab


class Lab:
    """A JupyterLab server with its own settings, which serves `folder`."""

    def __init__(self, folder):
        self.folder, self.token = Path(folder), secrets.token_hex(16)
        private = self.folder / ".jupyter"
        for name, settings in _SETTINGS.items():
            file = private / "lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings))
        homes = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"
        options = (
            f"--no-browser --allow-root --ip=127.0.0.1 --port=0 --IdentityProvider.token={self.token} "
            "--LabApp.expose_app_in_browser=True --LabApp.extension_manager=readonly "
            "--ServerApp.terminals_enabled=False --LanguageServerManager.autodetect=False"
        )
        with open(private / "log.txt", "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", *options.split()],
                cwd=self.folder,
                env={**os.environ, **dict.fromkeys(homes, str(private)), "PYTHONPATH": str(ROOT)},
                stdout=log,
                stderr=log,
            )
        self.url = self._wait_for_address(private)

    def _wait_for_address(self, private):
        deadline = time.monotonic() + PATIENCE / 1000
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(StopIteration, ValueError, OSError):  # not yet written, or not yet listening
                server = json.loads(next(private.glob("jpserver-*.json")).read_text())
                socket.create_connection(("127.0.0.1", server["port"])).close()
                return server["url"]
            time.sleep(0.1)
        self.process.kill()
        raise RuntimeError(f"JupyterLab did not start:\n{(private / 'log.txt').read_text()}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def open(self, browser, name, content=None, **options):
        """Open a notebook of the folder, after writing it if `content`, a notebook or its path, is given."""
        if content is not None:
            notebook = nbformat.read(content, 4) if isinstance(content, Path) else content
            nbformat.write(notebook, self.folder / name)
        tab = Notebook(browser, self.url, **options)
        tab.page.goto(f"{self.url}lab/workspaces/{secrets.token_hex(4)}/tree/{name}?token={self.token}")
        tab.page.wait_for_function(
            f"window.jupyterapp && {_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        tab.page.evaluate("window.jupyterapp.shell.collapseLeft()")
        return tab


def blank_notebook():
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata={"kernelspec": kernel})


class Notebook(Tab):
    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await window.jupyterapp.commands.execute(name, args) }",
            [name, arguments],
        )

    def run(self, *cells):
        """Replace the notebook's cells with these, and run them."""
        self.page.evaluate(
            f"""(cells) => {{
                const model = {_PANEL}.model.sharedModel, old = model.cells.length;
                model.insertCells(0, cells.map((source) => ({{ cell_type: "code", source }})));
                model.deleteCellRange(cells.length, cells.length + old);
            }}""",
            cells,
        )
        self.run_all()

    def run_all(self):
        self.command("notebook:run-all-cells")
        cells = self.page.evaluate(f"{_PANEL}.model.toJSON().cells")
        failures = [out for cell in cells for out in cell.get("outputs", ()) if out["output_type"] == "error"]
        assert not failures, "\n".join(failures[0]["traceback"])

    def ask(self, expression):
        """The value in the kernel of an expression, which must be made of literals."""
        answer = self.page.evaluate(
            f"""async (value) => {{
                const request = {{ code: "", silent: true, user_expressions: {{ value }} }};
                const reply = await {_PANEL}.sessionContext.session.kernel.requestExecute(request).done;
                return reply.content.user_expressions.value;
            }}""",
            expression,
        )
        assert answer["status"] == "ok", "\n".join(answer["traceback"])
        return ast.literal_eval(answer["data"]["text/plain"])

    def trust(self):
        self.page.evaluate(f"() => {{ for (const cell of {_PANEL}.model.cells) cell.trusted = true }}")

    def bench(self, index=0):
        return Bench(self.page.locator(".nk-workbench").nth(index))


class Bench:
    """The parts of one workbench on the page."""

    def __init__(self, root):
        self.root = root
        self.canvas, self.details = root.locator(".nk-canvas"), root.locator(".nk-details")
        self.panel = root.locator(".nk-panel:visible")
        self.status, self.below = root.locator(".nk-status"), root.locator(".nk-below")
        self.failure = root.locator(".nk-failure")
        self.legend, self.title = root.locator(".nk-legend"), root.locator(".nk-where")
        expect(self.canvas.locator(".nk-box").first).to_be_attached()

    def turn_to(self, title, until):
        """Open a panel, and wait for some text that it shows once it is ready."""
        self.root.locator(".lm-TabBar-tab", has_text=title).click()
        expect(self.panel).to_contain_text(until)
        self.settle()

    def settle(self):
        expect(self.status).to_contain_text("Ready")

    def press(self, text):
        self.panel.get_by_role("button", name=text, exact=True).click()

    def choose(self, description, choice):
        self.panel.get_by_label(description, exact=True).select_option(label=choice)

    def rule(self, name):
        return self.panel.get_by_label(name, exact=True)

    def type_size(self, name, size):
        readout = self.panel.locator(".widget-slider", has_text=name).locator(".widget-readout")
        readout.fill(str(size))
        readout.press("Enter")

    def find(self, name):
        find(self.root, name)
        expect(self.details).to_contain_text(name)
        self.settle()


def find(root, name):
    search = root.get_by_label("Find a node")
    search.fill(name)
    search.press("Enter")


def box(root, text):
    return root.locator(".nk-canvas .nk-box", has_text=text).first
