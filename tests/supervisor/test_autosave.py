"""Autosave, undo, and what a crash goes back to."""

import contextlib
import os
import signal
import time
import types

from fabric_kernel.config.target import Target
from fabric_kernel.providers import Machine
from fabric_kernel.supervisor import allowance
from fabric_kernel.testing.faults import SEGFAULT
from fabric_kernel.testing.kernels import NOWHERE, assert_nothing_is_left
from fabric_kernel.testing.machines import open_provider
from tests.support.engines import KERNEL_IMAGE, use_engine
from tests.support.lifecycle import autosaves, run_and_await_autosave, run_queued
from tests.support.notebook import Notebook, until


def test_undo_crashes_and_a_restart_go_back_only_to_the_last_autosave(folder):
    path = folder / "one.ipynb"
    with Notebook(folder, "subprocess", env={"JPY_SESSION_NAME": str(path)}) as notebook:
        first = run_and_await_autosave(notebook, "import os; rows = [1]", path)
        run_and_await_autosave(notebook, "rows.append(2); extra = 1", path)
        notebook.fabric("undo")
        assert notebook.value("rows, 'extra' in globals()") == "([1], False)"

        endless = "while True: __import__('time').sleep(0.01)"
        notebook.run(f"class Slow:\n    def __reduce__(self):\n        {endless}\nslow = Slow()")
        notebook.run("rows.append(3); del slow")
        assert "Undo can go back to the state after cell" in notebook.error("%fabric undo")
        notebook.fabric(f"undo --to {first}")

        for crash, cause in ((SEGFAULT, "SIGSEGV"), ("os._exit(3)", "exited with code 3")):
            saved = run_and_await_autosave(notebook, "rows.append('kept')", path)
            crashing, queued = run_queued(notebook, f"rows.clear()\n{crash}", "print('ran')")
            assert cause in crashing.error
            assert queued.reply["status"] == "aborted"
            after = notebook.run("rows.pop(), rows")
            assert after.value == "('kept', [1])" and f"after cell {saved} " in after.stderr

        notebook.run("rows.append('just before the restart')")
        run_and_await_autosave(notebook, "pass", path)
        notebook.restart()
        run_and_await_autosave(notebook, "other = 1", path)
        command = notebook.fabric("status")["previous_state"]["command"]
        assert command in notebook.run("%fabric status").shown
        notebook.run(command)
        assert notebook.value("rows") == "[1, 'just before the restart']"
    assert not autosaves(folder / "two.ipynb") and not autosaves(folder)


def test_a_save_gives_way_keeps_its_bound_and_comes_between_long_queued_cells(folder, tmp_path):
    with Notebook(folder, "subprocess", env={"FABRIC_AUTOSAVE_DISK": "3MB"}) as notebook:
        notebook.run(
            "import os, time\nclass Slow:\n    def __reduce__(self):\n"
            f"        open({str(tmp_path / 'saving')!r}, 'w').close(); time.sleep(3600)\nslow = Slow()"
        )
        until((tmp_path / "saving").exists)
        run_and_await_autosave(notebook, "del slow, Slow")

        for _ in range(5):
            run_and_await_autosave(notebook, "noise = os.urandom(1_000_000)")
        until(lambda: sum(summary.bytes > 1_000_000 for summary in autosaves(folder)) <= 3)
        notebook.run("noise = os.urandom(4_000_000)")
        until(lambda: "autosave_disk" in notebook.run("time.sleep(0.1)").stderr or _pause())
        notebook.run("del noise")
        newest = autosaves(folder)[0].id
        until(lambda: notebook.run("pass") and (_pause() or autosaves(folder)[0].id != newest))

        # The cell must be worth twenty of the last save, however long that took on a busy machine.
        began = time.monotonic()
        run_and_await_autosave(notebook, "pass")
        seconds = max(1.1, 20 * (time.monotonic() - began))
        run_queued(notebook, f"time.sleep({seconds}); trained = True", "os._exit(1)")
        assert notebook.value("trained") == "True"


def test_without_autosave_nothing_is_stored_and_the_user_is_told(folder):
    (folder / ".fabric").write_text("autosave: off\n")
    with Notebook(folder, "subprocess") as notebook:
        for code in ("import os; x = 1", "x = 2"):
            notebook.run(code)
            _pause()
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
        until(lambda: "autosave_home" in notebook.run("pass").stderr or _pause())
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


def _pause():
    """As a person does between cells, which is when autosave works."""
    time.sleep(0.3)


def test_an_undo_in_the_queue_finds_its_state_saved(folder):
    with Notebook(folder, "subprocess") as notebook:
        cells = ["pass", "x = 1", "x = 2", "x = 3", "x = 4", "%fabric undo", "%fabric undo", "x"]
        cells += ["x = 5\n%fabric undo", "x", "%fabric undo --to 2", "x"]
        outcomes = run_queued(notebook, *cells)
        assert [each.error for each in outcomes if each.error] == []
        assert [each.value for each in outcomes if each.value] == ["2", "2", "1"]


def test_a_program_that_never_pauses_can_undo_late_in_a_session(folder):
    with Notebook(folder, "subprocess") as notebook:
        for number in range(40):
            notebook.run(f"x = {number}")

        def undoes():  # On a busy machine a quick save may run out of time.
            cells = ("import time; time.sleep(0.25); x = 1", "x = 2", "%fabric undo")
            return [notebook.attempt(cell).error for cell in cells] == [None] * 3

        # After two slow saves no quick one is tried, until a save in a pause has been quick again.
        until(lambda: undoes() or _pause())
        assert notebook.value("x") == "1"


def test_the_allowance_serves_a_short_run_and_slows_a_long_one_by_a_few_percent(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(allowance, "time", clock)
    budget = allowance.Allowance()

    def is_saved(cell=0.007, save=0.005):
        clock.now += cell
        if remains := budget.remains():
            with budget.spending():
                clock.now += save
        return remains

    run = [is_saved() for _ in range(2000)]
    assert all(run[:10]) and any(run[-50:]) and clock.now < 1.03 * 2000 * 0.007
    assert is_saved(cell=3600, save=30) and is_saved(cell=1), "a long save leaves no long debt"


def test_the_sandbox_lets_go_of_split_cells_and_of_what_was_undone(folder, fabric_home):
    def megabytes_held():
        with contextlib.suppress(FileNotFoundError):
            return sum(pack.stat().st_size for pack in fabric_home.glob("**/private/chunks/*.pack")) // 10**6

    new = "noise = __import__('os').urandom(2_000_000)"
    with Notebook(folder, "subprocess") as notebook:
        for _ in range(3):
            run_and_await_autosave(notebook, f"{new}\n%fabric status\n{new}")
            run_and_await_autosave(notebook, new)
            notebook.fabric("undo")
        run_and_await_autosave(notebook, new)
        until(lambda: megabytes_held() == 4)  # The last two states.
