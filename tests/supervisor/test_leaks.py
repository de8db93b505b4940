"""However and whenever the host ends, the last files come home and nothing is left."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.supervisor import moves
from fabric_kernel.testing.faults import start_daemon
from fabric_kernel.testing.kernels import NOWHERE, assert_nothing_is_left
from tests.support import steps
from tests.support.lifecycle import assert_host_is_clean, in_home
from tests.support.notebook import Notebook, until


@pytest.fixture(autouse=True)
def files_wait_for_the_end(monkeypatch):
    monkeypatch.setenv("FABRIC_LARGE_FILE", "10kB")


def terminate_like_vs_code(notebook):
    for process in (*notebook.process.children(recursive=True), notebook.process):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


def kill_the_server(notebook):
    notebook.process.kill()  # The shell that stands in for it.


@pytest.mark.parametrize("end", [Notebook.restart, terminate_like_vs_code, kill_the_server])
def test_the_end_of_the_host_in_mid_cell(folder, host, tmp_path, end):
    python, mark = sys.executable, f"daemon-{os.urandom(6).hex()}"
    if end is kill_the_server:
        python = tmp_path / "server"
        python.write_text(f'#!/bin/sh\nJPY_PARENT_PID=$$ {sys.executable} "$@"; exit\n')
        python.chmod(0o755)
    # A command is a child of the host, so signals to all descendants cut its link.
    words = host.words if end is Notebook.restart else f"command --exec '{in_home(tmp_path)}'"
    with Notebook(folder, NOWHERE, python=python) as notebook:
        status = notebook.fabric(f"use {words}")
        cell = notebook.send(
            start_daemon(mark) + "open('last.bin', 'wb').write(bytes(50_000)); print('begun', flush=True)\n"
            "while True:\n    try: __import__('time').sleep(1)\n    except KeyboardInterrupt: pass"
        )
        notebook.await_text(cell, "begun")
        end(notebook)
        assert_nothing_is_left(status["sandbox_id"], mark)
    assert (folder / "last.bin").read_bytes() == bytes(50_000)
    assert os.path.exists(f"{status['sandbox_workspace']}/last.bin")


# Each step that is left out leaves the same things behind as the one that follows it.
@pytest.mark.parametrize(
    "step",
    [step for step in steps.STEPS if step not in ("save variables", "send variables", "last snapshot")],
)
def test_sigkill_at_each_step_of_a_handoff(folder, host, step, pytestconfig):
    died = subprocess.run(
        [sys.executable, "-m", steps.__name__, step, json.dumps(host.target.to_json())],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)},
    )
    assert died.returncode == -signal.SIGKILL
    assert_nothing_is_left(*(record.id for record in all_records()))
    assert_host_is_clean(host)
    assert (folder / "last.bin").read_bytes() == bytes(50_000)
    assert (folder / "exited").read_text() == "once"


@pytest.mark.parametrize("lost", [".", "data"])
def test_files_that_went_with_a_dead_agent_are_not_deleted_at_home(folder, host, lost):
    (folder / "data").mkdir()
    (folder / "data/given.csv").write_text("given")
    with Notebook(folder, NOWHERE) as notebook:
        status = notebook.fabric(f"use {host.words}")
        agent = psutil.Process(int(notebook.value("__import__('os').getppid()")))
        notebook.run("open('last.bin', 'wb').write(bytes(50_000))")
        notebook.process.suspend()
        agent.kill()
        until(lambda: not agent.is_running())
        shutil.rmtree(os.path.normpath(f"{status['sandbox_workspace']}/{lost}"))
        notebook.process.kill()
        assert_nothing_is_left(status["sandbox_id"])
    assert_host_is_clean(host)
    assert (folder / "data/given.csv").read_text() == "given"
    assert (folder / "last.bin").exists() == (lost == "data")


def test_a_local_sandbox_ends_though_its_record_was_deleted(folder, fabric_home):
    with Notebook(folder) as notebook:
        notebook.run("1")
        sandbox = notebook.fabric("status")["sandbox_id"]
        notebook.process.suspend()
        shutil.rmtree(fabric_home / "sandboxes")
        notebook.process.kill()
        assert_nothing_is_left(sandbox)


def test_sigkill_before_the_provider_has_said_which_machine_it_made(folder, e2b):
    with Notebook(folder, "e2b") as notebook:
        e2b.on_create = notebook.process.kill
        notebook.send("1")
        until(lambda: e2b.boxes)
        assert_nothing_is_left()
    assert len(e2b.boxes) == 1 and not e2b.live


async def test_an_interrupt_at_each_step_leaves_the_user_where_they_were(folder, host):
    supervisor, stayed = steps.new_supervisor(folder), []
    try:
        await moves.use(supervisor, Target("subprocess"))
        await steps.run(supervisor, "x = 41")
        for step in steps.STEPS:
            before = supervisor.sandbox
            handoff = asyncio.create_task(steps.hand_off(supervisor, host.target))
            steps.at_step(supervisor.session, step, handoff.cancel)
            await asyncio.wait([handoff])
            assert (supervisor.sandbox is before) == handoff.cancelled(), step
            stayed.append(handoff.cancelled())
            assert await steps.run(supervisor, "print(x + 1)") == "42\n"
            async with asyncio.timeout(60):
                while [record.id for record in all_records()] != [supervisor.sandbox.id]:
                    await asyncio.sleep(0.05)
    finally:
        await supervisor.close()
    # Once the old sandbox is being stopped the move is made, and is reported so.
    assert stayed == [step not in steps.ENDING_STEPS for step in steps.STEPS]
    assert_nothing_is_left()
    assert_host_is_clean(host)
