"""Drives a supervisor in this process, and strikes at a step. As a program, it is a host killed there."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

from fabric_kernel.config.target import Target
from fabric_kernel.sandbox.messages import execute_request
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.steps import SandboxStep
from fabric_kernel.supervisor import moves
from fabric_kernel.supervisor.frontend import Frontend
from fabric_kernel.supervisor.supervisor import Supervisor

STEPS = list(SandboxStep)
ENDING_STEPS = STEPS[STEPS.index(SandboxStep.LAST_SNAPSHOT) :]


class Listener(Frontend):
    def __init__(self):
        self.notices, self.printed = [], ""

    def notice(self, text):
        self.notices.append(text)

    def relay(self, message):
        self.printed += message.read().get("text", "")

    def said(self, words):
        return any(words in notice for notice in self.notices)


def at_step(session, step, act):
    """Calls `act` once, as soon as that step, or one after it, has to wait."""

    def on_step(begun):
        if begun == step:
            unsubscribe()
            asyncio.get_running_loop().call_soon(act)

    unsubscribe = session.on_step.subscribe(on_step)


def new_supervisor(folder, clock=None):
    frontend = Listener()
    return Supervisor(HostSession(folder, frontend, clock=clock), frontend)


async def run(supervisor, code):
    """Runs a cell, and returns what it printed."""
    supervisor.frontend.printed = ""
    async with supervisor.turn(supervisor.cell + 1):
        sandbox = await supervisor.ready()
        reply = await supervisor.run_cell(sandbox, execute_request(code), lambda: None, hidden=False)
    assert reply.read()["status"] == "ok", reply.read()
    return supervisor.frontend.printed


async def hand_off(supervisor, target):
    await moves.handoff(supervisor, target, strict=False, trust=True, keep_old=None)


async def _die_in_a_handoff(step, target):
    supervisor = new_supervisor(Path.cwd())
    await moves.use(supervisor, target)
    await run(supervisor, "x = 1; open('last.bin', 'wb').write(bytes(50_000))")
    await run(supervisor, "import atexit; atexit.register(lambda: open('exited', 'a').write('once'))")
    at_step(supervisor.session, step, lambda: os.kill(os.getpid(), signal.SIGKILL))
    await hand_off(supervisor, target)


if __name__ == "__main__":
    asyncio.run(_die_in_a_handoff(sys.argv[1], Target.from_json(json.loads(sys.argv[2]))))
