"""An ending finishes the kernel's work and brings it home, and never destroys the only copy of a file."""

import gzip
import shlex
from pathlib import Path

import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.errors import LinkBrokenError
from fabric_kernel.providers.command import CommandProvider
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import all_records, read_record
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.recorded import end_recorded
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.supervisor import moves
from fabric_kernel.testing.kernels import OFF_THE_INDEX, assert_nothing_is_left
from tests.support import steps
from tests.support.lifecycle import in_home


@pytest.fixture(autouse=True)
def large_files_wait_for_the_end(monkeypatch, fabric_home):
    for name, value in (OFF_THE_INDEX | {"FABRIC_LARGE_FILE": "10kB"}).items():
        monkeypatch.setenv(name, value)
    yield
    for record in all_records():
        record.update(kept=False, synced=False)
    assert_nothing_is_left()


@pytest.fixture(scope="module")
def machine_home(tmp_path_factory):
    return tmp_path_factory.mktemp("machine")


@pytest.fixture
def target(machine_home, tmp_path, monkeypatch):
    """A machine whose disk goes with it. While the file `garble` exists, it answers with junk."""
    monkeypatch.setattr(CommandProvider, "disk_lasts", False)
    launcher = tmp_path / "launcher"
    junk = f"[ -e {tmp_path}/garble ] && exec head -c 2000000 /dev/zero"
    launcher.write_text(f'{junk}\nexec {in_home(machine_home)} "$@"\n')
    return Target("command", exec=shlex.join(["sh", str(launcher)]))


async def with_a_result(folder, target):
    sandbox = await startup.create(HostSession(folder, steps.Listener()), target, kernel=False)
    assert await sandbox.run_command(["sh", "-c", "head -c 50000 /dev/zero >model.bin"], print) == 0
    return sandbox, Path(sandbox.workspace_path, "model.bin")


async def test_exit_handlers_run_and_open_files_are_finished_before_files_come_home(folder, target):
    supervisor, phases = steps.new_supervisor(folder), []
    await moves.use(supervisor, target)
    supervisor.sandbox.on_phase.subscribe(lambda phase, cause: phases.append(phase))
    await steps.run(
        supervisor,
        "import atexit, gzip, pathlib; out = gzip.open('rows.gz', 'wb'); out.write(b'row' * 1000)\n"
        "atexit.register(pathlib.Path('summary.txt').write_text, 'done')",
    )
    await supervisor.close()
    assert gzip.decompress((folder / "rows.gz").read_bytes()) == b"row" * 1000
    assert (folder / "summary.txt").read_text() == "done"
    assert phases == [Phase.STOPPING, Phase.STOPPED]


async def test_a_garbled_greeting_does_not_count_as_gone(folder, target, tmp_path):
    sandbox, _ = await with_a_result(folder, target)
    read_record(sandbox.id).update(kept=True)
    await sandbox.leave()
    (tmp_path / "garble").touch()
    with pytest.raises(LinkBrokenError):
        await end_recorded(sandbox.session, read_record(sandbox.id), Reason.STOP)
    (tmp_path / "garble").unlink()
    assert await end_recorded(sandbox.session, read_record(sandbox.id), Reason.STOP)
    assert (folder / "model.bin").stat().st_size == 50_000


async def test_a_project_that_is_not_mounted_does_not_count_as_deleted(folder, target, tmp_path):
    sandbox, result = await with_a_result(folder, target)
    record = read_record(sandbox.id)
    record.update(kept=True, workspace_device=record.workspace_device + 1)
    await sandbox.leave()
    folder.rename(tmp_path / "unplugged")
    assert not await end_recorded(sandbox.session, record, Reason.STOP)
    assert result.exists() and not folder.exists() and sandbox.session.reporter.said("is not mounted")

    (tmp_path / "unplugged").rename(folder)
    assert await end_recorded(sandbox.session, read_record(sandbox.id), Reason.STOP)
    assert (folder / "model.bin").stat().st_size == 50_000


async def test_a_file_that_can_not_come_home_keeps_its_machine_until_the_user_insists(folder, target):
    (folder / ".fabric").write_text("stay: *.bin\n")
    sandbox, result = await with_a_result(folder, target)
    await sandbox.end(Reason.SHUTDOWN)
    assert sandbox.phase is Phase.DETACHED and result.exists()
    assert sandbox.session.reporter.said("could not come home: model.bin") and read_record(sandbox.id).until
    assert await end_recorded(sandbox.session, read_record(sandbox.id), Reason.FORCED)


async def test_a_renamed_project_keeps_the_machine_and_its_time_limit_rescues_the_files(
    folder, target, tmp_path, fabric_home
):
    (folder / "given.csv").write_text("rows")
    sandbox, _ = await with_a_result(folder, target)
    assert await sandbox.run_command(["git", "init", "-q", "tool"], print) == 0
    folder.rename(tmp_path / "final")
    await sandbox.end(Reason.SHUTDOWN)
    assert sandbox.phase is Phase.DETACHED and sandbox.session.reporter.said("moved or deleted: model.bin")
    assert await end_recorded(sandbox.session, read_record(sandbox.id), Reason.TIME_LIMIT)
    rescued = fabric_home / "rescued" / sandbox.id
    assert sorted(path.name for path in rescued.iterdir()) == ["model.bin", "tool"] and not folder.exists()
    assert (rescued / "model.bin").stat().st_size == 50_000 and (rescued / "tool/.git/HEAD").exists()


async def test_a_fault_of_sync_does_not_keep_the_user_from_leaving(folder, target):
    supervisor = steps.new_supervisor(folder)
    await moves.use(supervisor, target)
    await steps.run(supervisor, "x = 1")
    (folder / ".fabricignore").mkdir()
    assert "x" in (await moves.stop(supervisor)).variables["carried"]
    assert supervisor.sandbox is None and supervisor.frontend.said("not in sync")
    (folder / ".fabricignore").rmdir()
    for record in all_records():
        await end_recorded(supervisor.session, record, Reason.STOP)
    await supervisor.close()
