import asyncio
import dataclasses
import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from fabric_kernel.common.files import tracker
from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.config.target import DataLink
from fabric_kernel.errors import ConfigError, NotFoundError, TransferError
from fabric_kernel.link import Destination, Link
from fabric_kernel.testing.machines import new_request, open_provider
from tests.support.proxy import Proxy
from tests.support.pythons import need_python
from tests.support.sshd import Sshd

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nabc\n"


@pytest.fixture(params=["inotify", "scan"])
def watcher(request, monkeypatch):
    def unavailable(*_, **__):
        raise OSError

    if request.param == "scan":
        monkeypatch.setattr(tracker, "Inotify", unavailable)


async def test_the_sandbox_gets_what_belongs_and_nothing_else(bench):
    belongs = {
        "a.csv": "1",
        "src/名 前's.py": "x",
        "empty/": "",
        "latest": "-> src",
        "run.sh": "#",
        "none": "",
    }
    private = [".git/config", ".env", ".env.local", "id_rsa", "tls.pem", "n.ipynb", "node_modules/x/i.js"]
    private += ["env/pyvenv.cfg", "env/bin/python", "src/__pycache__/m.pyc", "big/raw.bin"]
    bench.outside.write({"secret": "s"})
    bench.host.write(belongs | dict.fromkeys(private, "no") | {"deploy": KEY, "out": "-> ../outside"})
    bench.host.write(
        {".fabricignore": "big/\n", ".gitignore": "*.csv", "whole": f"-> {bench.host / 'a.csv'}"}
    )
    (bench.host / "run.sh").chmod(0o751)
    os.mkfifo(bench.host / "pipe")
    await bench.start(python=need_python("3.10"))
    assert bench.box.read() == belongs | {".gitignore": "*.csv", "whole": "-> a.csv"}
    assert (bench.box / "run.sh").stat().st_mode & 0o777 == 0o751
    assert bench.user.said("out", "leads outside") == bench.user.said("`!deploy`", "`!.env`") == 1
    report = await bench.copy.sync()
    assert (report.sent, report.received, report.bytes) == ([], [], 0)
    assert json.dumps(dataclasses.asdict(report))
    assert len(bench.user.notices) == 2


@pytest.mark.parametrize("shared", [False, True])
async def test_a_module_edited_an_instant_before_is_current(bench, watcher, shared):
    await bench.start({"m.py": "x = 0"}, shared=shared)
    for value in range(1, 4):
        bench.host.write({"m.py": f"x = {value}"})
        os.utime(bench.host / "m.py", (1e9, 1e9))
        async with bench.cell() as box:
            command = [sys.executable, "-ESc", "import m; print(m.x)"]
            assert int(subprocess.check_output(command, cwd=box.path)) == value


@pytest.mark.parametrize("shared", [False, True])
async def test_a_cell_with_no_edits_costs_no_suspension_and_no_answer(bench, shared):
    await bench.start({"a": "1"}, shared=shared)
    await bench.copy.sync()
    await bench.copy.list_files(".")  # All that the link had under way has been answered by then.
    bench.host.write({"notebook.ipynb": "saved again"})
    await asyncio.sleep(0)
    sent, received = bench.link.bytes_sent, bench.link.bytes_received
    with pytest.raises(StopIteration):
        bench.copy.before_cell().send(None)
    bench.copy.after_cell()
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert bench.link.bytes_sent < sent + 100 and bench.link.bytes_received == received


