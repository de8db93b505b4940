"""Leases, hard limits and the idle stop, on a clock that the tests move."""

import asyncio
import contextlib
import dataclasses
import shutil

import pytest

from fabric_kernel.config.log import log_path
from fabric_kernel.config.target import Target
from fabric_kernel.errors import KernelDiedError, NotFoundError, SandboxGoneError
from fabric_kernel.link import Link
from fabric_kernel.providers.subprocess import SubprocessProvider
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import read_record
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.recorded import end_recorded
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.watchdog import Watchdog
from fabric_kernel.supervisor import moves
from fabric_kernel.testing.faults import SEGFAULT
from fabric_kernel.testing.kernels import assert_nothing_is_left
from tests.support import steps
from tests.support.clock import ManualClock
from tests.support.lifecycle import gate
from tests.support.standins.exe import ExeDev

HOUR = 3600
SUBPROCESS = Target("subprocess")


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
async def supervisor(folder, clock, monkeypatch):
    """Its local sandboxes count as billed."""
    monkeypatch.setattr(SubprocessProvider, "billed", True)
    supervisor = steps.new_supervisor(folder, clock)
    yield supervisor
    await supervisor.close()
    await asyncio.to_thread(assert_nothing_is_left)


async def test_a_lease_is_renewed_and_a_laptop_that_slept_loses_nothing(e2b, supervisor, clock, tmp_path):
    await moves.use(supervisor, Target("e2b"))
    await steps.run(supervisor, "live = iter(range(9))")
    renewals, known = e2b.calls["set_timeout"], supervisor.sandbox.deadline
    clock.advance(290)
    await clock.run_until(lambda: e2b.calls["set_timeout"] > renewals, step=0)

    e2b._on_each_box(lambda machine: machine.expire())
    assert await steps.run(supervisor, "print(next(live))") == "0\n"
    await clock.run_until(lambda: read_record(supervisor.sandbox.id).machine.deadline > known, step=0)

    clock.advance(supervisor.sandbox.deadline - clock.now() - 50)
    await clock.run_until(lambda: supervisor.frontend.said("paused for a moment"), step=0.01)
    cell = asyncio.create_task(
        steps.run(supervisor, f"print(flush=True)\n{gate(tmp_path / 'go')}print(next(live))")
    )
    await clock.run_until(lambda: supervisor.frontend.printed == "\n", step=1)
    e2b.expire()
    (tmp_path / "go").touch()
    assert (await cell).startswith("\n1\n") and not supervisor.frontend.said("--new")


async def test_a_large_state_starts_home_early_and_a_providers_limit_saves_the_running_cell(
    supervisor, clock, folder
):
    (folder / ".fabric").write_text("idle_stop: off\n")
    await moves.use(supervisor, SUBPROCESS)
    sandbox, session = supervisor.sandbox, supervisor.session
    sandbox._parts.record.machine.deadline = end = clock.now() + 24 * HOUR
    sandbox._parts.record.store_machine()
    await steps.run(supervisor, "import os, time; large = os.urandom(60_000_000)")
    await clock.run_until(lambda: supervisor.history.present.is_autosaved, step=0)
    cell = asyncio.create_task(steps.run(supervisor, "late = 7; print(flush=True); time.sleep(600)"))
    await clock.run_until(lambda: supervisor.frontend.printed, step=0)

    def saved(name):
        with contextlib.suppress(NotFoundError):
            return session.store.find(session.root, name).variables["carried"]

    # Sixteen minutes ahead: a slow line needs four for this state, and the warning comes at ten.
    clock.advance(end - 16 * 60 - clock.now())
    await clock.run_until(lambda: saved("before-limit"), step=0.01)
    assert "large" in saved("before-limit") and not cell.done()

    clock.advance(end - 55 - clock.now())
    await clock.run_until(cell.done, step=0.01)
    with pytest.raises(SandboxGoneError, match="reached its time limit"):
        await cell
    await clock.run_until(lambda: sandbox.phase is Phase.STOPPED, step=0)
    assert {"large", "late"} <= set(saved(f"end-of-{sandbox.id}"))


async def test_an_idle_stop_waits_for_work_and_warns_of_what_would_be_lost(supervisor, clock, tmp_path):
    said = supervisor.frontend.said
    await moves.use(supervisor, SUBPROCESS)
    sandbox = supervisor.sandbox
    await steps.run(
        supervisor,
        f"import socket, threading; x, line = 1, socket.socket()\ndef work():\n    {gate(tmp_path / 'go')}"
        "threading.Thread(target=work).start()",
    )
    await clock.run_until(lambda: said("work is running in the background"), step=60)
    later = clock.now() + 10 * HOUR
    await clock.run_until(lambda: clock.now() > later, step=HOUR / 4)
    assert sandbox.phase is Phase.LIVE and not said("can't carry")

    (tmp_path / "go").touch()
    await clock.run_until(lambda: said("can't carry line"), step=60)
    assert sandbox.phase is Phase.LIVE
    await clock.run_until(lambda: sandbox.phase is Phase.PARKED, step=60)
    assert await steps.run(supervisor, "print(x)") == "1\n" and said("could not be brought back: line")


