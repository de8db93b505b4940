"""What each adapter on a shared transport must do. One per transport passes the whole contract too."""

import dataclasses

import pytest

from fabric_kernel.errors import FabricError, SandboxGoneError
from fabric_kernel.providers import Machine
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import all_records
from fabric_kernel.sandbox.messages import execute_request
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.testing.faults import CUT_THE_LINK
from fabric_kernel.testing.machines import MachineContract, new_request
from tests.support.sdk_contract import SdkContract, say


async def value_of(sandbox, code, expression):
    reply = await sandbox.run_cell(execute_request(code, user_expressions={"it": expression}), lambda _: None)
    return reply.read()["user_expressions"]["it"]["data"]["text/plain"]


async def run_cells_across_a_cut(target, folder, cut=lambda: None):
    session = HostSession(folder, Reporter())
    sandbox = await startup.create(session, target)
    try:
        assert await value_of(sandbox, f"{CUT_THE_LINK}\nkept = 41", "cut_the_link() > 0") == "True"
        cut()
        assert await value_of(sandbox, "open('made.bin', 'wb').write(b'made')", "kept + 1") == "42"
    finally:
        await sandbox.end(Reason.STOP)
        session.close()
    assert (folder / "made.bin").read_bytes() == b"made" and not all_records()


def borrowed(contract, *names):
    return type("Borrowed", (), {name: vars(contract)[name] for name in names})


class ServiceContract(
    borrowed(MachineContract, "provider", "machine"),
    borrowed(
        SdkContract,
        *("service", "target", "create_with"),
        "test_a_wrong_key_is_named_but_never_shown",
        "test_a_missing_extra_names_the_install_command",
        "test_an_interrupted_create_leaves_nothing",
    ),
):
    async def test_a_failed_start_leaves_nothing(self, service, target, folder):
        service.fails_to_start = True
        with pytest.raises(FabricError):
            await startup.create(HostSession(folder, Reporter()), target)
        assert len(service.boxes) == 1 and not service.live and not all_records()

    async def test_a_lost_reply_makes_one_sandbox_which_its_id_alone_ends(self, service, provider):
        service.lost_create_replies = 1
        machine = await provider.create(new_request())
        assert (service.lost_create_replies, len(service.live)) == (0, 1)
        await provider.destroy(Machine(machine.id))
        with pytest.raises(SandboxGoneError):
            await provider.attach(dataclasses.replace(machine))
        assert not service.live


class PausingContract:
    async def test_an_idle_sandbox_pauses_and_wakes_with_its_processes(self, service, provider, machine):
        daemon = await say(provider, machine, "setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $!")
        service.expire()
        await provider.pause(machine)
        assert [entry.status for entry in await provider.list()] == ["paused"]
        await provider.attach(machine)
        assert await say(provider, machine, f"kill -0 {daemon} && echo alive") == "alive"


class ShortContract(ServiceContract):
    async def test_cells_run_across_a_cut_and_the_sandbox_ends(self, service, target, folder):
        await run_cells_across_a_cut(target, folder, service.cut_streams)
        assert not service.live
