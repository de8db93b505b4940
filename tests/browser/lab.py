"""JupyterLab in Chromium, used as a person would. Both reach nothing but loopback."""

import contextlib
import json
import os
import re
import secrets
import subprocess
import sys

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import need_program
from tests.support.notebook import WAIT, until

_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    # Every cell stays in the page, however far it is scrolled. A blinking cursor costs CPU.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "codemirror-extension/plugin": {"defaultConfig": {"cursorBlinkRate": 0}},
}


@contextlib.contextmanager
def _server(folder, private):
    """Gives the address, with its token."""
    for name, values in _SETTINGS.items():
        path = private / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
    }
    token = secrets.token_hex()
    env = (
        os.environ | {name: str(private / last) for name, last in folders.items()} | {"JUPYTER_TOKEN": token}
    )
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]

    def address():
        assert server.poll() is None, "JupyterLab did not start"
        with contextlib.suppress(StopIteration, ValueError):
            return json.loads(next((private / "runtime").glob("jpserver-*.json")).read_text())["url"]

    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=env) as server:
        try:
            yield f"{until(address)}lab?token={token}"
        finally:
            server.terminate()


@contextlib.contextmanager
def open_lab(folder, private):
    program = need_program("chromium")
    expect.set_options(timeout=WAIT * 1000)
    with _server(folder, private) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1280, "height": 900}, reduced_motion="reduce")
        page.set_default_timeout(WAIT * 1000)
        try:
            page.goto(address)
            page.locator(".jp-Launcher").wait_for()
            yield Lab(page)
        finally:
            with contextlib.suppress(Exception):  # To look at after a failure.
                page.screenshot(path=private / "last.png", timeout=10_000)
            browser.close()


class Lab:
    def __init__(self, page):
        self.page = page
        self.panel = self.cells = None

    def command(self, name, **arguments):
        """What a menu's item does. It does not wait for the end."""
        script = "([name, values]) => { window.jupyterapp.commands.execute(name, values) }"
        self.page.evaluate(script, [name, arguments])

    def wait_for_kernel(self):
        """`panel` and `cells` are then those of the notebook in front."""
        script = """() => {
            const context = window.jupyterapp?.shell.currentWidget?.sessionContext;
            return context?.isReady && context.session?.kernel?.connectionStatus === 'connected';
        }"""
        self.page.wait_for_function(script, polling=100)
        self.panel = self.page.locator(f"[id='{self.page.evaluate('jupyterapp.shell.currentWidget.id')}']")
        self.cells = self.panel.locator(".jp-Cell")
        expect(self.cells.first).to_be_attached()

    def write(self, code):
        """Put `code` in a new cell at the end, which is returned."""
        count = self.cells.count()
        self.panel.locator(".jp-Notebook-footer").click()
        cell = self.cells.nth(count)
        cell.locator(".cm-content").fill(code)
        return cell

    def start(self, cell):
        """Run a cell, without waiting."""
        cell.locator(".cm-content").press("Control+Enter")
        return cell

    def finish(self, cell):
        """The cell's outputs, once it has ended."""
        expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]:"))
        return cell.locator(".jp-OutputArea").first

    def run(self, code):
        return self.finish(self.start(self.write(code)))

    def run_first(self, count):
        """Run the notebook's first cells in one go, and wait for the last."""
        script = """count => {
            const notebook = window.jupyterapp.shell.currentWidget.content;
            notebook.activeCellIndex = 0;
            notebook.extendContiguousSelectionTo(count - 1);
            return window.jupyterapp.commands.execute('notebook:run-cell');
        }"""
        self.page.evaluate(script, count)

    def restart_kernel(self):
        self.page.evaluate(
            "() => { window.restarted = window.jupyterapp.commands.execute('notebook:restart-kernel') }"
        )
        self.page.locator(".jp-Dialog-button.jp-mod-accept").click()
        self.page.evaluate("window.restarted")
        self.wait_for_kernel()

    def reload(self, name):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
        self.page.on("dialog", lambda dialog: dialog.accept())
        self.page.goto(f"{self.page.url.partition('/lab')[0]}/lab/tree/{name}?reset")
        self.wait_for_kernel()
