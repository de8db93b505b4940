"""The tour under the programs that run notebooks without a browser, and two clients on one kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pexpect
import pytest
from jupyter_client import BlockingKernelClient

from fabric_kernel import Sandbox
from tests.support.notebook import WAIT, Notebook, until

TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"
RUNNERS = {
    "papermill": ["papermill", "tour.ipynb", "ran.ipynb", "--no-progress-bar"],
    "jupyter execute": ["jupyter", "execute", "tour.ipynb", "--output", "ran"],
}


@pytest.fixture
def project(folder, monkeypatch, tmp_path):
    shutil.copy(TOUR, folder)
    monkeypatch.chdir(folder)
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    return folder


def assert_the_tour_ran(project, printed):
    assert "365 days" in printed and "Cells now run on" in printed and "Fabric:" not in printed
    assert (project / "output" / "quarters.csv").read_text().startswith("quarter,rentals\n1,")
    until(lambda: not Sandbox.list())


@pytest.mark.parametrize("runner", RUNNERS)
def test_the_tour_runs_unattended(project, runner):
    subprocess.run([sys.executable, "-m", *RUNNERS[runner]], check=True, stdin=subprocess.DEVNULL)
    ran = nbformat.read("ran.ipynb", as_version=4)
    nbformat.validate(ran)
    cells = [cell for cell in ran.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert "<progress" not in str(outputs)
    assert_the_tour_ran(project, str(outputs))


def test_the_tour_runs_in_a_terminal(project):
    arguments = ["-m", "jupyter_console", "--kernel=fabric", "--simple-prompt", "--no-confirm-exit"]
    arguments += ["--ZMQTerminalInteractiveShell.image_handler=None"]
    env = os.environ | {"TERM": "dumb"}
    with pexpect.spawn(
        sys.executable, arguments, env=env, encoding="utf-8", timeout=WAIT, echo=False
    ) as console:
        console.expect_exact("In [1]:")
        printed = ""
        cells = [cell.source for cell in nbformat.read(TOUR, as_version=4).cells if cell.cell_type == "code"]
        for number, source in enumerate(cells, 2):
            # This prompt takes one line at a time.
            console.sendline(f"exec({source!r})" if "\n" in source else source)
            console.expect_exact(f"In [{number}]:")
            printed += console.before

        console.sendline("print(input('Na' + 'me? ') * 2, flush=True); __import__('time').sleep(3600)")
        console.expect_exact("Name? ")
        console.sendline("ha")
        console.expect_exact("haha")
        console.sendintr()
        console.expect_exact("KeyboardInterrupt")
        console.expect_exact(f"In [{len(cells) + 2}]:")
        console.sendline("exit")
        console.expect(pexpect.EOF)
    assert_the_tour_ran(project, printed)


def test_two_clients_share_a_kernel(folder):
    with Notebook(folder, "subprocess") as first:
        second = BlockingKernelClient()
        second.load_connection_info(first.manager.get_connection_info())
        second.start_channels()
        try:
            second.wait_for_ready(WAIT)
            asking = second.execute("name = input()\n%fabric handoff --new")
            second.get_stdin_msg(timeout=WAIT)
            waiting = first.send("name")
            second.input("Ada")
            while (reply := second.get_shell_msg(timeout=WAIT))["msg_type"] == "kernel_info_reply":
                pass  # `wait_for_ready` asks again each second.
            assert reply["parent_header"]["msg_id"] == asking
            outcome = first.finish(waiting)
            assert (outcome.value, outcome.reply["execution_count"]) == ("'Ada'", 2)
            assert "Cells now run on" in first.finish(asking, channel=None).shown
            assert not first.client.stdin_channel.msg_ready() and not first.client.shell_channel.msg_ready()
        finally:
            second.stop_channels()
