"""Jobs that outlive their kernel, their link and their laptop."""

import asyncio
import json

import pytest

from fabric_kernel.errors import FabricError
from fabric_kernel.jobs.record import all_jobs, find_job, read_job
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.lifetime.record import all_records, read_record
from fabric_kernel.sandbox.targets import open_provider
from tests.support.jobs import in_terminal, start, switch_off, watchdogs_of
from tests.support.lifecycle import assert_host_is_clean, gate
from tests.support.notebook import Notebook, until
from tests.support.proxy import Proxy
from tests.support.standins.e2b import E2BStandIn


def fit(go):
    return (
        f"for n in range(3): print(n, flush=True)\n{gate(go)}"
        "display({'image/png': 'iVBO', 'text/plain': 'a chart'}, raw=True); print('end')\n"
        "open('weights', 'w').write('w'); model = {'rate': rate}"
    )


def assert_all_is_there(folder):
    with Notebook(folder, "subprocess") as notebook:
        waited = notebook.run("%fabric wait fit")
        assert waited.stdout == "0\n1\n2\nend\n" and waited.of("display_data")
        assert [each["image/png"] for each in notebook.fabric("logs fit")["results"]] == ["iVBO"]
        assert (notebook.value("model"), (folder / "weights").read_text()) == ("{'rate': 2}", "w")
    until(lambda: not all_records())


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
    with E2BStandIn().running(monkeypatch):
        with Notebook(folder, "subprocess") as notebook:
            notebook.run("rate = 2")
            job = start(notebook, "e2b --background fit -o model", fit(tmp_path / "go"))
            assert job["ends_in_seconds"] > 23 * 3600
        (tmp_path / "go").touch()
        until(lambda: not all_records() and not watchdogs_of(find_job(folder, "fit")))
        assert json.loads(in_terminal(folder, "list", "--json"))["sandboxes"] == []
    assert_all_is_there(folder)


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
