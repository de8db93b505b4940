"""A real one-node Slurm, from its login node and through an SSH server."""

import asyncio
import dataclasses
import time

import pytest

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import SandboxGoneError, UnavailableError, UsageError
from fabric_kernel.link import Destination, Link
from fabric_kernel.providers import Machine
from fabric_kernel.providers.slurm import provider as slurm_provider
from fabric_kernel.testing import ProviderContract
from fabric_kernel.testing.machines import new_request
from fabric_kernel.testing.notebook import Notebook, until
from tests.support.direct_workers import check_workers_talk_directly
from tests.support.far_account import far_python
from tests.support.jobs import start, switch_off
from tests.support.lifecycle import gate
from tests.support.proxy import Proxy
from tests.support.slurm import Slurm
from tests.support.ssh_user import User, echoed, failure, linked, opened, say
from tests.support.sshd import Sshd


@pytest.fixture(scope="module")
def cluster():
    with Slurm() as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.run("scancel", "--partition=main")
    until(lambda: not cluster.jobs("pending,running"))


@pytest.fixture(scope="module")
def host(cluster):
    with cluster.login_node() as host:
        yield host


@pytest.fixture
def here(slurm, visible_path, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(slurm.config))
    monkeypatch.setenv("HOME", str(visible_path))
    return Target("slurm", python=str(far_python()))


def through(way):
    return dataclasses.replace(way.target, provider="slurm")


class Watcher(User):
    def __init__(self):
        super().__init__()
        self.lines = asyncio.Queue()

    def progress(self, text, done=None, total=None):
        self.lines.put_nowait(text)

    async def sees(self, words):
        while words not in await self.lines.get():
            pass


def fill(slurm):
    return slurm.run("sbatch", "--parsable", "-c4", "-o/dev/null", "--wrap=sleep 600")


class TestThroughALoginNode(ProviderContract):
    @pytest.fixture
    def target(self, slurm, host):
        yield through(host)
        until(lambda: not slurm.jobs("pending,running"), 20)


async def test_options_become_the_jobs_request_and_its_limit_the_deadline(slurm, here, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "secret")
    options = {
        "cpus": 1.5,
        "memory": 300 << 20,
        "gpu": "a100",
        "ttl": 600,
        "queue": "short",
        "account": "lab",
    }
    async with opened(here, slurm="--comment 'a b'", **options) as provider:
        machine = await provider.create(new_request())
        job = machine.handle["job"]
        assert slurm.run("squeue", "-h", "-j", job, "-o%C %m %l %P %a %k") == "2 300M 10:00 short lab a b"
        assert 500 < machine.deadline - time.time() <= 601
        assert 125 < machine.deadline - machine.ttl_ends <= 151  # A quarter is left for saving.
        # A process of the batch script has no step, and so outlives every connection under cgroups too.
        shown = "echo $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES ${SLURM_STEP_ID-batch} ${MY_TOKEN-unset}"
        assert await say(provider, machine, "sh", "-c", shown) == f"{job} 0 batch unset\n"
        await provider.destroy(Machine(machine.id))
        with pytest.raises(SandboxGoneError, match=f"job {job} (was cancelled|has ended)"):
            await provider.attach(machine)


async def test_what_the_cluster_lacks_is_named_and_leaves_no_job(slurm, here):
    for options, words in [
        ({"queue": "gpus"}, "Correct --queue. Partitions: main: 4 CPUs"),
        ({"gpu": "h100"}, "gpu:a100:1"),
        ({"slurm": "--gres=fpga:1"}, "Invalid generic resource"),
        ({"memory": 1 << 40}, "4000 MB"),
        ({"cpus": 64}, "4 CPUs"),
        ({"queue": "short", "ttl": 7200}, "would never start"),
        ({"slurm": "--no-such-flag"}, "Correct --slurm"),
        ({"slurm": "--array=1-9"}, "one job"),
        ({"gpu": "all"}, "a100:2"),
    ]:
        request = new_request()
        with pytest.raises(UsageError) as refused:
            async with opened(here, **options) as provider:
                try:
                    await provider.create(request)
                finally:
                    await provider.destroy(Machine(request.id))
        assert words in str(refused.value) and "\n" not in str(refused.value)
    assert not slurm.jobs("pending,running")


