"""A provider whose machines are folders, each the home of its own processes."""

import asyncio
import contextlib
import os
import shutil
import sys
from pathlib import Path

import psutil

from fabric_kernel.errors import SandboxGoneError
from fabric_kernel.providers import Listing, LocalProcess, Machine, Provider


class FolderProvider(Provider):
    name = "folder"
    summary = "a scratch folder on this computer"
    isolated = False

    @property
    def machines(self):
        """Apart for each owner, so that `list` and `fabric gc` never see another's."""
        return Path(os.environ["FOLDER_ROOT"]).absolute() / self.host.owner

    def why_unusable(self):
        if not os.environ.get("FOLDER_ROOT"):
            return "FOLDER_ROOT is not set. Set it to a folder for the sandboxes."
        return None

    async def create(self, request):
        # Named after the request, so a second try makes no second machine.
        (self.machines / request.id).mkdir(mode=0o700, parents=True, exist_ok=True)
        return Machine(request.id)

    async def attach(self, machine):
        if not (self.machines / machine.id).is_dir():
            raise SandboxGoneError("Its folder was deleted.")

    async def spawn(self, machine, argv):
        await self.attach(machine)
        home = str(self.machines / machine.id)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
        env = {"HOME": home, "PATH": path, "LANG": "C.UTF-8", "FOLDER_MACHINE": home}
        return await LocalProcess.start(argv, env=env, cwd=home)

    async def list(self):
        return [Listing(Machine(home.name), "running") for home in self.machines.glob("*")]

    async def destroy(self, machine):
        await asyncio.to_thread(remove, self.machines / machine.id)


def remove(home):
    while processes := list(processes_of(home)):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    shutil.rmtree(home, ignore_errors=True)


def processes_of(home):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FOLDER_MACHINE") == str(home):
                yield process
