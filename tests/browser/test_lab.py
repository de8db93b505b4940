"""A person's session in JupyterLab: everything works, and works again on another machine."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect

from tests.browser.lab import open_lab
from tests.support.lifecycle import gate
from tests.support.notebook import until
from tests.support.proxy import Proxy
from tests.support.sshd import Sshd

pytestmark = pytest.mark.timeout(900)
TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"
SLIDER = "from ipywidgets import interact\ninteract(lambda n: print('square', n * n), n=(0, 10));"
DOUBLE = "def double(x):\n    doubled = x * 2\n    return doubled"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copy(TOUR, folder)
    return folder


@pytest.fixture(scope="module")
def lab(project, tmp_path_factory, module_home):
    with open_lab(project, tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(autouse=True)
def fabric_home(module_home):
    """Other kernels and commands must find the shared kernel's sandboxes."""
    return module_home


def move_slider(cell, to):
    cell.locator(".widget-readout").fill(str(to))
    cell.locator(".widget-readout").press("Enter")
    cell.locator(".noUi-handle").press("ArrowRight")
    expect(cell).to_contain_text(f"square {(to + 1) ** 2}")


def run_the_tour(lab, length):
    lab.run_first(length)
    expect(lab.panel.locator(".jp-OutputArea-output", has_text="365 days")).to_be_visible()
    charts = lab.panel.locator(".jp-RenderedImage img")
    expect(charts).to_have_count(2)
    assert all(
        chart.evaluate("image => image.decode().then(() => image.width)") > 300 for chart in charts.all()
    )
    assert lab.panel.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []


def pick_completion(lab, cell, typed, choice):
    """False if JupyterLab closed the list first, as it does whenever the notebook scrolls."""
    editor = cell.locator(".cm-content")
    editor.press("Escape")
    editor.click()
    editor.fill(typed)
    editor.press("Tab")
    try:
        lab.page.locator(".jp-Completer-item:visible", has_text=choice).click(timeout=5000)
    except PlaywrightTimeout:
        return False
    return True


def answer_complete_and_interrupt(lab):
    cell = lab.start(lab.write("print('Hello', input('Name? '))"))
    cell.locator(".jp-Stdin-input").fill("Ada")
    cell.locator(".jp-Stdin-input").press("Enter")
    expect(lab.finish(cell)).to_contain_text("Hello Ada")

    cell = lab.write("%fabric snapsh")
    until(lambda: pick_completion(lab, cell, "%fabric snapsh", "snapshots"))
    expect(cell.locator(".cm-content")).to_have_text("%fabric snapshots")
    expect(lab.finish(lab.start(cell)).locator(".fabric-card")).to_contain_text("clean")

    cell = lab.start(lab.write("import time\nprint('asleep', flush=True); time.sleep(3600)"))
    expect(cell.locator(".jp-OutputArea")).to_contain_text("asleep")
    lab.panel.locator("[data-command='notebook:interrupt-kernel']").click()
    expect(lab.finish(cell)).to_contain_text("KeyboardInterrupt")
    lab.command("notebook:clear-cell-output")


def stop_in(lab, definition):
    cell = lab.start(lab.write("double(21)"))
    expect(definition.locator(".jp-DebuggerEditor-highlight")).to_contain_text("doubled = x * 2")
    expect(lab.page.locator(".jp-DebuggerVariables-body:visible")).to_contain_text(re.compile(r"x\W*21"))
    lab.command("debugger:continue")
    expect(lab.finish(cell)).to_contain_text("42")


def test_the_tour_and_all_else_before_and_after_a_handoff(lab):
    lab.command("docmanager:open", path=TOUR.name)
    lab.wait_for_kernel()
    length = lab.cells.count()
    run_the_tour(lab, length)
    move_slider(slider := lab.run(SLIDER), 2)
    answer_complete_and_interrupt(lab)
    lab.finish(lab.start(definition := lab.write(DOUBLE)))
    lab.panel.locator(".jp-DebuggerBugButton").click()
    definition.locator(".cm-breakpoint-gutter > .cm-gutterElement:visible").nth(1).click()
    expect(lab.page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)
    stop_in(lab, definition)

    with Sshd() as host:
        card = lab.run(f"lazy = (day for day in days)\n%fabric handoff {host.words}")
        expect(card).to_contain_text(re.compile("Cells now run on ssh.*Not carried.*lazy"))
        # The line of progress has gone, and has left no gap.
        assert card.locator(".fabric-card").bounding_box()["y"] - card.bounding_box()["y"] < 4

        move_slider(slider, 6)
        stop_in(lab, definition)
        lab.panel.locator(".jp-DebuggerBugButton").click()
        expect(lab.panel).not_to_have_attribute("data-jp-debugger", "true")
        run_the_tour(lab, length)
        move_slider(slider, 8)
        answer_complete_and_interrupt(lab)
        expect(lab.run("import os; os.getcwd()")).to_contain_text(str(host.home))

        lab.restart_kernel()
        expect(lab.run("'rentals' in dir()")).to_have_text(
            re.compile(r"Before the restart they ran on ssh://.*False$", re.DOTALL)
        )
        expect(lab.cells.last.locator(".jp-InputPrompt")).to_have_text("[1]:")
        until(lambda: not host.processes())


