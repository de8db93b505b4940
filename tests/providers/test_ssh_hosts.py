"""Hosts that are not one plain machine: several login nodes, an unfit home folder, and logind."""

import shutil

import pytest

from fabric_kernel.common.requests import commands as commands_requests
from fabric_kernel.errors import TransientError, UsageError
from fabric_kernel.link import Destination, Link
from fabric_kernel.testing.machines import new_request
from tests.support.far_account import far_python, visible_folder
from tests.support.proxy import Proxy
from tests.support.ssh_user import User, echoed, failure, opened, say
from tests.support.sshd import Sshd


def program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def path_with(folder):
    return f"{folder}:{far_python().parent}:/usr/bin:/bin"


@pytest.fixture(scope="module")
def cluster():
    """Two nodes with one home folder and one host key. Their names are addresses, so none is looked up."""
    with visible_folder() as tools, Sshd(first="hostname 127.0.0.1", path=path_with(tools)) as one:
        same = [f"HostKey {one.folder}/host_key", f"AuthorizedKeysFile {one.authorized_keys}"]
        first = f'hostname 127.0.0.2 && mount --bind {one.home} "$HOME"'
        with Sshd(first=first, settings=same, path=path_with(tools)) as two:
            yield one, two, tools


@pytest.fixture
def balancer(cluster):
    one, _, tools = cluster
    program(tools, "ssh", "exit 255")
    with Proxy(one.port) as balancer:
        balancer.target = one.through(balancer).target
        yield balancer


async def test_a_dropped_link_goes_back_to_its_own_node(cluster, balancer):
    async with opened(balancer.target) as provider:
        link = Link(provider, await provider.create(new_request()), Destination())
        try:
            await link.open()
            with link.channel(commands_requests.run, argv=["cat"]) as channel:
                assert await echoed(channel, b"before") == b"before"
                balancer.upstream = cluster[1].port
                balancer.cut()
                assert await echoed(channel, b"after") == b"after"
            await link.stop_agent()
        finally:
            await link.close()


async def test_a_node_without_an_address_is_reached_from_another_or_left_alone(cluster, balancer):
    one, two, tools = cluster
    async with opened(balancer.target) as provider:
        machine = await provider.create(new_request())
        await say(provider, machine, "mkdir", "-p", f".cache/fabric-kernel/sandboxes/{machine.id}")
    machine.handle["endpoint"] = ""
    balancer.upstream = two.port
    async with opened(balancer.target) as provider:
        with pytest.raises(TransientError, match=r"runs on the node 127\.0\.0\.1"):
            await provider.attach(machine)
        assert await say(provider, machine, "echo", "ran") == ""

        shutil.copy(one.identity, key := two.new_folder() / "key")
        shutil.chown(key, two.user)
        trust = f"-F none -i {key} -p {one.port} -oUserKnownHostsFile={one.known_hosts}"
        program(tools, "ssh", f'exec /usr/bin/ssh {trust} "$@"')
        await provider.attach(machine)
        assert await say(provider, machine, "uname", "-n") == "127.0.0.1\n"


async def test_a_machine_that_was_replaced_is_not_waited_for(cluster, balancer):
    program(cluster[2], "getent", "exit 2")
    async with opened(balancer.target) as provider:
        machine = await provider.create(new_request())
        await say(provider, machine, "mkdir", "-p", f".cache/fabric-kernel/sandboxes/{machine.id}")
        machine.handle["node"] = "127.0.0.9"
        await provider.attach(machine)
        assert await say(provider, machine, "echo", "ran") == "ran\n"


@pytest.mark.parametrize(
    ("mount", "problem"), [("noexec,size=4G", "mounted noexec"), ("size=20M", "only 20 MB")]
)
async def test_an_unfit_home_folder_gives_way_to_scratch_space(visible_path, mount, problem):
    visible_path.chmod(0o777)
    program(visible_path, "shell", f'SCRATCH={visible_path} exec sh "$@"')
    first = f'mount -t tmpfs -o {mount},mode=777 none "$HOME"'
    with Sshd(first=first, shell=str(visible_path / "shell")) as host:
        async with opened(host.target, user := User()) as provider:
            assert (await provider.create(new_request())).home == f"{visible_path}/fabric-kernel"
        assert problem in user.notices[0] and "--home" in user.notices[0]
        assert problem in await failure(UsageError, host.target, home="~/mine")
        async with opened(host.target, home=f"{visible_path}/my own") as provider:
            assert (await provider.create(new_request())).home == f"{visible_path}/my own"


async def test_loginds_rules_are_named_and_the_agent_leaves_a_session_that_will_be_killed(visible_path):
    program(visible_path, "shell", 'XDG_SESSION_ID=7 exec sh "$@"')
    program(visible_path, "systemd-run", 'shift 3; case "$*" in *[$]*) exit 1;; esac; SCOPE=own exec "$@"')

    async def start(kills, lingers):
        settings = f"echo KillUserProcesses={kills}; echo RemoveIPC=yes"
        program(
            visible_path, "loginctl", f"case $1 in show-user) echo Linger={lingers};; *) {settings};; esac"
        )
        async with opened(host.target, user := User()) as provider:
            scope = await say(
                provider, await provider.create(new_request()), "sh", "-c", 'printf %s "$SCOPE"'
            )
        return scope, " ".join(user.notices)

    with Sshd(shell=str(visible_path / "shell"), path=path_with(visible_path)) as host:
        scope, said = await start("no", "no")
        assert not scope and "shared memory" in said and "enable-linger" in said
        assert await start("no", "no") == ("", "")
        assert "ends your processes" in (await start("yes", "no"))[1]
        assert await start("yes", "yes") == ("own", "")
