"""Making, moving, keeping and ending sandboxes."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from fabric_kernel import AsyncSandbox, FabricError, Sandbox
from fabric_kernel.errors import (
    ConflictError,
    DetachedError,
    NotFoundError,
    SandboxError,
    SandboxGoneError,
    TrustError,
    UsageError,
)
from fabric_kernel.testing.faults import leftovers
from tests.support.needs import need_program
from tests.support.notebook import until
from tests.support.sshd import Sshd


@pytest.fixture(autouse=True)
def nothing_is_left(fabric_home, folder, monkeypatch):
    monkeypatch.chdir(folder)
    yield
    until(lambda: not leftovers() and not list(fabric_home.glob("scratch/*")))


async def test_state_moves_by_snapshot_delegate_and_handoff(folder):
    need_program("bwrap")
    (folder / "host-only").touch()
    with Sshd() as host:
        async with AsyncSandbox.create("local") as box:
            await box.write_file("data.csv", b"x\n1\n")
            await box.run_code("x = 21")
            snapshot = await box.snapshot("first")
            assert (snapshot.files, snapshot.carried) == (["data.csv"], ["x"])

            with pytest.raises(TrustError):
                await box.handoff("subprocess")
            with pytest.raises(SandboxError, match="setup command"):
                await box.handoff("local", setup="false")
            async with await box.delegate("local") as twin:
                await twin.run_code("x += 1; open('data.csv', 'w').close()")
                assert (await twin.run_code("x")).text == "22"
            assert await box.read_file("data.csv") == b"x\n1\n"

            async with await box.handoff(host.words) as far:
                assert (box.status, far.status, far.moved.carried) == ("stopped", "running", ["x"])
                assert (await far.run_code("x, open('data.csv').read()")).text == r"(21, 'x\n1\n')"
                await far.exec("rm data.csv; touch later")
                await far.run_code("del x")
                await far.restore(snapshot.id)
                assert (await far.list_files(), (await far.run_code("x")).text) == (["data.csv"], "21")
        until(lambda: not host.processes())
    with Sandbox.create("subprocess") as here:  # Blocking, inside a running loop.
        with pytest.raises(TrustError):
            here.restore(snapshot)
        assert here.list_files() == []
        assert here.restore("first", trust=True).carried == ["x"]
    assert os.listdir(folder) == ["host-only"]


def test_a_chosen_workspace_is_synced_and_obeys_its_file(tmp_path):
    (project := tmp_path / "other").mkdir()
    (project / ".fabric").write_text("env: MODE=test\n")
    (project / "in").write_text("a")
    with Sshd() as host, Sandbox.create(host.words, workspace=project) as box:
        box.exec("(cat in; echo $MODE) >out")
    assert (project / "out").read_text() == "atest\n"


@pytest.mark.parametrize("remote", [False, True])
async def test_private_sandboxes_share_no_packages_and_a_stop_ends_their_calls(remote):
    layer = "import site; print(site.getsitepackages()[0])"
    with Sshd() as host:
        target = host.words if remote else "subprocess"
        boxes = await asyncio.gather(*(AsyncSandbox.create(target) for _ in range(2)))
        first, second = [(await box.exec(["python", "-c", layer])).stdout.strip() for box in boxes]
        assert first != second and os.path.isdir(first)
        began = asyncio.Semaphore(0)
        calls = asyncio.gather(
            boxes[0].run_code(
                "import time; print(flush=True); time.sleep(600)", on_stdout=lambda _: began.release()
            ),
            boxes[0].exec("echo; sleep 600", on_stdout=lambda _: began.release()),
            return_exceptions=True,
        )
        await asyncio.gather(began.acquire(), began.acquire())
        await asyncio.gather(*(box.stop() for box in boxes))
        cell, command = await calls
        assert isinstance(cell, SandboxGoneError)
        assert isinstance(command, FabricError) or command.exit_code == 137
        assert not os.path.exists(first)


async def test_names_resume_detach_and_stop():
    box = await asyncio.create_task(AsyncSandbox.create("subprocess", name="one"))
    with pytest.raises(ConflictError, match=box.id):
        await AsyncSandbox.create("subprocess --name one")
    with pytest.raises(NotFoundError):
        await AsyncSandbox.resume("two")
    assert await AsyncSandbox.resume("one") is box
    assert [(each.id, each.provider, each.status) for each in await AsyncSandbox.list()] == [
        (box.id, "subprocess", "running")
    ]
    await box.run_code("x = 1")
    async with box:
        await box.detach("10m")
    with pytest.raises(DetachedError):
        await box.exec("true")
    async with AsyncSandbox.resume(box.id) as again:
        assert (await again.run_code("x")).text == "1"
    await asyncio.gather(again.stop(), box.stop(), box.stop())
    with pytest.raises(SandboxGoneError, match="stopped"):
        await again.run_code("x")


async def test_a_create_that_is_refused_or_cancelled_leaves_nothing(folder, monkeypatch):
    for target, options in ("lokal", {}), ("subprocess", {"imgae": "x"}), ("subprocess", {"gpu": 1}), (3, {}):
        with pytest.raises(UsageError):
            await AsyncSandbox.create(target, **options)
    monkeypatch.setenv("HOME", str(folder))
    with pytest.raises(UsageError, match="home or root"):
        await AsyncSandbox.create("subprocess", workspace=folder)
    creating = asyncio.create_task(
        AsyncSandbox.create("subprocess", setup=f"touch {folder}/began; sleep 600")
    )
    await asyncio.to_thread(until, (folder / "began").exists)
    creating.cancel()
    await asyncio.wait([creating])
    assert await AsyncSandbox.list() == []


PROGRAM = """
import sys, threading
from fabric_kernel import Sandbox

def work():
    threading.main_thread().join()
    kept.run_code("x = 1")
    print(kept.id, owned.id, kept.snapshot().id, flush=True)
    sys.stdin.read()

kept, owned = Sandbox.create("subprocess", keep=True), Sandbox.create("subprocess")
threading.Thread(target=work).start()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_only_a_kept_sandbox_outlives_its_process(killed):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, **pipes) as program:
        kept, owned, _ = program.stdout.readline().split()
        with pytest.raises(ConflictError, match="in use"):
            Sandbox.resume(owned)
        if killed:
            program.send_signal(signal.SIGKILL)
        assert program.communicate()[1] == ""
    until(lambda: [each.id for each in Sandbox.list()] == [kept])
    with Sandbox.resume(kept) as box:
        assert box.run_code("x").text == "1"


def test_in_a_sandbox_the_classes_say_that_they_are_the_hosts():
    with Sshd() as host, Sandbox.create(host.words) as box:
        error = box.run_code("from fabric_kernel import Sandbox").error
    assert error.name == "ImportError" and "for the host" in error.value
