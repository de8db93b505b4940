"""Who changed a file in a shared folder, when an editor saves while a cell runs."""

import contextlib

import pytest

from fabric_kernel.agent.files.fanotify import Fanotify
from fabric_kernel.workspace import attribution
from tests.support.lifecycle import gate
from tests.support.needs import need_program
from tests.support.notebook import Notebook
from tests.workspace.conftest import Folder

EDITS = {"model.py": "2", "lib/data.csv": "2", "both.txt": "2", "new/n.bin": "2", "notes.txt": "2"}
PURE_CELL = """
import os, shutil, sqlite3
log.write('2'); log.flush()
shutil.rmtree('out'); os.makedirs('out/deep')
for name in ('both.txt', 'result.txt', 'lib/draft', 'out/deep/a.py'):
    with open(name, 'w') as file: file.write('2')
os.rename('lib/draft', 'lib/made.py')
sqlite3.connect('by-c.db').execute('create table t(x)')
print('written', flush=True)
"""


@pytest.fixture
def project(folder):
    try:
        with contextlib.closing(Fanotify(str(folder))) as fanotify:
            fanotify.watch([""])
    except OSError:
        pytest.skip("this system has no fanotify, and it can't be installed")
    return Folder(folder)


@pytest.mark.parametrize("target", ["subprocess", "bubblewrap"])
def test_a_restore_keeps_what_an_editor_saved_during_a_cell(project, target):
    if target == "bubblewrap":
        need_program("bwrap")
    names = ("model.py", "lib/data.csv", "both.txt", "result.txt", "echo.txt", "magic.py", "out/old")
    project.write(dict.fromkeys(names, "1"))
    with Notebook(project.path, target) as notebook:
        notebook.run("log = open('log.txt', 'w')\n%fabric snapshot s")
        before = project.read()
        cell = notebook.send(PURE_CELL + gate(project / "go.ipynb"))
        notebook.await_text(cell, "written")
        project.write(EDITS | {"go.ipynb": ""})
        assert notebook.finish(cell).error is None
        for code in ("open('out/later', 'w').close()", "!echo 2 > echo.txt", "%%writefile magic.py\n2"):
            notebook.run(code)
        notebook.run("%fabric exec touch by-exec.py")
        assert notebook.fabric("restore s")["files"]["kept"] == sorted(EDITS)
        assert project.read() == before | EDITS | {"go.ipynb": ""}

        # Neither a load nor an editor's hidden code leaves a cell open for later edits to fall into.
        project.write({"result.txt": "3"})
        notebook.run("1", silent=True)
        project.write({"echo.txt": "3"})
        assert {"result.txt", "echo.txt"} < set(notebook.fabric("restore s")["files"]["kept"])


@pytest.mark.parametrize(
    "testimony", [None, "[" * 2000, '{"paths": [[]], "complete": false}', "-> ."], ids=range(4)
)
async def test_with_no_witness_what_a_person_may_have_saved_is_kept(bench, monkeypatch, testimony):
    await bench.start(dict.fromkeys(("model.py", "config.yaml", "data.bin", "Makefile"), "1"), shared=True)
    async with bench.cell() as box:
        box.write({"metrics.json": "1", "quick.py": "1"})
    await bench.copy.sync()
    monkeypatch.setattr(attribution, "_MARGIN", -(10**9))  # All of a cell is its middle.
    edits = ("model.py", "new.py", "config.yaml", "Makefile", "labels.csv", "notes/new.md")
    outputs = ("data.bin", "metrics.json", "run/model.pt")
    async with bench.cell() as box:
        box.write(dict.fromkeys(edits + outputs, "22"))
        Folder(bench.machine / "private").write({"testimony": testimony} if testimony else {})
    await bench.copy.write_file("uploaded.py", "1")
    await bench.copy.sync()
    assert bench.workspace.written == {*outputs, "quick.py", "uploaded.py"}
