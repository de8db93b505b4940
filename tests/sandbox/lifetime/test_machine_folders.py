"""A project has one folder on a machine, which outlasts its sandboxes."""

import dataclasses
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from fabric_kernel.commands import machine_folders
from fabric_kernel.config.target import Target
from fabric_kernel.errors import UsageError
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.machine_folders import all_folders
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.testing.kernels import OFF_THE_INDEX, assert_nothing_is_left
from tests.support import steps
from tests.support.lifecycle import assert_host_is_clean, in_home


@pytest.fixture(autouse=True)
def nothing_is_left(monkeypatch, fabric_home):
    for name, value in OFF_THE_INDEX.items():
        monkeypatch.setenv(name, value)
    yield
    assert_nothing_is_left()


@pytest.fixture(scope="module")
def machine_home(tmp_path_factory):
    return tmp_path_factory.mktemp("machine")


@pytest.fixture
def target(machine_home):
    return Target("command", exec=in_home(machine_home))


async def start(folder, target):
    return await startup.create(HostSession(folder, steps.Listener()), target, kernel=False)


async def shell(sandbox, script):
    assert await sandbox.run_command(["sh", "-c", script], print) == 0


async def collect(folder, **options):
    return await machine_folders.collect(
        HostSession(folder, steps.Listener()), **{"dry_run": False, **options}
    )


async def test_a_later_sandbox_finds_the_folder_as_it_was_and_gets_only_what_changed(folder, target):
    (folder / ".fabric").write_text("stay: checkpoints/\n")
    for name in ("kept", "edited", "deleted"):
        (folder / name).write_text(name)
    first = await start(folder, target)
    await shell(first, "mkdir checkpoints; echo weights >checkpoints/last; echo beside >../log")
    await first.end(Reason.STOP)
    there = Path(first.workspace_path)
    before = (there / "kept").stat()
    (folder / "edited").write_text("new")
    (folder / "deleted").unlink()

    second = await start(folder, dataclasses.replace(target, exec=f"env {target.exec}"))
    assert Path(second.workspace_path) == there and (there / "kept").stat().st_ctime_ns == before.st_ctime_ns
    assert (there / "edited").read_text() == "new" and not (there / "deleted").exists()
    await shell(second, "test -f checkpoints/last && test -f ../log")
    await second.end(Reason.STOP)
    assert not (folder / "checkpoints").exists() and not (folder / "deleted").exists()
    [listed] = machine_folders.describe_all()
    assert (listed["path"], listed["files"], listed["only_there"]) == (str(there), 3, 1)


async def test_another_computer_has_another_folder(folder, target, monkeypatch, tmp_path):
    paths = set()
    for computer in ("laptop", "desktop"):
        monkeypatch.setenv("FABRIC_HOME", str(tmp_path / computer))
        sandbox = await start(folder, target)
        paths.add(sandbox.workspace_path)
        await sandbox.end(Reason.STOP)
    assert len(paths) == 2 and {Path(path).name for path in paths} == {folder.name}


async def test_gc_frees_a_folder_only_when_it_is_unused_and_all_at_home(folder, target):
    subprocess.run(shlex.split("git init -q"), cwd=folder, check=True)
    (folder / "data.csv").write_text("rows")
    sandbox = await start(folder, target)
    there = Path(sandbox.workspace_path)
    await shell(sandbox, "echo secret >model.key; echo 1 >loss.txt")
    assert await collect(folder) == machine_folders.Collection()
    await sandbox.end(Reason.STOP)

    (folder / "loss.txt").rename(folder.parent / "loss.txt")
    [staying] = (await collect(folder)).staying
    assert "loss.txt, model.key" in staying["reason"]
    (folder.parent / "loss.txt").rename(folder / "loss.txt")
    (there / "model.key").unlink()
    assert (planned := await collect(folder, dry_run=True)).freed and (there / "data.csv").exists()
    assert [layers["bytes"] > 0 for layers in planned.layers.values()] == [True]
    assert (await collect(folder)).freed and not there.parent.exists()
    assert machine_folders.describe_all() == [] and (folder / "data.csv").exists()


async def test_gc_reaches_a_slurm_jobs_folder_through_the_login_node(folder, host):
    (folder / "data.csv").write_text("rows")
    sandbox = await start(folder, host.target)
    await sandbox.end(Reason.STOP)
    [noted] = all_folders()
    dataclasses.replace(noted, target=dataclasses.replace(host.target, provider="slurm")).remember()
    assert (await collect(folder)).freed and not Path(sandbox.workspace_path).exists()
    assert_host_is_clean(host)


async def test_a_folder_of_the_users_is_merged_with_and_loses_nothing(folder, target, tmp_path):
    (there := tmp_path / "scratch" / "churn").mkdir(parents=True)
    for side, names in ((there, ("theirs", "same", "differs")), (folder, ("ours", "same", "differs"))):
        for name in names:
            (side / name).write_text(side.name if name == "differs" else name)
    sandbox = await start(folder, dataclasses.replace(target, dir=str(there)))
    await sandbox.sync()
    for side in (folder, there):
        assert sorted(path.name for path in side.iterdir()) == ["differs", "ours", "same", "theirs"]
        assert (side / "differs").read_text() == side.name
    assert sandbox.session.reporter.said("each side keeps its own: differs")

    for name in ("theirs", "ours"):
        (folder / name).unlink()
    await sandbox.upload("differs", "differs")
    await sandbox.end(Reason.STOP)
    assert (there / "differs").read_text() == folder.name
    assert (there / "theirs").exists() and not (there / "ours").exists() and not (folder / "theirs").exists()
    assert sandbox.session.reporter.said("kept on the machine")
    assert not (await collect(folder)).freed and (there / "same").exists()


async def test_much_data_in_a_folder_of_the_users_stays_there(folder, target, tmp_path, monkeypatch):
    monkeypatch.setenv("FABRIC_MAX_WORKSPACE_SIZE", "10kB")
    (there := tmp_path / "scratch").mkdir()
    (there / "images.bin").write_bytes(bytes(50_000))
    sandbox = await start(folder, dataclasses.replace(target, dir=str(there)))
    await shell(sandbox, "wc -c images.bin >size.txt")
    await sandbox.end(Reason.STOP)
    assert [path.name for path in folder.iterdir()] == ["size.txt"]


async def test_a_folder_that_is_the_project_itself_is_shared(folder, target, tmp_path):
    (folder / "data.csv").write_text("rows")
    (tmp_path / "mounted").symlink_to(folder)
    sandbox = await start(folder, dataclasses.replace(target, dir=str(tmp_path / "mounted")))
    await shell(sandbox, "mv data.csv clean.csv")
    assert (await sandbox.sync()).bytes == 0
    await sandbox.end(Reason.STOP)
    assert [path.name for path in folder.iterdir()] == ["clean.csv"]
    assert not sandbox.session.reporter.notices and not machine_folders.describe_all()


@pytest.mark.parametrize("path", ["~", "/dev/null/churn", "{}/run"])
async def test_a_folder_that_can_not_be_a_projects_is_refused(folder, target, path):
    with pytest.raises(UsageError, match="--dir"):
        await start(folder, dataclasses.replace(target, dir=path.format(folder)))


async def test_a_purged_folder_is_filled_again(folder, target):
    (folder / "data.csv").write_text("rows")
    first = await start(folder, target)
    await first.end(Reason.STOP)
    shutil.rmtree(first.workspace_path)
    second = await start(folder, target)
    await shell(second, "test -f data.csv")
    await second.end(Reason.STOP)
    assert (folder / "data.csv").read_text() == "rows"