async def test_a_host_without_slurm_is_named():
    with Sshd(python=False) as host:
        assert "has no `sbatch`" in await failure(UnavailableError, through(host))


async def test_a_pending_job_shows_its_reason_and_an_interrupt_withdraws_it(slurm, here):
    blocker, request = fill(slurm), new_request()
    async with opened(here, user := Watcher()) as provider:
        creating = asyncio.create_task(provider.create(request))
        await user.sees("is pending (Resources)")
        creating.cancel()
        await asyncio.wait([creating])
        await provider.destroy(Machine(request.id))
    assert slurm.jobs("pending,running") == [blocker]


async def test_dropped_connections_never_submit_again(slurm, host):
    blocker = fill(slurm)
    before = set(slurm.jobs("all"))
    with Proxy(host.port) as proxy:
        async with opened(through(host.through(proxy)), user := Watcher()) as provider:
            creating = asyncio.create_task(provider.create(new_request()))
            await user.sees("is pending")
            proxy.refuse()
            await user.sees("Waiting for Slurm")
            proxy.mend()
            slurm.run("scancel", blocker)
            link = Link(provider, machine := await creating, Destination())
            try:
                await link.open()
                with link.channel(commands_requests.run, argv=["cat"]) as channel:
                    assert await echoed(channel, b"before") == b"before"
                    proxy.cut()
                    assert await echoed(channel, b"after") == b"after"
                    slurm.run("scancel", machine.handle["job"])
                    with pytest.raises(SandboxGoneError, match="Slurm job"):
                        await link.call(commands_requests.run, argv=["sh", "-c", "trap '' TERM; sleep 600"])
            finally:
                await link.close()
            await provider.destroy(machine)
    assert not (host.home / ".cache/fabric-kernel/sandboxes" / machine.id).exists()
    assert set(slurm.jobs("all")) - before == {machine.handle["job"]}
    until(lambda: not list((slurm.folder / "tmp").glob(f"{machine.id}*")))


async def test_a_job_that_nobody_comes_for_ends_by_itself(slurm, here, monkeypatch):
    monkeypatch.setattr(slurm_provider, "IDLE_SECONDS", 3)
    async with opened(here) as provider:
        job = (await provider.create(new_request())).handle["job"]
    until(lambda: job in slurm.jobs("completed"))


def test_dask_workers_in_jobs_talk_directly(slurm, here, folder):
    words = f"slurm --python {here.python} --memory 1G --env PIP_NO_INDEX=1"
    check_workers_talk_directly(folder, "subprocess", words)
    until(lambda: not slurm.jobs("pending,running"))


async def test_srun_as_a_plain_launcher_carries_the_link(slurm, here):
    async with linked(Target("command", exec="srun --quiet")) as link:
        with link.channel(commands_requests.run, argv=["cat"]) as channel:
            assert await echoed(channel, b"no line ends here") == b"no line ends here"


def test_a_background_job_gives_its_allocation_back_and_is_collected_without_another(slurm, host, folder):
    target, go = host.words.replace("ssh://", "slurm://"), host.home / "go"
    before = set(slurm.jobs("all"))
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("rate = 2")
        code = f"{gate(go)}print('end'); open('weights', 'w').close(); model = [rate]"
        start(notebook, f"{target} --background fit -o model", code)
        switch_off(notebook, "fit")
    go.touch()
    until(lambda: not slurm.jobs(), 60)
    with Notebook(folder, "subprocess") as notebook:
        assert notebook.run("%fabric wait fit").stdout == "end\n"
        assert notebook.value("model") == "[2]" and (folder / "weights").exists()
    assert len(set(slurm.jobs("all")) - before) == 1
    assert not list(host.home.glob(".cache/fabric-kernel/sandboxes/*"))
