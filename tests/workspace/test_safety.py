"""Sync's rules, one situation at a time. The test's own process stands for cells and for programs at home."""

import asyncio
import contextlib
import mmap
import os
import random
import shutil
import sqlite3

import pytest

from fabric_kernel.common.files.content import Content
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.errors import TransferError
from fabric_kernel.snapshots import Store
from fabric_kernel.workspace import Workspace, conflicts, deletions, open_copy
from fabric_kernel.workspace.capture import capture_files
from fabric_kernel.workspace.restore import restore_files

MANY = {f"data/{number}.csv": str(number) for number in range(6)}
YEAR_2400 = 13_569_465_600


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)
        return [number for (number,) in database.execute("select n from t")]


async def test_only_deliberate_deletions_on_the_machine_come_home(bench):
    await bench.start(MANY | {"a": "1", "b": "2"})
    (bench.box / "a").unlink()  # A purge, an instant before a cell.
    async with bench.cell() as box:
        (box / "b").unlink()
    await bench.copy.sync()
    assert bench.host.read() == bench.box.read() == MANY | {"a": "1"}
    assert bench.user.said("vanished", ": a.") == 1

    async with bench.cell() as box:
        shutil.rmtree(box / "data")
        (box / "a").unlink()
    await bench.copy.sync()
    assert bench.host.read() == bench.box.read() == MANY | {"a": "1"}

    shutil.move(bench.box.path, bench.outside / "purged")
    await bench.copy.sync()
    assert bench.host.read() == bench.box.read() == MANY | {"a": "1"} and bench.user.said("or replaced")

    bench.box.write({"step-1": "x"})  # A program in the background keeps only its last checkpoint.
    await bench.copy.sync()
    (bench.box / "step-1").rename(bench.box / "step-2")
    (bench.box / "a").unlink()
    await bench.copy.sync()
    assert bench.host.read() == bench.box.read() == MANY | {"a": "1", "step-2": "x"}


async def test_a_folder_that_goes_at_home_pauses_sync_until_the_user_says_what_was_meant(bench, monkeypatch):
    monkeypatch.setattr(deletions.os.path, "ismount", lambda path: path.endswith("/data"))
    await bench.start(MANY | {"a": "1"})

    async def assert_paused(reason):
        with pytest.raises(TransferError, match=f"{reason}.*Put the folder back"):
            await bench.copy.sync()
        await bench.copy.before_cell()
        bench.copy.after_cell()
        assert bench.box.read().items() >= MANY.items()

    bench.host.path.rename(bench.outside / "drive")
    await assert_paused("moved")
    bench.host.path.mkdir()
    bench.box.write({"result": "r"})
    await assert_paused("replaced")
    assert not bench.host.read()
    bench.host.path.rmdir()
    (bench.outside / "drive").rename(bench.host.path)
    assert (await bench.copy.sync()).received == ["result"]

    monkeypatch.setattr(deletions.os.path, "ismount", lambda path: False)
    shutil.rmtree(bench.host / "data")
    await assert_paused("no longer mounted")
    await bench.copy.sync("fetch")
    assert bench.host.read() == MANY | {"a": "1", "result": "r"}

    (bench.host / "data").rename(bench.outside / "data")
    for name in ("a", "result"):
        (bench.host / name).unlink()
    await assert_paused("emptied")
    await bench.copy.sync("delete")
    assert not bench.box.read()


async def test_a_fresh_clone_gets_the_machines_results_and_replaces_none(bench):
    await bench.start({"train.py": "1", "scores": "committed"})
    async with bench.cell() as box:
        box.write({"scores": "last night's", "model": "m"})
    await bench.copy.sync()
    await bench.copy.close()
    bench.host.path.rename(bench.outside / "old")
    bench.host.path.mkdir()
    bench.host.write({"train.py": "2", "scores": "committed"})
    bench.new_kernel()
    await bench.open().start()
    await bench.copy.sync()
    expected = {
        "train.py": "2",
        "scores": "committed",
        "scores.sandbox-conflict": "last night's",
        "model": "m",
    }
    assert bench.host.read() == bench.box.read() == expected


async def test_what_is_ignored_after_it_was_sent_travels_no_further(bench):
    await bench.start({"patients.csv": "1", "train.py": "1"})
    await bench.copy.close()
    bench.host.write({".fabricignore": "*.csv", "patients.csv": "22"})
    for resumed in (False, True):
        bench.new_kernel()
        await bench.open().start(resumed=resumed)
        await bench.copy.sync()
        await bench.copy.close()
        assert bench.box.read()["patients.csv"] == "1" and await bench.workspace.measure() == (1, 1)
    assert bench.user.said("older versions: patients.csv") and bench.host.read()["patients.csv"] == "22"


async def test_a_store_that_fails_holds_back_only_what_would_replace_a_file(bench, fabric_home):
    await bench.start({"labels": "mine"})
    (fabric_home / "snapshots").write_text("not a folder")
    async with bench.cell() as box:
        box.write({"labels": "cell", "result": "r"})
    assert [each["name"] for each in (await bench.copy.sync()).only_there] == ["labels"]
    assert bench.host.read() == {"labels": "mine", "result": "r"}
    (fabric_home / "snapshots").unlink()
    assert (await bench.copy.sync()).received == ["labels"] and bench.recoverable("labels") == ["mine"]


