"""Sandboxes that outlive their kernel because the user asked."""

import asyncio
import contextlib

import pytest

from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.errors import SandboxGoneError
from fabric_kernel.sandbox.lifetime.record import read_record
from fabric_kernel.snapshots import Store
from fabric_kernel.supervisor import moves
from fabric_kernel.testing.kernels import NOWHERE, assert_nothing_is_left
from tests.support import steps
from tests.support.lifecycle import assert_host_is_clean, gate
from tests.support.notebook import Notebook, until


def in_thread(code):
    body = "".join(f"    {line}\n" for line in code.splitlines())
    return f"import threading\ndef work():\n{body}threading.Thread(target=work).start()\n"


def test_a_busy_sandbox_runs_on_and_an_idle_one_is_paused(folder, e2b, tmp_path):
    done = tmp_path / "done"
    with Notebook(folder, "e2b") as first, Notebook(folder, "e2b") as second:
        work = f"{gate(tmp_path / 'go')}print('meanwhile', flush=True); open({str(done)!r}, 'w').close()"
        pid = first.value(in_thread(work) + "import os; os.getpid()")
        sandbox = first.fabric("detach 2h")["sandbox_id"]
        (machine,) = e2b.live
        assert machine.state == "running"
        first.process.kill()
        (tmp_path / "go").touch()
        until(done.exists)

        assert "meanwhile" in second.run(f"%fabric attach {sandbox}").stdout
        assert second.fabric("detach")["status"] == machine.state == "paused"
        assert f"%fabric attach {sandbox}" in second.error("1")
        second.fabric(f"attach {sandbox}")
        assert second.value("os.getpid()") == pid
    assert_nothing_is_left(sandbox)
    assert not e2b.live


@pytest.mark.parametrize("end", ["shutdown", "SIGKILL while offline"])
def test_keep_running_lets_the_cell_finish(folder, host, proxy, far_path, end):
    with Notebook(folder, NOWHERE) as notebook:
        sandbox = notebook.fabric(f"use {host.through(proxy).words} --keep-running 1h")["sandbox_id"]
        cell = notebook.send(
            f"print('begun', flush=True)\n{gate(far_path / 'go')}"
            "score = 0.9; print('trained'); _ = open('model.txt', 'w').write('weights')"
        )
        notebook.await_text(cell, "begun")
        if end != "shutdown":
            proxy.refuse()
            notebook.process.kill()
    until(lambda: read_record(sandbox).kept)
    proxy.mend()
    (far_path / "go").touch()
    until(lambda: f"end-of-{sandbox}" in [summary.name for summary in Store().list(folder)])
    assert (folder / "model.txt").read_text() == "weights"

    with Notebook(folder, NOWHERE) as notebook:
        assert "trained" in notebook.run(f"%fabric attach {sandbox}").stdout
        assert notebook.value("score") == "0.9"
    assert_nothing_is_left(sandbox)
    assert_host_is_clean(host)


def test_a_kept_sandbox_is_saved_and_ended_when_its_time_is_up(folder, host, fabric_home, far_path):
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("x = 1")
        source = notebook.fabric("status")["sandbox_id"]
        limited = notebook.fabric(f"handoff {host.words} --keep --ttl 1h")["sandbox_id"]
        assert read_record(source).kept
        notebook.run(in_thread(f"{gate(far_path / 'go')}print('unseen', flush=True); open('said', 'w')"))
        notebook.run("x = 2")
        assert notebook.fabric("detach 5h")["ends_in_seconds"] < 3600
        notebook.fabric(f"attach {source}")
        assert notebook.value("x") == "1"

        (far_path / "go").touch()
        until(lambda: list(host.home.rglob("said")))
        read_record(limited).update(until=1.0)
        until(lambda: not read_record(limited))
        assert (fabric_home / "logs" / f"{limited}.txt").read_text() == "unseen\n"
        assert (folder / "said").exists()
        notebook.fabric(f"restore end-of-{limited}")
        assert notebook.value("x") == "2"
    assert_nothing_is_left(source, limited)
    assert_host_is_clean(host)


async def test_files_wait_for_a_host_that_slept_past_the_stated_time(folder, host, monkeypatch):
    monkeypatch.setenv("FABRIC_LARGE_FILE", "10kB")
    supervisor = steps.new_supervisor(folder)
    await moves.use(supervisor, host.target)
    await steps.run(supervisor, "open('model.bin', 'wb').write(bytes(50_000))")
    with contextlib.suppress(SandboxGoneError):
        await supervisor.sandbox.call(agent_requests.end_after, seconds=0)
    while supervisor.sandbox:
        await asyncio.sleep(0.02)
    await supervisor.close()
    assert_nothing_is_left()
    assert (folder / "model.bin").read_bytes() == bytes(50_000)
    assert_host_is_clean(host)