async def test_results_come_home_by_themselves_and_what_they_replace_can_be_had_back(bench):
    kept = {
        ".fabricignore": "data/\n.venv/\n!*.ipynb\n!.git",
        "data/raw": "r",
        "n.ipynb": "mine",
        ".git/HEAD": "h",
    }
    await bench.start(kept | {"old.txt": "old", "gone/a": "a", "data/out": "last run"})
    never = [".git/hooks/pre-commit", "sub/.GIT/config", ".fabric", ".fabricignore", ".env", "n.ipynb"]
    never += [".venv/x", "e/pyvenv.cfg", "e/lib/y", "data/__pycache__/z.pyc"]
    results = {"old.txt": "new", "data/out": "o", "plots/deep/p.png": "p", "l": "-> old.txt", "sub/k": ""}
    await bench.copy.before_cell()
    await bench.copy.list_files()
    bench.box.write(dict.fromkeys(never, "bad") | results | {"etc": "-> /etc"})
    shutil.rmtree(bench.box / "gone")
    await bench.until(lambda: bench.host.read() == kept | results)
    await bench.copy.sync()
    assert bench.host.read() == kept | results
    assert bench.workspace.written >= {*results, "gone/a"}
    assert [bench.recoverable(path) for path in ("old.txt", "gone/a", "data/out")] == [
        ["old"],
        ["a"],
        ["last run"],
    ]
    assert bench.user.said("etc", "leads outside") and bench.user.said(".env", "only in the sandbox")
    assert bench.user.said("deleted", "gone/a", "%fabric restore")

    await bench.copy.close()
    await bench.start()
    assert bench.box.read()["data/out"] == "o" and not (bench.box / "data/raw").exists()


@pytest.mark.parametrize("first", ["push", "pull"])
async def test_conflicts_keep_both_versions(bench, first):
    await bench.start({"both.txt": "0", "same": "0", "ours-gone": "0", "theirs-gone": "0"})
    await bench.copy.before_cell()
    await bench.copy.list_files()
    bench.host.write({"both.txt": "host", "same": "1", "theirs-gone": "host", "new": "host"})
    (bench.host / "ours-gone").unlink()
    bench.box.write({"both.txt": "box", "same": "1", "ours-gone": "box", "new": "box"})
    (bench.box / "theirs-gone").unlink()
    if first == "pull":
        await bench.until(lambda: bench.user.said("both.txt") and bench.user.said("theirs-gone"))
    await bench.copy.sync()
    expected = {"both.txt": "host", "both.sandbox-conflict.txt": "box", "same": "1", "ours-gone": "box"}
    expected |= {"theirs-gone": "host", "new": "host", "new.sandbox-conflict": "box"}
    assert bench.host.read() == bench.box.read() == expected
    assert bench.user.said("both.txt", "both.sandbox-conflict.txt") == 1
    assert not bench.user.said("same")


async def test_large_files_wait_for_a_sync_and_a_growing_file_is_not_sent_over_and_over(bench):
    bench.limit(large_file=3_000_000)
    await bench.start()
    async with bench.cell() as box:
        box.write({"model.bin": "x" * 3_000_001})
        with (box / "growing").open("wb", buffering=0) as file:
            for _ in range(50):
                file.write(b"g" * 40_000)
                await asyncio.sleep(0.02)
    await bench.until(lambda: len(bench.host.read().get("growing", "")) == 2_000_000)
    assert bench.link.bytes_received < 5_000_000
    assert bench.user.said("model.bin", "%fabric sync") == 1 and not (bench.host / "model.bin").exists()
    assert (await bench.copy.sync()).received == ["model.bin"]


async def test_a_second_process_resumes_and_brings_the_last_files_home(bench):
    await bench.start({"big": "x" * 100_000, "a": "1", "b": "1", "c": "1"})
    await bench.copy.before_cell()  # The cell runs on while no host watches.
    await bench.copy.list_files()
    await bench.copy.close()
    bench.box.write({"result": "r"})
    (bench.box / "a").unlink()
    (bench.host / "b").unlink()
    bench.host.write({"c": "22"})
    bench.new_kernel()
    assert await bench.open().start() == 2
    assert (await bench.copy.sync()).bytes <= 1
    assert bench.host.read() == bench.box.read() == {"big": "x" * 100_000, "c": "22", "result": "r"}


async def test_linked_data_is_outside_sync(bench):
    bench.outside.write({"images/1.png": "i"})
    await bench.start(
        {"data/images/local": "l"}, links=(DataLink(str(bench.outside / "images"), "data/images"),)
    )
    bench.box.write({"data/images/2.png": "j"})
    await bench.copy.sync()
    assert bench.outside.read() == {"images/1.png": "i", "images/2.png": "j"}
    assert bench.host.read() == {"data/images/local": "l"} and not bench.user.notices
    with pytest.raises(NotFoundError, match="Did you mean 'images'"):
        await bench.open((DataLink(str(bench.outside / "imags"), "d"),)).start()