async def test_an_idle_stop_after_a_crash_keeps_the_last_autosave(supervisor, clock):
    await moves.use(supervisor, SUBPROCESS)
    sandbox = supervisor.sandbox
    await steps.run(supervisor, "x = 1")
    await clock.run_until(lambda: supervisor.history.present.is_saved, step=0.1)
    with pytest.raises(KernelDiedError):
        await steps.run(supervisor, SEGFAULT)
    assert sandbox.phase is Phase.CRASHED
    await clock.run_until(lambda: sandbox.phase is Phase.PARKED, step=60)
    assert await steps.run(supervisor, "print(x)") == "1\n"


async def test_a_fault_in_one_idle_stop_is_logged_and_the_next_ends_the_bill(supervisor, clock, monkeypatch):
    await moves.use(supervisor, SUBPROCESS)
    sandbox = supervisor.sandbox
    monkeypatch.setattr(sandbox, "catalog", None)
    await clock.run_until(lambda: supervisor.frontend.said("keeps running"), step=60)
    assert "Traceback" in log_path().read_text()
    monkeypatch.delattr(sandbox, "catalog")
    await clock.run_until(lambda: sandbox.phase is Phase.PARKED, step=60)


async def test_a_warm_sandbox_is_not_stopped_while_a_daemon_works(supervisor, clock, tmp_path):
    async with supervisor.bursts.using(SUBPROCESS, python=False, new=False) as warm:
        waiting = f"(until [ -e {tmp_path}/go ]; do sleep 0.05; done) >/dev/null 2>&1 &"
        assert await warm.sandbox.run_command(["sh", "-c", waiting], print) == 0
    later = clock.now() + 10 * HOUR
    await clock.run_until(lambda: clock.now() > later, step=HOUR / 4)
    assert warm.sandbox.phase is Phase.LIVE
    (tmp_path / "go").touch()
    await clock.run_until(lambda: warm.sandbox.phase is Phase.PARKED, step=60)


async def test_a_ttl_warns_then_saves_and_ends_the_sandbox_even_in_mid_cell(supervisor, clock):
    await moves.use(supervisor, Target("subprocess", ttl=HOUR))
    sandbox = supervisor.sandbox
    cell = asyncio.create_task(
        steps.run(supervisor, "import time; x = 7; print(flush=True); time.sleep(600)")
    )
    await clock.run_until(lambda: supervisor.frontend.printed, step=0)
    await clock.run_until(cell.done, step=120)
    with pytest.raises(SandboxGoneError, match="reached its time limit"):
        await cell
    assert supervisor.frontend.said("can't be put off")
    await clock.run_until(lambda: sandbox.phase is Phase.STOPPED, step=0)
    saved = supervisor.session.store.find(supervisor.session.root, f"end-of-{sandbox.id}")
    assert "x" in saved.variables["carried"]


async def test_a_named_machine_is_deleted_on_request_even_if_its_project_is_gone(folder):
    with ExeDev() as service:
        session = HostSession(folder, Reporter())
        sandbox = await startup.create(session, dataclasses.replace(service.target, name="lab"))
        await sandbox.detach(600)
        shutil.rmtree(folder)
        await end_recorded(session, read_record(sandbox.id), Reason.STOP, delete_machine=True)
        assert not service.vms and not folder.exists()
        await asyncio.to_thread(assert_nothing_is_left)


async def test_the_watchdog_ends_a_sandbox_whose_answers_make_no_sense(folder, monkeypatch):
    async def nonsense(*_, **__):
        return None

    sandbox = await startup.create(HostSession(folder, Reporter()), SUBPROCESS)
    await sandbox.detach(600)
    read_record(sandbox.id).update(guard="this one", until=1.0)
    monkeypatch.setattr(Link, "call", nonsense)
    await Watchdog(read_record(sandbox.id), "this one").run()
    assert_nothing_is_left(sandbox.id)


async def test_a_fault_in_storing_one_autosave_spares_the_next(supervisor, clock, monkeypatch):
    await moves.use(supervisor, SUBPROCESS)
    monkeypatch.setattr(supervisor.sandbox, "fetch", None)
    await steps.run(supervisor, "x = 1")
    await clock.run_until(lambda: supervisor.frontend.said("could not be stored"), step=0.1)
    monkeypatch.delattr(supervisor.sandbox, "fetch")
    await steps.run(supervisor, "x = 2")
    await clock.run_until(lambda: supervisor.history.present.snapshot_id, step=0.1)
