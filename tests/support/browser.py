"""Real notebook servers in real Chromium, on loopback, for tests, benchmarks and screenshots."""

import ast
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = 90_000  # milliseconds; reached only when something is broken
PRESS, KEYSTROKE = 70, 15  # milliseconds that a hand holds a button down, and takes between keys
ROOT = Path(__file__).parents[2]
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True}
COLAB = Path(sys.prefix, "colab")  # Colab's versions of the kernel's packages, which `make test` puts there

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

    def bench(self, index=0):
        return Bench(self.page.locator(".nk-workbench").nth(index))

    def _refuse(self, route):
        self.requests.append(route.request.url)
        route.abort()


def open_file(browser, path, **options):
    tab = Tab(browser, path.as_uri(), **options)
    tab.page.goto(path.as_uri())
    return tab


class Server:
    """A process that serves `folder`, with its settings and its log in a hidden folder inside."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.private = self.folder / ".server"
        self.private.mkdir(exist_ok=True)

    def start(self, command, environment, find_port):
        with open(self.private / "log.txt", "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *command.split()],
                cwd=self.folder,
                env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + PATIENCE / 1000
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(StopIteration, ValueError, OSError):  # not yet written, or not yet listening
                port = find_port()
                socket.create_connection(("127.0.0.1", port)).close()
                return f"http://127.0.0.1:{port}/"
            time.sleep(0.1)
        self.process.kill()
        raise RuntimeError(f"{command.split()[0]} did not start:\n{(self.private / 'log.txt').read_text()}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()


class Marimo(Server):
    """marimo, running a notebook whose cells have these sources."""

    def __init__(self, folder, *cells):
        super().__init__(folder)
        functions = (f"@app.cell\ndef _():\n{textwrap.indent(cell, '    ')}\n    return" for cell in cells)
        (self.folder / "book.py").write_text("\n".join(["import marimo\napp = marimo.App()", *functions]))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        homes = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_STATE_HOME"), str(self.private))
        command = f"marimo run book.py --headless --no-token --host 127.0.0.1 --port {port}"
        self.url = self.start(command, {**homes, "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}, lambda: port)

    def open(self, browser, **options):
        tab = Tab(browser, self.url, **options)
        tab.page.goto(self.url)
        return tab


class Lab(Server):
    """JupyterLab and Notebook 7. The kernel's packages and the extensions in `libraries` come first."""

    def __init__(self, folder, libraries=None):
        super().__init__(folder)
        self.token = secrets.token_hex(16)
        for name, settings in _SETTINGS.items():
            file = self.private / "lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings))
        homes = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"
        environment = dict.fromkeys(homes, str(self.private))
        if libraries:
            environment["JUPYTER_PATH"] = self._add_kernel(libraries)
        command = (
            f"jupyterlab --no-browser --allow-root --ip=127.0.0.1 --port=0 "
            f"--IdentityProvider.token={self.token} "
            "--LabApp.expose_app_in_browser=True --JupyterNotebookApp.expose_app_in_browser=True "
            "--LabApp.extension_manager=readonly --ServerApp.terminals_enabled=False "
            "--LanguageServerManager.autodetect=False"
        )
        self.url = self.start(command, environment, self._port)

    def _add_kernel(self, libraries):
        kernel = {
            "argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
            "env": {"PYTHONPATH": os.pathsep.join(map(str, (libraries, ROOT)))},
            "display_name": "Python 3",
            "language": "python",
        }
        (self.private / "kernels/python3").mkdir(parents=True)
        (self.private / "kernels/python3/kernel.json").write_text(json.dumps(kernel))
        return os.pathsep.join(map(str, (self.private, libraries / "share/jupyter")))

    def _port(self):
        return json.loads(next(self.private.glob("jpserver-*.json")).read_text())["port"]

    def open(self, browser, name, content=None, app="lab", **options):
        """Open a notebook of the folder, after writing it if `content`, a notebook or its path, is given."""
        if content is not None:
            notebook = nbformat.read(content, 4) if isinstance(content, Path) else content
            nbformat.write(notebook, self.folder / name)
        tab = Notebook(browser, self.url, **options)
        place = {"lab": f"lab/workspaces/{secrets.token_hex(4)}/tree", "notebook": "notebooks"}[app]
        tab.page.goto(f"{self.url}{place}/{name}?token={self.token}")
        tab.wait_for_kernel()
        tab.page.evaluate("window.jupyterapp.shell.collapseLeft()")
        return tab


def blank_notebook():
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata={"kernelspec": kernel})


class Notebook(Tab):
    def wait_for_kernel(self):
        self.page.wait_for_function(
            f"window.jupyterapp && {_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def reload(self):
        self.page.reload()
        self.wait_for_kernel()

    def save(self):
        """Press Ctrl+S, wherever the focus is."""
        with self.page.expect_response(lambda sent: sent.request.method == "PUT" and ".ipynb" in sent.url):
            self.page.keyboard.press("Control+s")

    def sources(self):
        return self.page.evaluate(f"{_PANEL}.model.toJSON().cells.map((cell) => cell.source)")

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

    def execute(self, code):
        """Run code as a cell would, without adding one."""
        kernel = f"{_PANEL}.sessionContext.session.kernel"
        self.page.evaluate(f"async (code) => {{ await {kernel}.requestExecute({{ code }}).done }}", code)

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


class Bench:
    """The parts of one workbench on the page, worked with the mouse and the keys as a person would."""

    def __init__(self, root):
        self.root, self.keyboard = root, root.page.keyboard
        self.canvas, self.details = root.locator(".nk-main .nk-canvas"), root.locator(".nk-details")
        self.panel = root.locator(".nk-panel")
        self.status, self.below = root.locator(".nk-status"), root.locator(".nk-below")
        self.failure = root.locator(".nk-failure")
        self.legend, self.title = root.locator(".nk-legend"), root.locator(".nk-where")
        expect(self.canvas.locator(".nk-box").first).to_be_attached()

    def tab(self, title):
        return self.root.get_by_role("tab", name=title)

    def turn_to(self, title, until):
        """Open a panel, and wait for some text that it shows once it is ready."""
        click(self.tab(title))
        expect(self.panel).to_contain_text(until)
        self.settle()

    def settle(self):
        """Wait until the kernel has answered everything, and the notebook has its still."""
        expect(self.root).to_have_attribute("aria-busy", "false")

    def press(self, text):
        click(self.root.get_by_role("button", name=text, exact=True))

    def choose(self, label, choice):
        choose(self.root.get_by_label(label, exact=True), choice)

    def rule(self, name):
        return self.panel.get_by_label(name, exact=True)

    def type(self, label, text):
        type_into(self.panel.get_by_label(label, exact=True), str(text))

    def find(self, name):
        find(self.root, name)
        expect(self.details).to_contain_text(name)
        self.settle()


def click(target, **options):
    target.click(delay=PRESS, **options)


def type_into(field, text):
    """Replace a box's text, and press Enter."""
    click(field)
    field.page.keyboard.press("Control+a")
    field.page.keyboard.type(text, delay=KEYSTROKE)
    field.page.keyboard.press("Enter")


def choose(menu, choice):
    """Open a drop-down list, and go to a choice with the arrow keys."""
    expect(menu).to_contain_text(choice)
    place = menu.locator("option").all_inner_texts().index(choice)
    click(menu)
    for key in ("Home", *["ArrowDown"] * place, "Enter"):
        menu.page.keyboard.press(key, delay=KEYSTROKE)


def find(root, name):
    type_into(root.get_by_label("Find a node"), name)


def box(root, text):
    return root.locator(".nk-canvas .nk-box", has_text=text).first
