"""Leases, the provider's hard limit and the idle stop, against E2B's stand-in."""

import asyncio
import dataclasses
import shutil
import time

from fabric_kernel.config.target import Target
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime import claim
from fabric_kernel.sandbox.lifetime.ending import detach, discard_machine
from fabric_kernel.sandbox.lifetime.record import read_record
from fabric_kernel.sandbox.lifetime.release import stop_recorded
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.watchdog import Watchdog
from fabric_kernel.testing.faults import SEGFAULT
from fabric_kernel.testing.kernels import assert_nothing_is_left
from tests.support.lifecycle import gate
from tests.support.notebook import Notebook, until
from tests.support.standins.exe import ExeDev


def test_a_lease_is_renewed_and_a_laptop_that_slept_loses_nothing(folder, e2b, tmp_path):
    with Notebook(folder, "e2b", env={"FABRIC_LEASE": "6s"}) as notebook:
        status = notebook.fabric("use e2b")
        cell = notebook.send(f"live = iter(range(9)); print('before')\n{gate(tmp_path / 'go')}print('after')")
        notebook.await_text(cell, "before")
        (sandbox,), renewals = e2b.live, e2b.calls["set_timeout"]
        until(lambda: e2b.calls["set_timeout"] > renewals + 2)

        # It sleeps past the lease, and past the limit of the run that it knew of.
        record = read_record(status["sandbox_id"])
        notebook.process.suspend()
        until(lambda: sandbox.state == "paused")
        known = record.machine.deadline
        (tmp_path / "go").touch()
        notebook.process.resume()
        assert notebook.finish(cell).stdout == "before\nafter\n"
        assert notebook.value("next(live)") == "0"
        until(lambda: read_record(record.id).machine.deadline > known)

        sandbox.started -= 3600 - 50
        cell = notebook.send("pass")
        notebook.finish(cell)
        e2b.cut_streams()
        notebook.await_text(cell, "can't be put off")
        notebook.await_text(cell, "before-limit")
    assert_nothing_is_left(record.id)


async def test_a_lease_is_renewed_at_once_after_the_clock_has_jumped(folder, e2b, monkeypatch):
    async with startup.new_machine(HostSession(folder, Reporter()), Target("e2b")) as held:
        renewals, real = e2b.calls["set_timeout"], time.time
        monkeypatch.setattr(claim.time, "time", lambda: real() + 290)
        async with asyncio.timeout(50):  # Half of what the loop's own clock would wait.
            while e2b.calls["set_timeout"] == renewals:
                await asyncio.sleep(0.05)
        await discard_machine(held)


def test_an_idle_sandbox_is_stopped_but_first_warns_of_what_would_be_lost(folder, e2b):
    def idle_after(code):
        cell = notebook.send(code)
        assert not notebook.finish(cell).error
        return cell

    with Notebook(folder, "e2b", env={"FABRIC_IDLE_STOP": "4s"}) as notebook:
        cell = idle_after("import socket, subprocess; x = 1; open('note', 'w').write('kept')")
        notebook.await_text(cell, "was saved and stopped")
        until(lambda: not e2b.live)

        cell = idle_after(
            "assert (x, open('note').read()) == (1, 'kept'); subprocess.Popen(['sleep', '900']);"
        )
        notebook.await_text(cell, "work is running in the background")
        assert e2b.live

        cell = idle_after(
            "import psutil\nfor p in psutil.Process().children(): p.kill(); p.wait()\n"
            "p, line = None, socket.socket()"
        )
        notebook.await_text(cell, "can't carry line")
        notebook.await_text(cell, "was saved and stopped")
        until(lambda: not e2b.live)
        assert len(e2b.boxes) == 2
    assert_nothing_is_left()


def test_an_idle_stop_after_a_crash_warns_of_the_autosave_that_it_would_lose(folder, e2b):
    with Notebook(folder, "e2b", env={"FABRIC_IDLE_STOP": "4s", "FABRIC_AUTOSAVE_HOME": "1kB"}) as notebook:
        notebook.send("import os, time; data = os.urandom(50_000); time.sleep(1.5)")
        notebook.await_text(notebook.send(SEGFAULT), "only the sandbox has the last autosave")
        assert notebook.value("len(data)") == "50000"
    assert_nothing_is_left()


async def test_a_named_machine_is_deleted_on_request_even_if_its_project_is_gone(folder):
    with ExeDev() as service:
        session = HostSession(folder, Reporter())
        sandbox = await startup.create(session, dataclasses.replace(service.target, name="lab"))
        await detach(sandbox, 600)
        shutil.rmtree(folder)
        await stop_recorded(session, read_record(sandbox.id), even_persistent=True)
        assert not service.vms and not folder.exists()
        await asyncio.to_thread(assert_nothing_is_left)


async def test_the_watchdog_ends_a_sandbox_whose_answers_make_no_sense(folder, monkeypatch):
    async def nonsense(*_, **__):
        return None

    sandbox = await startup.create(HostSession(folder, Reporter()), Target("subprocess"))
    await detach(sandbox, 600)
    sandbox.record.update(guard="this one", until=1.0)
    monkeypatch.setattr(Link, "call", nonsense)
    await Watchdog(read_record(sandbox.id), "this one").run()
    assert_nothing_is_left(sandbox.id)