def test_a_new_notebook_survives_a_reload_in_mid_cell(lab, project):
    lab.command("launcher:create")
    lab.page.locator(".jp-LauncherCard[data-category=Notebook][title=Fabric]:visible").click()
    expect(lab.page.locator(".lm-TabBar-tab.jp-mod-current")).to_have_text("Untitled.ipynb")
    lab.wait_for_kernel()
    expect(lab.run(SLIDER)).to_contain_text("square 25")
    cell = lab.write(
        "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
        "for line in range(100): print('line', line)\nend = int(input('Answer? '))\n1 / 0"
    )
    expect(lab.start(cell).locator(".jp-OutputArea")).to_contain_text("waiting")
    lab.reload("Untitled.ipynb")
    expect(lab.cells.nth(1).locator(".widget-readout")).to_have_text("5")
    following = lab.start(lab.write("%fabric output"))
    expect(following.locator(".jp-OutputArea")).to_contain_text("waiting")
    (project / "go").touch()
    answer(lab, "Answer?", "42")
    lines = "".join(f"line {line}\n" for line in range(100))
    expect(lab.finish(following)).to_contain_text(re.compile(f"{lines}.*ZeroDivisionError", re.DOTALL))
    expect(lab.run("end")).to_contain_text("42")
    move_slider(lab.cells.nth(1), 3)


def new_notebook(lab):
    """Returns its name."""
    lab.page.evaluate(
        "jupyterapp.commands.execute('notebook:create-new', {kernelName: 'fabric'}).then(() => {})"
    )
    lab.wait_for_kernel()
    return lab.page.evaluate("jupyterapp.shell.currentWidget.context.path")


def answer(lab, prompt, text):
    """JupyterLab keeps an answered prompt on the page for a moment."""
    field = lab.panel.locator(".jp-Stdin", has_text=prompt).locator(".jp-Stdin-input")
    field.fill(text)
    field.press("Enter")


def test_the_page_and_the_sandbox_come_and_go(lab):
    with Sshd() as host, Proxy(host.port) as proxy:
        name, gates = new_notebook(lab), host.new_folder()
        used = lab.run(f"%fabric use {host.through(proxy).words} --json")
        sandbox = re.search(r'"sandbox_id": "(.*?)"', used.inner_text())[1]
        shown = lab.run(
            "from ipywidgets import interact, IntSlider\nslider = IntSlider(max=10)\n"
            "interact(lambda n: print('square', n * n), n=slider);"
        )
        move_slider(shown, 1)

        lab.run("%fabric detach")
        shown.locator(".noUi-handle").press("ArrowRight")
        lab.run(f"%fabric attach {sandbox}")
        expect(shown).to_contain_text("square 9")
        expect(shown.locator(".widget-readout")).to_have_text("3")
        expect(lab.run("slider.value")).to_contain_text("3")

        # The cell runs on to its prompt while nobody is attached, and asks again once somebody is.
        asking = lab.write(
            f"print('begun', flush=True)\n{gate(gates / 'ask')}first = input('First? ')\n"
            f"{gate(gates / 'again')}print('Hello', first, input('Last? '))"
        )
        expect(lab.start(asking).locator(".jp-OutputArea")).to_contain_text("begun")
        subprocess.run([sys.executable, "-m", "fabric_kernel", "detach", "--id", sandbox], check=True)
        expect(lab.finish(asking)).to_contain_text("detached")
        (gates / "ask").touch()
        attached = lab.run(f"%fabric attach {sandbox}")
        answer(lab, "First?", "Ada")
        expect(attached).to_contain_text("First?  Ada")
        (gates / "again").touch()
        answer(lab, "Last?", "Lovelace")
        expect(attached).to_contain_text("Hello Ada Lovelace")

        lab.run("%fabric detach")
        lab.restart_kernel()
        lab.run(f"%fabric attach {sandbox}")
        expect(lab.run("slider").locator(".widget-readout")).to_have_text("3")

        proxy.refuse()
        until(lambda: "reconnecting" in lab.run("%fabric status").inner_text())
        lab.reload(name)
        expect(lab.panel.locator(".widget-readout")).to_have_text(["3", "3"])
        proxy.mend()
        move_slider(lab.cells.nth(2), 6)

        proxy.refuse()
        expect(lab.run("%fabric stop").locator(".fabric-card")).to_contain_text("still runs")
        assert host.processes()
        proxy.mend()
        until(lambda: not host.processes())