async def test_an_open_file_is_added_to_but_never_replaced(bench):
    await bench.start({"log": "1\n", "out": "old"})
    with open(bench.box / "log", "a", buffering=1) as log, open(bench.box / "out", "a"):
        bench.host.write({"log": "1\nnote\n", "out": "new"})
        async with bench.cell():
            log.write("2\n")
        with open(bench.host / "log") as follower:
            await bench.copy.sync()
            assert follower.read() == "1\nnote\n2\n"
        assert bench.box.read()["out"] == "old" and bench.user.said("out", "open for writing") == 1
    async with bench.cell() as box:
        assert box.read()["out"] == "new"
        with open(bench.host / "out", "a"):
            box.write({"out": "theirs"})
            assert [each["name"] for each in (await bench.copy.sync()).only_there] == ["out"]
    assert (await bench.copy.sync()).received == ["out"]


async def test_a_half_written_file_waits_and_a_mapped_one_is_read_again(bench):
    await bench.start({"model": "1" * 10, "grid": "0" * 100})
    async with bench.cell() as box:
        with open(box / "model", "w", buffering=1) as file:
            for size in (5, 20):
                file.write("2" * size + "\n")
                await bench.copy.sync()
                assert bench.host.read()["model"] == "1" * 10
        await bench.until(lambda: bench.host.read()["model"].startswith("2"))
    for source, other in ((bench.box, bench.host), (bench.host, bench.box)):
        with open(source / "grid", "r+b") as file:
            grid = mmap.mmap(file.fileno(), 0)
        with grid:
            for digit in "345":
                grid[:] = digit.encode() * 100
                await bench.copy.sync()
                assert other.read()["grid"] == digit * 100
            grid[:] = b"6" * 100
        await bench.copy.sync()
        assert other.read()["grid"] == "6" * 100


@pytest.mark.parametrize("mode", ["wal", "delete", "persist"])
def test_a_database_reads_as_its_last_commit(tmp_path, mode):
    chance, committed = random.Random(1), []
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database, Tree(str(tmp_path)) as tree:
        # With so small a cache, a transaction spills into the files before it ends.
        database.executescript(f"pragma journal_mode={mode}; pragma cache_size=2; create table t(n, pad)")
        for number in range(12):
            database.execute("update t set pad = randomblob(?)", (chance.randrange(9000),))
            database.execute("insert into t values (?, randomblob(30000))", (number,))
            ending = chance.choice([database.commit, database.commit, database.rollback])
            for step in (None, ending):
                if step:
                    step()
                    committed += [number] * (step == database.commit)
                with Content(tree, "db") as content:
                    (tmp_path / "copy").write_bytes(b"".join(iter(lambda c=content: c.read(5000), b"")))
                assert rows(tmp_path / "copy") == committed
            if mode == "wal" and number % 5 == 4:
                database.execute("pragma wal_checkpoint")


async def test_a_database_is_one_file_for_sync_and_restore(bench):
    await bench.start({"notes": "n", "notes-journal": "not a database's"})
    with contextlib.closing(sqlite3.connect(bench.box / "runs.db")) as database:
        database.executescript("pragma journal_mode=wal; create table t(n)")
        for number in (1, 2):
            async with bench.cell():
                database.executescript(f"insert into t values ({number})")
            await bench.copy.sync()
            assert set(bench.host.read()) == {"notes", "notes-journal", "runs.db"}
            assert rows(bench.host / "runs.db") == [1, 2][:number]
            if number == 1:
                captured = await capture_files(bench.workspace, Store())
        await restore_files(bench.workspace, Store(), captured.entries)
        await bench.copy.sync()
        assert not (bench.box / "runs.db-wal").exists()
    assert rows(bench.box / "runs.db") == rows(bench.host / "runs.db") == [1]
    assert bench.box.read()["notes-journal"]


async def test_files_keep_what_a_local_write_would_and_odd_ones_block_nothing(bench):
    deep = "d/" * 210
    bench.host.write({"labels": "cat\n", "cut": "1", "runs/a/x": "", f"{deep}x": "", "scan": ""})
    for name in ("labels", "cut"):
        os.link(bench.host / name, bench.outside / name)
    os.setxattr(bench.host / "cut", "user.tag", b"red")
    os.utime(bench.host / "runs/a", (1e9, 1e9))
    os.utime(bench.host / "scan", (YEAR_2400, YEAR_2400))
    await bench.start()
    assert (bench.box / "runs/a").stat().st_mtime == 1e9 and bench.user.said("d/d/d", "200 folders deep")
    async with bench.cell() as box:
        box.write({"labels": "cat\ndog\n", "cut": "2", "e/" * 210 + "x": "", "late": ""})
        os.utime(box / "late", (YEAR_2400, YEAR_2400))
    assert (await bench.copy.sync()).only_there[0]["name"].startswith("e/e/e")
    assert bench.outside.read() == {"labels": "cat\ndog\n", "cut": "1"} and bench.user.said(
        "hard link", "cut"
    )
    assert os.getxattr(bench.host / "cut", "user.tag") == b"red" and (bench.host / "late").exists()
    assert len((await capture_files(bench.workspace, Store())).skipped) == 2


