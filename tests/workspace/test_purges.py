"""A deletion on a machine whose disk lasts comes home only with evidence that the user's code meant it."""

import os
import pickle
import posix
import shutil
import subprocess
import traceback

import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.errors import TransferError
from fabric_kernel.supervisor import moves
from fabric_kernel.testing.kernels import OFF_THE_INDEX
from fabric_kernel.workspace.inbound import Inbound
from tests.support import steps
from tests.support.lifecycle import in_home

DATA = {f"data/{number}.csv": str(number) for number in range(3)}


async def test_a_purge_during_a_cell_deletes_neither_a_persons_files_nor_earlier_results(bench):
    await bench.start(DATA | {"train.py": "code", "unwanted": "x"})
    async with bench.cell() as box:
        box.write({"results/monday.txt": "r"})
    await bench.copy.sync()
    async with bench.cell() as box:
        box.write({"log.txt": "epoch 1"})
        (box / "unwanted").unlink()
        for name in (*DATA, "results/monday.txt"):
            posix.unlink(box / name)
        posix.rmdir(box / "data")
    await bench.copy.sync()
    expected = DATA | {"train.py": "code", "results/monday.txt": "r", "log.txt": "epoch 1"}
    assert bench.host.read() == bench.box.read() == expected
    assert bench.user.said("vanished", "data/0.csv") == 1


async def test_what_other_programs_rename_replace_or_rotate_is_not_sent_again(bench):
    await bench.start({"raw/a.csv": "a", "table/part-0.parquet": "old", "keep": "k"})
    async with bench.cell() as box:
        box.write({"run/step-1/weights": "1"})
    await bench.copy.sync()
    async with bench.cell() as box:
        posix.rename(box / "raw", box / "clean")
        posix.unlink(box / "table/part-0.parquet")
        box.write({"table/part-1.parquet": "new", "run/step-2/weights": "2"})
        posix.unlink(box / "run/step-1/weights")
        posix.rmdir(box / "run/step-1")
    await bench.copy.sync()
    expected = {"clean/a.csv": "a", "table/part-1.parquet": "new", "run/step-2/weights": "2", "keep": "k"}
    assert bench.host.read() == bench.box.read() == expected


async def test_a_program_vouches_for_deletions_as_it_ends_but_a_loop_of_them_does_not(bench):
    await bench.start(DATA)
    async with bench.cell() as box:
        subprocess.run(["find", box.path, "-name", "0.csv", "-delete"], check=True)
    await bench.copy.sync()
    async with bench.cell() as box:
        posix.unlink(box / "data/1.csv")
        for _ in range(25):
            subprocess.run(["true"], check=True)
    await bench.copy.sync()
    assert set(bench.host.read()) == set(bench.box.read()) == {"data/1.csv", "data/2.csv"}


async def test_a_program_vouches_for_its_deletions_though_the_next_cell_follows_at_once(bench):
    await bench.start(DATA)
    async with bench.cell() as box:
        subprocess.run(["find", box.path, "-name", "0.csv", "-delete"], check=True)
        bench.copy.after_cell()
        await bench.copy.before_cell()
        await bench.until(lambda: (box / "data/0.csv").exists() == (bench.host / "data/0.csv").exists())
    await bench.copy.sync()
    assert set(bench.host.read()) == set(bench.box.read()) == {"data/1.csv", "data/2.csv"}


async def test_a_host_that_comes_back_repeats_only_the_deletions_that_were_meant(bench):
    await bench.start(DATA | {"out/a": "1", "named": "2"})
    async with bench.cell() as box:
        await bench.copy.close()
        shutil.rmtree(box / "out")
        bench.removal_log().note_named_in("!rm -f nam* && python train.py", str(box.path))
        for name in ("named", "data/0.csv"):
            posix.unlink(box / name)
    await bench.open().start(resumed=True)
    await bench.copy.sync()
    assert bench.host.read() == bench.box.read() == DATA


async def test_the_stand_ins_behave_as_the_built_in_functions(bench, tmp_path):
    await bench.start()
    async with bench.cell():
        assert pickle.loads(pickle.dumps(os.remove)) is os.remove and repr(os.remove) == repr(posix.remove)
        with pytest.raises(FileNotFoundError) as caught:
            type("Holder", (), {"remove": os.remove})().remove(path=tmp_path / "absent")
    assert len(traceback.extract_tb(caught.tb)) == 1


async def test_in_a_kernel(folder, tmp_path, monkeypatch):
    for name, value in OFF_THE_INDEX.items():
        monkeypatch.setenv(name, value)
    for name in ("python", "shell", "script", "purged"):
        (folder / name).write_text(name)
    supervisor = steps.new_supervisor(folder)
    try:
        await moves.use(supervisor, Target("command", exec=in_home(tmp_path / "machine")))
        there = supervisor.sandbox.workspace_path
        await steps.run(
            supervisor, "import pathlib, posix\npathlib.Path('python').unlink()\nposix.unlink('purged')"
        )
        await steps.run(supervisor, "!find . -name shell -delete")
        await steps.run(supervisor, "%%sh\nfind . -name script -delete")
        await supervisor.sandbox.sync()
        assert os.listdir(folder) == os.listdir(there) == ["purged"]

        shutil.rmtree(there)
        await supervisor.sandbox.sync()
        assert await steps.run(supervisor, "print(open('purged').read())") == "purged\n"
    finally:
        await supervisor.close()


async def test_a_drive_that_goes_during_a_pull_is_not_written_to_and_misses_nothing(bench, monkeypatch):
    await bench.start(DATA)
    keep_safe, drive = Inbound._keep_safe, bench.outside / "drive"

    async def unmount_first(*arguments):
        if not drive.exists():
            bench.host.path.rename(drive)
            bench.host.path.mkdir()
        return await keep_safe(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Inbound, "_keep_safe", unmount_first)
        async with bench.cell() as box:
            (box / "data/0.csv").unlink()
            box.write({"result": "r"})
        with pytest.raises(TransferError, match="paused"):
            await bench.copy.sync()
    bench.host.path.rmdir()
    drive.rename(bench.host.path)
    await bench.copy.sync()
    assert set(bench.host.read()) == set(bench.box.read()) == {"data/1.csv", "data/2.csv", "result"}
