"""The base of `subprocess` on Windows. It needs no keeper: the agent's job holds all that cells start."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.common.layout import AGENT_PID_FILE, socket_folder
from fabric_kernel.errors import SandboxGoneError
from fabric_kernel.providers.contract import Listing, Machine, Process, Provider, Request
from fabric_kernel.providers.kept import until_ended
from fabric_kernel.providers.processes import LocalProcess

_CLOCK_SLACK_SECONDS = 60


class WindowsProvider(Provider):
    """A machine is the folder that has its agent's address, and a mark there of whose it is."""

    local = True

    @abstractmethod
    def launcher(self, request: Request) -> tuple[list[str], dict[str, str]]:
        """What goes before each command, and the environment to start it in."""

    def python_command(self, program: str, python: str) -> list[str]:
        return [python or sys.executable, "-I", "-c", program]

    async def create(self, request: Request) -> Machine:
        mark = self._mark(request.id)
        mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()
        return Machine(request.id)

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        await self.attach(machine)
        prefix, env = self.launcher(Request(machine.id))
        return await LocalProcess.start([*prefix, *argv], env=env, cwd=os.path.abspath(os.sep))

    async def attach(self, machine: Machine) -> None:
        import psutil

        with contextlib.suppress(FileNotFoundError):
            if self._mark(machine.id).stat().st_mtime > psutil.boot_time() - _CLOCK_SLACK_SECONDS:
                return
        raise SandboxGoneError("Its processes have ended.")

    async def list(self) -> Sequence[Listing]:
        mark, found = self._mark("*"), []
        for path in sorted(mark.parent.parent.glob(f"*/{mark.name}")):
            with contextlib.suppress(SandboxGoneError):
                await self.attach(machine := Machine(path.parent.name))
                found.append(Listing(machine, "running"))
        return found

    async def destroy(self, machine: Machine) -> None:
        import psutil

        folder = Path(socket_folder(machine.id))
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            agent = psutil.Process(int((folder / AGENT_PID_FILE).read_text()))
            if machine.id in agent.cmdline()[-1]:  # That number may be another program's by now.
                doomed = [agent, *agent.children(recursive=True)]
                agent.kill()
                await until_ended([process.pid for process in doomed])
        shutil.rmtree(folder, ignore_errors=True)

    def _mark(self, sandbox_id: str) -> Path:
        return Path(socket_folder(sandbox_id), f"owner-{self.host.owner}")
