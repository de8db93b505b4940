"""Wherever a command of the user's runs a process with stdin and stdout: `srun`, `lxc exec`, ..."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence

from fabric_kernel.errors import UnavailableError, UsageError
from fabric_kernel.providers.contract import Machine, Process, Provider, Request
from fabric_kernel.providers.processes import LocalProcess

PLACEHOLDER = "{}"


class CommandProvider(Provider):
    """Fabric's command follows `--exec` as separate arguments, or replaces `{}` as one line of shell."""

    name = "command"
    summary = "wherever --exec 'ARGV' runs a process"
    options = frozenset({"exec"})
    isolated = False
    owns_machine = False

    def check_options(self) -> None:
        super().check_options()
        self._launcher()

    def _launcher(self) -> Sequence[str]:
        try:
            words = shlex.split(self.target.exec or "")
        except ValueError as error:
            raise UsageError(f"Can't read --exec: {str(error).lower()}. Quote it as for a shell.") from None
        if not words:
            raise UsageError("The provider `command` needs --exec, as in --exec 'srun --gres=gpu:1'.")
        return words

    async def create(self, request: Request) -> Machine:
        # No trial run: with a scheduler, that would mean waiting in its queue twice.
        program, *arguments = self._launcher()
        path = shutil.which(os.path.expanduser(program))
        if path is None:
            raise UnavailableError(
                f"Can't find `{program}`, which --exec names. Install it, or give its path."
            )
        # A reconnection may come from a process with another folder and PATH.
        return Machine(request.id, {"launcher": [os.path.abspath(path), *arguments], "folder": os.getcwd()})

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        launcher = machine.handle.get("launcher") or self._launcher()
        if PLACEHOLDER in launcher:
            command = [shlex.join(argv) if word == PLACEHOLDER else word for word in launcher]
        else:
            command = [*launcher, *argv]
        folder = machine.handle.get("folder", "")
        return await LocalProcess.start(command, cwd=folder if os.path.isdir(folder) else None)

    async def destroy(self, machine: Machine) -> None:
        """The place is the user's, and Fabric made nothing there that this provider could end."""
