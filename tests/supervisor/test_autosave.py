"""Autosave, undo, and what a crash goes back to."""

import os
import re
import signal

from fabric_kernel.config.target import Target
from fabric_kernel.providers import Machine
from fabric_kernel.snapshots import Store
from fabric_kernel.testing.faults import SEGFAULT
from fabric_kernel.testing.kernels import NOWHERE, assert_nothing_is_left
from fabric_kernel.testing.machines import open_provider
from tests.support.engines import KERNEL_IMAGE, use_engine
from tests.support.lifecycle import autosaves, run_and_await_autosave, run_queued
from tests.support.notebook import Notebook, until


def offered(text):
    """The first line that `text` gives the user to run."""
    return re.search(r"`(%fabric [^`]+)`", text)[1]


def until_told(notebook, words):
    until(lambda: words in notebook.run("pass").stderr)


def test_undo_crashes_and_a_restart_go_back_only_to_the_last_autosave(folder):
    path = folder / "one.ipynb"
    with Notebook(folder, "subprocess", env={"JPY_SESSION_NAME": str(path)}) as notebook:
        run_and_await_autosave(notebook, "import os; rows = [1]", path)
        run_and_await_autosave(notebook, "rows.append(2); extra = 1", path)
        notebook.fabric("undo")
        assert notebook.value("rows, 'extra' in globals()") == "([1], False)"

        for crash, cause in ((SEGFAULT, "SIGSEGV"), ("os._exit(3)", "exited with code 3")):
            saved = run_and_await_autosave(notebook, "rows.append('kept')", path)
            crashing, queued = run_queued(notebook, f"rows.clear()\n{crash}", "print('ran')")
            assert cause in crashing.error
            assert queued.reply["status"] == "aborted"
            after = notebook.run("rows.pop(), rows")
            assert after.value == "('kept', [1])" and f"after cell {saved} " in after.stderr

        for code in ("rows.append('just before the restart')", "rows.clear()", "%fabric undo"):
            notebook.run(code)
        notebook.restart()
        assert not notebook.run("other = 1").stderr
        command = notebook.fabric("status")["previous_state"]["command"]
        assert command in notebook.run("%fabric status").shown
        notebook.run(command)
        assert notebook.value("rows") == "[1, 'just before the restart']"
        assert re.search(r"before-restart.* one.ipynb +\d+ +\d{4}-", notebook.run("%fabric snapshots").shown)
    assert not autosaves(folder / "two.ipynb") and not autosaves(folder)


def test_a_restart_finds_the_state_of_a_renamed_notebook_however_large(folder):
    env = {"JPY_SESSION_NAME": str(folder / "draft.ipynb"), "FABRIC_AUTOSAVE_DISK": "1MB"}
    with Notebook(folder, "subprocess", env=env) as notebook:
        notebook.run("import os; noise = os.urandom(2_000_000)")
        until_told(notebook, "autosave_disk")
        notebook.manager.update_env(env={"JPY_SESSION_NAME": str(folder / "final.ipynb")})
        notebook.restart()
        notebook.fabric("restore before-restart")
        assert notebook.value("len(noise)") == "2000000"
    assert autosaves(folder / "final.ipynb") and not autosaves(folder / "draft.ipynb")


def test_a_large_state_stays_on_its_server_and_the_first_cell_offers_it(folder, host):
    with Notebook(folder, "subprocess", env={"FABRIC_AUTOSAVE_HOME": "1MB"}) as notebook:
        notebook.fabric(f"use {host.words}")
        notebook.run("import os; weights = os.urandom(8_000_000)")
        tail = notebook.value("weights[-8:]")
        notebook.restart()
        said = notebook.run("x = 1").stderr
        assert host.target.label in said and not notebook.run("x").stderr
        restored = notebook.fabric(offered(said).removeprefix("%fabric "))
        assert (restored["provider"], restored["bytes_sent"]) == ("ssh", 0)
        assert notebook.value("weights[-8:]") == tail
        assert sum(Store().usage().values()) < 1_000_000

        notebook.fabric("restore before-restart --on subprocess --trust")
        assert notebook.value("weights[-8:]") == tail


def test_undo_passes_looks_and_spares_what_it_cannot_save(folder):
    with Notebook(folder, "subprocess") as notebook:
        for code in ("numbers = (n for n in range(9)); rows = [1]", "rows.clear()", "rows", "n = 1", "n"):
            notebook.run(code)
        assert notebook.fabric("undo")["cell"] == 3
        assert notebook.fabric("undo")["cell"] == 1
        assert notebook.value("rows, next(numbers)") == "([1], 0)"

        notebook.fabric("snapshot early")
        notebook.run("late = (n for n in 'ab'); rows = [2]")
        way_back = offered(notebook.run("%fabric restore early").shown)
        assert notebook.value("rows, next(late), next(numbers)") == "([1], 'a', 1)"
        notebook.fabric("restore early")
        notebook.run(way_back)
        assert notebook.value("rows") == "[2]"

        notebook.run("last = (n for n in 'ab')")
        notebook.fabric("undo")
        assert notebook.value("'last' in globals()") == "False"


