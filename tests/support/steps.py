"""Stops a create or a handoff at a chosen step. As a program, it is a host that is killed there."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from fabric_kernel.config.target import Target
from fabric_kernel.link import Link
from fabric_kernel.sandbox.lifetime.claim import Claim
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.supervisor import moves
from fabric_kernel.supervisor.frontend import Frontend
from fabric_kernel.supervisor.supervisor import Supervisor

STEPS = {
    "asking for the machine": (Claim, "create"),
    "starting the agent": (Link, "open"),
    "starting the kernel": (LiveSandbox, "start_kernel"),
    "saving": (LiveSandbox, "save"),
    "fetching": (LiveSandbox, "fetch"),
    "sending": (LiveSandbox, "stock"),
    "loading": (LiveSandbox, "load"),
    "stopping the old agent": (Link, "stop_agent"),
    "destroying the old machine": (Claim, "destroy"),
}


def at_step(monkeypatch, step, act):
    """Calls `act` once, as soon as that step has to wait, or else when it is done."""
    owner, name = STEPS[step]
    original = getattr(owner, name)

    async def wrapper(*arguments, **options):
        monkeypatch.setattr(owner, name, original)
        asyncio.get_running_loop().call_soon(act)
        result = await original(*arguments, **options)
        await asyncio.sleep(0)
        return result

    monkeypatch.setattr(owner, name, wrapper)


def new_supervisor(folder):
    frontend = Frontend()
    return Supervisor(HostSession(folder, frontend), frontend)


async def run(supervisor, code):
    """What the code printed."""
    said = []
    reply = await supervisor.sandbox.kernel.execute(code, lambda message: said.append(message.read()))
    assert reply.read()["status"] == "ok", said
    return "".join(content.get("text", "") for content in said)


async def hand_off(supervisor, target):
    await moves.handoff(supervisor, target, strict=False, trust=True, keep_old=None)


async def _die_in_a_handoff(step, target):
    supervisor = new_supervisor(Path.cwd())
    await moves.use(supervisor, target)
    await run(supervisor, "x = 1; open('last.bin', 'wb').write(bytes(50_000))")
    at_step(pytest.MonkeyPatch(), step, lambda: os.kill(os.getpid(), signal.SIGKILL))
    await hand_off(supervisor, target)


if __name__ == "__main__":
    asyncio.run(_die_in_a_handoff(sys.argv[1], Target.from_json(json.loads(sys.argv[2]))))