async def test_a_rename_sends_nothing_and_look_alikes_are_not_mixed_up(bench):
    files = {"data/a": "a" * 500_000, "data/b": "b" * 500_000, "run/loss": "l"}
    bench.host.write(files | {".fabricignore": "*.ckpt", "run/best.ckpt": "w"})
    for name in files:
        os.utime(bench.host / name, (1e9, 1e9))
    await bench.start()
    (bench.host / "data").rename(bench.host / "raw")
    assert (await bench.copy.sync()).bytes == 0
    (bench.host / "raw/a").rename(bench.host / "z")
    (bench.host / "raw/b").rename(bench.host / "raw/y")
    async with bench.cell() as box:
        assert (box.read()["z"][0], box.read()["raw/y"][0]) == ("a", "b")
        (box / "run").rename(box / "monday")
    await bench.copy.sync()
    assert bench.user.said("run/best.ckpt", "renamed") == 1


async def test_what_stays_is_named_at_every_sync_and_named_notebooks_are_current(bench):
    bench.limit(stay=("ckpt/",))
    await bench.start({"a.ipynb": "%run lib/b.ipynb", "lib/b.ipynb": "1", "data.ipynb": "no"})
    await bench.copy.before_cell("%run a.ipynb")
    bench.host.write({"lib/b.ipynb": "2"})
    async with bench.cell() as box:
        assert box.read() == {"a.ipynb": "%run lib/b.ipynb", "lib/b.ipynb": "2"}
        box.write(dict.fromkeys(("ckpt/1", "model.key", "tool/.git/HEAD"), "x"))
    for _ in range(2):
        left = (await bench.copy.sync()).only_there
        assert [each["name"] for each in left] == ["ckpt/1", "model.key", "tool/.git"]
    assert not (bench.host / "ckpt").exists() and not bench.user.said("ckpt")
    await bench.copy.download("ckpt/1", "ckpt/")
    assert len((await bench.copy.sync()).only_there) == 2
    shutil.rmtree(bench.host / "ckpt")
    await bench.copy.sync()
    assert bench.box.read()["ckpt/1"] == "x"


async def test_copies_are_bounded_and_a_persons_version_is_never_evicted(bench, monkeypatch):
    monkeypatch.setattr(conflicts, "MAX_COPIES", 2)
    monkeypatch.setattr("fabric_kernel.workspace.inbound._MAX_SAVED_OUTPUTS", 2)
    await bench.start({"labels": "mine"})
    for turn in range(5):
        async with bench.cell() as box:
            box.write({"labels": f"cell {turn}"})
        await bench.copy.sync()
    assert bench.recoverable("labels") == ["mine", "cell 2", "cell 3"]
    monkeypatch.setattr("fabric_kernel.snapshots.retention.MAX_SAFETY", 0)
    for turn in range(4):
        async with bench.cell() as box:
            box.write({"both": f"cell {turn}"})
            bench.host.write({"both": f"home {turn}"})
        await bench.copy.sync()
        (bench.host / "both").touch()
    copies = [text for name, text in bench.host.read().items() if "conflict" in name]
    assert sorted(copies) == ["cell 2", "cell 3"]
    assert bench.recoverable("labels") == ["mine"]


async def test_two_notebooks_share_one_ledger(bench):
    await bench.start({"a": "1", "b": "1"})
    workspace = Workspace(bench.host.path, bench.host.path, bench.workspace.settings, bench.user)
    state = bench.machine / "state"
    other = open_copy(workspace, bench.link, shared=False, state_folder=state, reporter=bench.user)
    try:
        assert await other.start() == 0
        for turn in range(3):
            bench.host.write({"a": f"home {turn}"})
            async with bench.cell() as box:
                box.write({"b": f"cell {turn}"})
            await asyncio.gather(other.sync(), bench.copy.sync())
            assert bench.host.read() == bench.box.read() == {"a": f"home {turn}", "b": f"cell {turn}"}
    finally:
        await other.close()
    # A file counts as a cell's only if that cell's notebook fetches it, and either may in the background.
    async with bench.cell() as box:
        box.write({"b": "last"})
    await bench.copy.sync()
    assert bench.workspace.written == {"b"} and not bench.user.notices


async def test_a_file_written_while_two_notebooks_run_cells_is_neithers(bench):
    await bench.start()
    workspace = Workspace(bench.host.path, bench.host.path, bench.workspace.settings, bench.user)
    state = bench.machine / "state"
    other = open_copy(workspace, bench.link, shared=False, state_folder=state, reporter=bench.user)
    try:
        await other.start()
        await other.before_cell()
        async with bench.cell() as box:
            box.write({"result": "1"})
        for copy in (bench.copy, other, bench.copy):
            await copy.sync()
        assert (await restore_files(bench.workspace, Store(), [])).kept == [
            "result"
        ] and not workspace.written
    finally:
        await other.close()
