"""Jobs that outlive their kernel, their link and their laptop."""

import asyncio
import json

import pytest

from fabric_kernel.errors import FabricError
from fabric_kernel.jobs.record import all_jobs, find_job, read_job
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.lifetime.record import all_records, read_record
from fabric_kernel.sandbox.targets import open_provider
from tests.support.jobs import (
    assert_all_is_there,
    assert_the_morning_has_all,
    fit,
    in_terminal,
    leave_overnight,
    start,
    switch_off,
    watchdogs_of,
)
from tests.support.lifecycle import assert_host_is_clean, gate
from tests.support.notebook import Notebook, until
from tests.support.proxy import Proxy
from tests.support.standins.azure import ContainerInstancesStandIn
from tests.support.standins.daytona import DaytonaStandIn
from tests.support.standins.e2b import E2BStandIn
from tests.support.standins.islo import IsloStandIn
from tests.support.standins.service import KEY
from tests.support.standins.vercel import VercelStandIn


def test_on_a_server_it_ends_by_itself_while_the_laptop_is_off(folder, host, far_path):
    with Proxy(host.port) as proxy:
        with Notebook(folder, "subprocess") as notebook:
            notebook.run("rate = 2")
            start(notebook, f"{host.through(proxy).words} --background fit -o model", fit(far_path / "go"))
            proxy.cut()
            until(lambda: notebook.fabric("logs fit")["stdout"] == "0\n1\n2\n")
            switch_off(notebook, "fit")
        proxy.refuse()
        (far_path / "go").touch()
        until(lambda: not host.processes())
        offline = json.loads(in_terminal(folder, "jobs", "--json"))
        assert offline["jobs"][0]["status"] == "running" and "may have got further" in offline["problems"][0]
        proxy.mend()
        assert_all_is_there(folder)
        assert_host_is_clean(host)


def test_on_a_cloud_the_watchdog_collects_it_and_ends_the_bill(folder, tmp_path, monkeypatch):
    with E2BStandIn().running(monkeypatch) as service:
        with Notebook(folder, "subprocess") as notebook:
            notebook.run("rate = 2")
            job = start(notebook, "e2b --background fit -o model", fit(tmp_path / "go"))
            assert job["ends_in_seconds"] > 23 * 3600
            assert not service.live[0].request.paused_retention_seconds
        (tmp_path / "go").touch()
        until(lambda: not all_records() and not watchdogs_of(find_job(folder, "fit")))
        assert json.loads(in_terminal(folder, "list", "--json"))["sandboxes"] == []
    assert_all_is_there(folder)


def test_on_daytona_it_runs_to_its_end_and_is_then_paused(folder, tmp_path, monkeypatch):
    def state_after_a_while():
        service.let_idle_time_pass()
        return box.state

    with DaytonaStandIn().running(monkeypatch) as service:
        leave_overnight(folder, "daytona", tmp_path / "go")
        (box,) = service.live
        service.hang_up()
        until(lambda: sum(job.code is None for job in box.jobs.values()) <= 1)
        assert state_after_a_while() == "running"
        (tmp_path / "go").touch()
        until(lambda: state_after_a_while() == "paused")
        assert_the_morning_has_all(folder)
        assert not service.live


def test_on_vercel_its_results_outlast_the_time_limit(folder, tmp_path, monkeypatch):
    with VercelStandIn().running(monkeypatch) as service:
        leave_overnight(folder, "vercel", tmp_path / "go")
        (box,) = service.live
        (tmp_path / "go").touch()
        until(lambda: list(box.machine.home.glob(".cache/fabric-kernel/sandboxes/*/job-end.json")))
        service.expire()
        assert_the_morning_has_all(folder)
        assert box.state == "deleted"


def test_on_islo_it_runs_to_its_end_and_then_pauses_itself(folder, tmp_path, monkeypatch):
    with IsloStandIn().running(monkeypatch) as service:
        leave_overnight(folder, "islo", tmp_path / "go")
        (box,) = service.live
        assert box.request["lifecycle"] == {"pause_after_idle": 24 * 3600 + 300}
        assert box.state == "running" and KEY not in "".join(box.commands)
        (tmp_path / "go").touch()
        until(lambda: box.state == "paused")
        assert_the_morning_has_all(folder)
        assert not (service.live or service.webhooks)


def test_on_islo_without_webhooks_it_runs_all_the_same(folder, monkeypatch):
    with IsloStandIn().running(monkeypatch) as service, Notebook(folder, "subprocess") as notebook:
        service.refuses_webhooks = True
        assert "The plan has no webhooks" in notebook.run("%%fabric islo --background fit -o x\nx = 1").stderr
        notebook.run("%fabric wait fit")
        assert notebook.value("x") == "1" and not service.live


def test_a_job_says_if_its_results_end_with_its_sandbox(folder, monkeypatch):
    with (
        ContainerInstancesStandIn().running(monkeypatch) as service,
        Notebook(folder, "subprocess") as notebook,
    ):
        service.refuses_storage = True
        said = notebook.run("%%fabric azure-container-instances --background fit\npass").stderr
        notebook.run("%fabric wait fit")
    assert "may not write storageAccounts" in said and "end with its sandbox" in said


def test_on_container_instances_it_stops_its_container_and_leaves_a_share(folder, tmp_path, monkeypatch):
    with ContainerInstancesStandIn().running(monkeypatch) as service:
        leave_overnight(folder, "azure-container-instances", tmp_path / "go")
        (tmp_path / "go").touch()
        until(lambda: not service.live)
        assert len(service.shares) == 1
        assert_the_morning_has_all(folder)
        assert not (service.live or service.shares)


def test_after_a_restart_of_this_computer_an_unfinished_job_is_lost_with_its_output(folder):
    with Notebook(folder, "subprocess") as notebook:
        record = read_record(
            start(notebook, "--background cut", f"print('so far')\n{gate('never')}")["sandbox_id"]
        )
        until(lambda: notebook.fabric("logs cut")["stdout"])
        switch_off(notebook, "cut")
    asyncio.run(open_provider(record.target, folder, Reporter()).destroy(record.machine))
    (find_job(folder, "cut").folder / "output").unlink()
    in_terminal(folder, "gc")
    logs = json.loads(in_terminal(folder, "logs", "cut", "--json"))
    assert (logs["status"], logs["stdout"]) == ("lost", "so far\n")
    until(lambda: not all_records())


def test_a_record_of_a_later_format_is_refused_and_hides_no_other(fabric_home):
    usual = {
        "name": "a",
        "root": "/p",
        "project": "/p",
        "provider": "ssh",
        "target": "ssh://lab",
        "status": "done",
    }
    for key, version in (("0" * 12, 1), ("1" * 12, 2)):
        (folder := fabric_home / "jobs" / key).mkdir(parents=True)
        (folder / "job.json").write_text(json.dumps(usual | {"key": key, "format": version}))
    with pytest.raises(FabricError, match="newer Fabric"):
        read_job("1" * 12)
    assert [job.key for job in all_jobs()] == ["0" * 12]