async def test_the_ignore_file_and_the_limits_hold_from_the_next_cell(bench):
    bench.limit(max_workspace_size=1000)
    await bench.start({".fabricignore": "b", "a": "1", "b": "2", ".env": "K=1"})
    bench.host.write({".fabricignore": "a\n!.env"})
    await bench.copy.before_cell()
    assert bench.box.read() == {"a": "1", "b": "2", ".env": "K=1"} and bench.user.said(".env", "secret")

    bench.host.write({"data/huge": "x" * 2000, "b": "3"})
    with pytest.raises(TransferError, match=r"data/ \(2.0 kB\).*fabricignore.*--link.*max_workspace_size"):
        await bench.copy.before_cell()
    await bench.copy.before_cell()
    assert bench.box.read()["b"] == "3" and not (bench.box / "data").exists()

    (bench.host / ".fabricignore").write_bytes(b"\0\xff\0\0\xfe")
    bench.box.write({"result": "r"})
    with pytest.raises(ConfigError):
        await bench.copy.sync()
    assert bench.host.read()["result"] == "r"


async def test_stopping_a_sandbox_that_is_still_watched_deletes_nothing_at_home(bench):
    files = {f"d{number % 30}/{number}": "" for number in range(3000)}
    await bench.start(files)
    await bench.copy.sync()
    bench.link.stop_agent = bench.link.close  # The fixture has nothing left to stop.
    with bench.link.channel(agent_requests.stop) as channel:
        await channel.receive()
    assert not bench.box.path.parent.exists()
    await bench.until(lambda: bench.link.failure)
    assert bench.host.read() == files


async def test_random_edits_on_both_sides_end_level_and_lose_no_last_version(bench, watcher):
    chance = random.Random(4)
    await bench.start()
    for turn in range(25):
        last = {}
        for side in (bench.host, bench.box):
            for step in range(chance.randrange(4)):
                path = side / "/".join(chance.choices("ab", k=chance.randint(1, 3)))
                for above in path.relative_to(side.path).parents:
                    if (side / above).is_file():
                        (side / above).unlink()
                if path.is_dir() and chance.random() < 0.5 and not (side / f"moved{turn}").exists():
                    path.rename(side / f"moved{turn}")
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
                if chance.random() < 0.7:
                    side.write({str(path): f"{turn}: {side.path.name} {step}"})
            last |= {text: name for name, text in side.read().items() if text.startswith(f"{turn}:")}
        await bench.copy.sync()
        assert bench.host.read() == bench.box.read(), turn
        assert set(last) <= set(bench.host.read().values()), turn


async def test_a_transfer_over_ssh_goes_on_after_the_link_drops(bench, tmp_path):
    data = random.Random(0).randbytes(30_000_000)
    (bench.host / "big").write_bytes(data)
    with Sshd() as host, Proxy(host.port) as proxy:
        provider = open_provider(host.through(proxy).target, tmp_path)
        machine = await provider.create(new_request())
        bench.link = Link(provider, machine, Destination(python=sys.executable))
        bench.machine, bench.shared = tmp_path, False
        bench.user.progress = lambda _, done, total: done > total / 2 and proxy.accepted == 1 and proxy.cut()
        try:
            await bench.link.open()
            await bench.open().start()
            assert await bench.copy.read_file("big") == data
            assert proxy.accepted > 1 and bench.link.bytes_sent < 1.5 * len(data)
        finally:
            await bench.copy.close()
            await bench.link.close()
            await provider.destroy(machine)
            await provider.close()


async def test_folders_of_a_large_first_sync_are_watched_without_a_scan(bench):
    await bench.start({f"data/{number % 3}/{number}": "" for number in range(5100)})
    async with bench.cell() as box:
        box.write({"data/2/result": "new", "data/0/0": "changed"})
    await bench.until(
        lambda: (bench.host / "data/2/result").exists() and (bench.host / "data/0/0").read_text()
    )
    assert (await bench.copy.sync()).sent == []
