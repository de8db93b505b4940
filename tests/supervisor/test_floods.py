"""Endless output, pinned cores, full disks and garbage."""

import os
import sys
import tracemalloc

import pytest

from fabric_kernel.agent.kernel.output import Output
from fabric_kernel.testing.kernels import NOWHERE, assert_nothing_is_left
from tests.support.lifecycle import in_home, run_and_await_autosave
from tests.support.needs import need_program
from tests.support.notebook import WAIT, Notebook, until

MB = 1 << 20


def with_small_disk(folder):
    """A command after which `folder` is a file system of 12 MB."""
    return f"{need_program('bwrap')} --dev-bind / / --size {12 * MB} --tmpfs {folder}"


def test_floods_and_pinned_cores_can_be_interrupted_and_the_host_stays_small(folder, tmp_path):
    def interrupt(cell):
        notebook.manager.interrupt_kernel()
        outcome = notebook.finish(cell)
        assert outcome.reply["ename"] == "KeyboardInterrupt"
        return outcome

    with Notebook(folder, "subprocess") as notebook:
        notebook.run("import itertools, os, subprocess, time; x = 1")
        cell = notebook.send("for n in itertools.count(): print(n)")
        notebook.await_text(cell, "1000")
        lines = interrupt(cell).stdout.split()[:-1]
        assert lines == [str(n) for n in range(len(lines))]

        spin = "subprocess.Popen(['sh', '-c', 'while :; do :; done'])"
        cell = notebook.send(
            f"spinning = [{spin} for _ in range(2)]; print('begun', flush=True)\nwhile True: pass"
        )
        notebook.await_text(cell, "begun")
        interrupt(cell)
        assert notebook.value("[each.wait() for each in spinning]") == "[-2, -2]"

        # Nobody reads this, as when a browser tab hangs.
        before, flooded = notebook.process.memory_info().rss, tmp_path / "flooded"
        cell = notebook.send(
            "import comm; widget = comm.create_comm()\nfor n in itertools.count():\n"
            "    print('x' * 30_000, flush=True); widget.send({}, buffers=[bytes(100_000)])\n"
            f"    if n == 2500: input()\n    if n == 2550: open({str(flooded)!r}, 'w').close()"
        )
        # The question comes behind the output, so that has reached the host and does not wait in the sandbox.
        notebook.client.get_stdin_msg(timeout=WAIT)
        notebook.client.input("")
        until(flooded.exists)
        assert notebook.process.memory_info().rss - before < 150 * MB
        assert "left out" in interrupt(cell).stderr
        assert notebook.value("x") == "1"


def test_a_progress_bar_that_nobody_watches_waits_on_disk(tmp_path):
    output = Output(str(tmp_path))
    tracemalloc.start()
    try:
        for _ in range(400):
            output.add([b"iopub", b'{"msg_type": "comm_msg"}', b"{}", b"{}", bytes(100_000)])
        assert tracemalloc.get_traced_memory()[0] < 10 * MB
    finally:
        tracemalloc.stop()


def test_every_cell_gets_one_reply_wherever_an_interrupt_lands(folder):
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("import time; x = 1")
        for _ in range(30):
            cell = notebook.send("while True: time.sleep(0.001)")
            notebook.outputs(cell, lambda message: message["msg_type"] == "execute_input")
            notebook.manager.interrupt_kernel()
            assert notebook.finish(cell).reply["ename"] == "KeyboardInterrupt"
        # IPython reports an interrupt in a hook, and would go on to the cell.
        notebook.run(
            "def slow(cell):\n    if 'x = 2' in cell.raw_cell: print('begun', flush=True); time.sleep(3600)\n"
            "get_ipython().events.register('pre_run_cell', slow)"
        )
        notebook.await_text(cell := notebook.send("x = 2"), "begun")
        notebook.manager.interrupt_kernel()
        assert notebook.finish(cell).reply["ename"] == "KeyboardInterrupt"
        assert notebook.value("x") == "1"


def test_a_full_disk_on_the_host_fails_only_that_command(folder, fabric_home, tmp_path, host):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {with_small_disk(fabric_home)} {sys.executable} "$@"\n')
    python.chmod(0o755)
    with Notebook(folder, NOWHERE, python=python, env={"FABRIC_AUTOSAVE": "off"}) as notebook:
        sandbox = notebook.fabric(f"use {host.words}")["sandbox_id"]
        notebook.run("import os; x = 1")
        notebook.fabric("snapshot small")
        notebook.run("big = os.urandom(20_000_000)")
        for command in ("snapshot large", "handoff subprocess"):
            assert "full" in notebook.error(f"%fabric {command}")
            assert notebook.value("len(big)") == "20000000"
        assert [each["id"] for each in notebook.fabric("list")["sandboxes"]] == [sandbox]
        notebook.run("del big; x = 2")
        notebook.fabric("restore small")
        assert notebook.value("x") == "1"
    assert_nothing_is_left(sandbox)


def test_a_full_disk_in_the_sandbox_fails_only_that_command(folder, tmp_path):
    (home := tmp_path / "machine").mkdir()
    (tmp_path / "big.bin").write_bytes(os.urandom(20 * MB))
    # Later connections need only the agent's socket, which is outside this disk.
    words = f"command --exec '{with_small_disk(home)} {in_home(home)}'"
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("import os; x = 1; big = os.urandom(20_000_000)")
        assert "full" in notebook.error(f"%fabric handoff {words}")
        notebook.run("del big")
        sandbox = notebook.fabric(f"handoff {words}")["sandbox_id"]
        assert "full" in notebook.error(f"%fabric upload {tmp_path / 'big.bin'}")
        notebook.run("big = os.urandom(20_000_000)")
        assert "big" in notebook.fabric("snapshot large")["carried"]  # By way of the temporary folder.
        run_and_await_autosave(notebook, "del big; open('small.txt', 'w').write('fits')")
        assert notebook.value("x, os.listdir()") == "(1, ['small.txt'])"
    assert_nothing_is_left(sandbox)


@pytest.mark.parametrize(
    ("noise", "named"),
    [(b"\xff" * 64, "unknown kind"), (b"\x03" + bytes(20) + b"\xff" * 4, "over the limit")],
    ids=["garbage", "oversized"],
)
def test_a_bad_frame_ends_the_link_with_a_clear_error(folder, tmp_path, noise, named):
    os.mkfifo(tmp_path / "fifo")
    launcher = tmp_path / "launcher"
    launcher.write_text(
        f"#!/bin/sh\nif mkdir {tmp_path}/first 2>/dev/null; then cat {tmp_path}/fifo & fi\n"
        f'exec {in_home(tmp_path)} "$@"\n'
    )
    launcher.chmod(0o755)
    with Notebook(folder, NOWHERE) as notebook:
        sandbox = notebook.fabric(f"use command --exec {launcher}")["sandbox_id"]
        run_and_await_autosave(notebook, "import time; x = 1")
        cell = notebook.send("print('begun', flush=True); time.sleep(3600)")
        notebook.await_text(cell, "begun")
        (tmp_path / "fifo").write_bytes(noise)
        error = notebook.finish(cell).error
        assert "Fabric ended the link" in error and named in error and "%fabric restore" in error
        assert_nothing_is_left(sandbox)
