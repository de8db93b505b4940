"""Finished jobs that leave their results on a volume, and end their machine. Modal's stand-in has both."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fabric_kernel.errors import FabricError
from fabric_kernel.jobs import collection
from fabric_kernel.jobs.record import find_job
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import remains
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.sandbox.lifetime.unowned import Unowned
from tests.support.jobs import assert_the_morning_has_all, in_terminal, leave_overnight
from tests.support.notebook import until
from tests.support.standins.modal import ModalStandIn


@pytest.fixture
def service(monkeypatch):
    with ModalStandIn().running(monkeypatch) as service:
        yield service
        assert (service.live, service.volumes, all_records()) == ([], {}, [])


@pytest.fixture
def park(folder, tmp_path, service):
    def park(target="modal"):
        leave_overnight(folder, target, tmp_path / "go")
        service.hang_up()
        (tmp_path / "go").touch()
        until(lambda: not service.live)

    return park


def collect_here(folder):
    async def collect(job):
        with collection.session_for(job, Reporter()) as session:
            await collection.collect(session, job)

    asyncio.run(collect(find_job(folder, "fit")))


def test_after_a_silence_the_machine_ends_and_one_without_a_gpu_reads_the_volume(folder, tmp_path, service):
    leave_overnight(folder, "modal --gpu T4", tmp_path / "go")
    (tmp_path / "go").touch()
    until(lambda: not service.live)
    assert [each["status"] for each in json.loads(in_terminal(folder, "list", "--json"))["sandboxes"]] == [
        "stopped"
    ]
    assert_the_morning_has_all(folder)
    assert [box.request.resources.gpu_config.count for box in service.boxes.values()] == [1, 0]


def test_a_volume_that_fails_costs_nothing(folder, tmp_path, service):
    leave_overnight(folder, "modal", tmp_path / "go")
    (box,), (volume,) = service.live, service.volumes.values()
    Path(volume, "private.tar").symlink_to("/dev/full")
    service.hang_up()
    (tmp_path / "go").touch()
    (log,) = box.machine.home.glob(".cache/fabric-kernel/sandboxes/*/agent.log")
    until(lambda: "No space left" in log.read_text())
    assert_the_morning_has_all(folder)
    assert len(service.boxes) == 1


def test_one_whose_machine_was_ended_is_lost(folder, tmp_path, service):
    leave_overnight(folder, "modal", tmp_path / "never")
    service.expire()
    (job,) = json.loads(in_terminal(folder, "jobs", "--json"))["jobs"]
    assert job["status"] == "lost" and "time limit" in job["reason"]


@pytest.mark.parametrize(
    ("owner", "step"),
    [(collection, "fetch_results"), (Unowned, "bring_files_home")],
    ids=["variables", "files"],
)
def test_results_outlast_the_machine_that_reads_them(folder, service, park, monkeypatch, owner, step):
    usual = getattr(owner, step)

    async def after_its_end(*arguments):
        await asyncio.to_thread(service.expire)
        return await usual(*arguments)

    park()
    (folder / "train.py").write_text("morning")
    (folder / "notes.txt").write_text("only the second machine got this")
    monkeypatch.setattr(owner, step, after_its_end)
    with pytest.raises(FabricError, match="Try again"):
        collect_here(folder)
    assert_the_morning_has_all(folder, untouched={"notes.txt": "only the second machine got this"})


def test_giving_up_ends_a_reading_machine_that_is_not_on_record(folder, service, park, monkeypatch):
    async def cut_short(*_):
        raise ConnectionError

    park()
    monkeypatch.setattr(remains, "_unpark", cut_short)
    with pytest.raises(ConnectionError):
        collect_here(folder)
    assert len(service.live) == 1
    in_terminal(folder, "cancel", "fit", "--force")


def test_files_whose_project_has_gone_are_rescued_and_nothing_stays_billed(folder, fabric_home, park):
    park()
    job = find_job(folder, "fit")
    folder.rename(folder.with_name("elsewhere"))
    collect_here(folder)
    job.refresh()
    rescued = fabric_home / "rescued" / job.sandbox_id
    assert job.status == "done" and f"They are in {rescued}." in job.notices[-1]
    assert {path.name: path.read_text() for path in rescued.iterdir()} == {
        "weights": "w",
        "scores.txt": "by the job",
    }


def test_a_folder_that_outlasts_the_machine_keeps_what_others_wrote_since(folder, tmp_path, park):
    shared = tmp_path / "shared" / "project"
    park(f"modal --dir {shared}")
    (shared / "weights").write_text("newer")
    collect_here(folder)
    assert [(each / "weights").read_text() for each in (shared, folder)] == ["newer", "newer"]


def test_two_commands_at_once_collect_it_once(folder, service, park):
    park()
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: in_terminal(folder, "jobs", "--json"), range(2)))
    assert [json.loads(answer)["jobs"][0]["status"] for answer in answers] == ["done", "done"]
    assert len(service.boxes) == 2
    assert_the_morning_has_all(folder)


def test_linked_data_is_left_as_it_was(folder, tmp_path, park):
    (data := tmp_path / "data").mkdir()
    (data / "rows.csv").write_text("1")
    park(f"modal --link {data}:data")
    assert_the_morning_has_all(folder)
    assert [(path.name, path.read_text()) for path in data.iterdir()] == [("rows.csv", "1")]
    assert not (folder / "data").exists()
