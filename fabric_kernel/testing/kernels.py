"""What a user does with a provider, through a real Fabric kernel."""

from __future__ import annotations

import dataclasses
import os
import shlex
import time
from pathlib import Path

import pytest

from fabric_kernel.config.options import target_words
from fabric_kernel.config.target import EnvVar, Target
from fabric_kernel.providers import Provider
from fabric_kernel.testing.faults import CUT_THE_LINK, SEGFAULT, leftovers, start_daemon
from fabric_kernel.testing.machines import MachineContract
from fabric_kernel.testing.notebook import WAIT, Notebook, until

OFF_THE_INDEX = {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
# A kernel starts no sandbox for this target until a cell needs one.
NOWHERE = "command"
_SECRET = "forwarded-'é\"-value"


def assert_nothing_is_left(*marks: str) -> None:
    """Waits for the watchdog. `marks` are sandboxes' ids, and words in the commands that they started."""
    deadline = time.monotonic() + WAIT / 2
    while left := leftovers(*marks):
        assert time.monotonic() < deadline, left
        time.sleep(0.1)


class KernelContract(MachineContract):
    @pytest.fixture
    def words(self, target: Target, monkeypatch: pytest.MonkeyPatch) -> str:
        """The target as a user types it. Only a live service may use a package index."""
        settings = {} if os.environ.get(f"FABRIC_{target.provider.upper()}_TEST") == "1" else OFF_THE_INDEX
        for name, value in {**settings, "CONTRACT_SECRET": _SECRET}.items():
            monkeypatch.setenv(name, value)
        env = (*target.env, EnvVar("CONTRACT_SECRET"), *(EnvVar(*each) for each in settings.items()))
        return shlex.join(target_words(dataclasses.replace(target, env=env)))

    @pytest.fixture
    def project(self, tmp_path: Path) -> Path:
        (tmp_path / "notebook").mkdir()
        return tmp_path / "notebook"

    async def test_a_notebook_moves_there_survives_faults_and_moves_back(
        self, provider: Provider, target: Target, words: str, project: Path
    ) -> None:
        (project / "given.txt").write_text("from the host")
        with Notebook(project, "subprocess") as notebook:
            notebook.run("numbers = [1, 2]\nopen('early.txt', 'w').write('before the move')")
            arrival = notebook.fabric(f"handoff {words}")
            assert (arrival["provider"], arrival["carried"]) == (target.provider, ["numbers"])
            _behaves_like_ipykernel(notebook)
            _shares_files_commands_and_variables(notebook)
            _goes_back_to_a_snapshot(notebook)
            _survives_a_crash(notebook)
            _survives_a_cut(notebook)

            notebook.run("numbers.append('there'); open('late.txt', 'w').write('before the way back')")
            back = notebook.fabric("handoff subprocess --trust")
            assert (
                notebook.value("numbers, open('late.txt').read()")
                == "([1, 2, 'there'], 'before the way back')"
            )
            assert [each["id"] for each in notebook.fabric("list")["sandboxes"]] == [back["sandbox_id"]]
        assert_nothing_is_left(arrival["sandbox_id"], back["sandbox_id"])
        assert not await provider.list()

    async def test_another_kernel_attaches_and_its_death_leaves_only_the_files(
        self, provider: Provider, words: str, project: Path
    ) -> None:
        mark = f"daemon-{os.urandom(6).hex()}"
        # A large file comes home only at the end.
        with Notebook(project, NOWHERE, env={"FABRIC_LARGE_FILE": "10kB"}) as notebook:
            status = notebook.fabric(f"use {words}")
            notebook.run(start_daemon(mark) + "unmovable = (n for n in range(9))")
            pid = notebook.value("os.getpid()")
            notebook.fabric("detach 10m")
            notebook.restart()
            assert notebook.fabric(f"attach {status['sandbox_id']}")["sandbox_id"] == status["sandbox_id"]
            assert notebook.value("os.getpid(), next(unmovable)") == f"({pid}, 0)"

            notebook.run("open('last.bin', 'wb').write(bytes(50_000))")
            notebook.process.kill()
            assert_nothing_is_left(status["sandbox_id"], mark)
        assert (project / "last.bin").read_bytes() == bytes(50_000)
        assert not await provider.list()


def _behaves_like_ipykernel(notebook: Notebook) -> None:
    cell = notebook.run(
        "import os, sys, time\nfrom IPython.display import HTML, display\n"
        "print('out 名'); print('err', file=sys.stderr); display(HTML('<b>rich</b>')); numbers"
    )
    assert (cell.stdout, cell.stderr, cell.value) == ("out 名\n", "err\n", "[1, 2]")
    assert [shown["data"]["text/html"] for shown in cell.of("display_data")] == ["<b>rich</b>"]

    asking = notebook.send("input('name? ')", allow_stdin=True)
    assert notebook.client.get_stdin_msg(timeout=WAIT)["content"]["prompt"] == "name? "
    notebook.client.input("Ada")
    assert notebook.finish(asking).value == "'Ada'"

    sleeping = notebook.send("print('asleep', flush=True)\nwhile True: time.sleep(0.01)")
    notebook.await_text(sleeping, "asleep")
    notebook.manager.interrupt_kernel()
    assert notebook.finish(sleeping).reply["ename"] == "KeyboardInterrupt"


def _shares_files_commands_and_variables(notebook: Notebook) -> None:
    assert notebook.value("os.environ['CONTRACT_SECRET']") == repr(_SECRET)
    assert "from the hostbefore the move" in notebook.run("%fabric exec cat given.txt early.txt").stdout
    (notebook.folder / "given.txt").write_text("edited")
    notebook.run("open('made.txt', 'w').write(open('given.txt').read().upper())")
    made = notebook.folder / "made.txt"
    until(lambda: made.exists() and made.read_text() == "EDITED")


def _goes_back_to_a_snapshot(notebook: Notebook) -> None:
    assert "numbers" in notebook.fabric("snapshot kept")["carried"]
    notebook.run("numbers.clear(); open('made.txt', 'w').write('spoilt')")
    notebook.fabric("restore kept")


def _survives_a_crash(notebook: Notebook) -> None:
    assert "SIGSEGV" in notebook.error(SEGFAULT)
    assert notebook.value("numbers, open('made.txt').read()") == "([1, 2], 'EDITED')"


def _survives_a_cut(notebook: Notebook) -> None:
    cell = notebook.run(
        f"{CUT_THE_LINK}\nfor line in range(400):\n    print(line, flush=True)\n"
        "    if line == 200: was_cut = cut_the_link() > 0 or not os.path.exists('/proc')\nwas_cut"
    )
    assert (cell.stdout.split(), cell.value) == ([str(line) for line in range(400)], "True")