def test_what_does_not_come_back_is_named_and_kept(folder):
    brittle = (
        "import os\nclass Brittle:\n    def __reduce__(self): return os.stat, ('needed',)\n"
        "brittle = Brittle(); os.environ['SERVICE_TOKEN'] = 'made-up-4f9c2a7e51b8d063'"
    )
    with Notebook(folder, "subprocess") as notebook:
        notebook.run(
            "from threading import *\nThread(None, lambda: Event().wait(), 'waiter', daemon=True).start()"
        )
        assert "thread waiter" in notebook.run("%fabric snapshot").shown
        for move in ("%fabric handoff --new", "os._exit(1)"):
            notebook.run(brittle)
            outcome = notebook.attempt(move)
            said = outcome.shown + notebook.run("pass").stderr
            assert "SERVICE_TOKEN" in said
            (folder / "needed").touch()
            assert "brittle" in notebook.fabric(offered(said[said.index("did not load") :])[8:])["carried"]
            (folder / "needed").unlink()


def test_without_autosave_nothing_is_stored_and_the_user_is_told(folder):
    (folder / ".fabric").write_text("autosave: off\n")
    with Notebook(folder, "subprocess") as notebook:
        for code in ("import os; x = 1", "x = 2"):
            notebook.run(code)
        assert "autosave is off" in notebook.error("%fabric undo")
        assert "no variables" in notebook.error("os._exit(0)")
    assert not autosaves(folder)


def test_running_out_of_memory_is_named(folder, monkeypatch):
    use_engine("docker", monkeypatch)
    with Notebook(folder, NOWHERE) as notebook:
        notebook.fabric(f"use docker --image {KERNEL_IMAGE} --memory 250M")
        run_and_await_autosave(notebook, "x = 1")
        assert "ran out of memory" in notebook.error("hog = [b'x' * 10**7 for _ in range(100)]")
        assert notebook.value("x") == "1"


async def test_a_sandbox_that_is_gone_offers_the_command_that_restores_it(folder, e2b):
    def follow_advice(error, more=""):
        assert "is gone" in error and "--on" in error
        return notebook.fabric(error.split("`%fabric ")[1].split("`")[0] + more)["sandbox_id"]

    with Notebook(folder, "e2b", env={"FABRIC_AUTOSAVE_HOME": "1MB"}) as notebook:
        run_and_await_autosave(notebook, "import os, time; x = 1")
        notebook.run("x = 2; big = os.urandom(2_000_000)")
        until_told(notebook, "autosave_home")
        cell = notebook.send("print('begun', flush=True); time.sleep(3600)")
        notebook.await_text(cell, "begun")
        e2b.delete()
        error = notebook.finish(cell).error
        assert notebook.error("x") == error and not e2b.live
        local = follow_advice(error, " --on subprocess --trust")
        run_and_await_autosave(notebook, "x += 10")

        await open_provider(Target("subprocess"), folder).destroy(Machine(local))
        again = follow_advice(notebook.error("x"))
        assert notebook.value("x") == "11"

        os.kill(int(notebook.value("os.getppid()")), signal.SIGKILL)
        assert "is gone" in notebook.error("time.sleep(3600)")
    assert_nothing_is_left(local, again)


def test_an_undo_in_the_queue_finds_its_state_saved(folder):
    with Notebook(folder, "subprocess") as notebook:
        cells = ["pass", "x = 1", "x = 2", "x = 3", "x = 4", "%fabric undo", "%fabric undo", "x"]
        cells += ["x = 5\n%fabric undo", "x", "%fabric undo --to 2", "x"]
        outcomes = run_queued(notebook, *cells)
        assert [each.error for each in outcomes if each.error] == []
        assert [each.value for each in outcomes if each.value] == ["2", "2", "1"]


def test_a_cell_that_ends_in_a_command_is_saved_before_the_next_in_the_queue(folder):
    with Notebook(folder, "subprocess") as notebook:
        cells = [
            "x = ['old']\n%fabric help",
            "x = ['new']\n%fabric help",
            "x = ['oops']",
            "%fabric undo",
            "x",
        ]
        assert run_queued(notebook, *cells)[-1].value == "['new']"


def test_a_program_that_never_pauses_can_undo_late_in_a_session(folder):
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("rows = []")
        for number in range(40):
            notebook.run(f"rows.append({number})")
        notebook.fabric("undo")
        assert notebook.value("len(rows)") == "39"
