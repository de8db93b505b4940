"""Wherever a command of the user's runs a process with stdin and stdout: `srun`, `lxc exec`, ..."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Sequence

from fabric_kernel.errors import UnavailableError, UsageError
from fabric_kernel.providers.contract import Machine, Process, Provider, Request
from fabric_kernel.providers.kept import harmless_environment
from fabric_kernel.providers.processes import LocalProcess

PLACEHOLDER = "{}"

# How any launcher finds the user's own settings and logins. None of these holds a key itself.
_OF_THE_ACCOUNT = (
    *("HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "SSH_AUTH_SOCK", "KRB5CCNAME", "KRB5_CONFIG"),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"),
    *("SYSTEMROOT", "USERPROFILE", "APPDATA", "LOCALAPPDATA", "PROGRAMDATA", "COMSPEC", "PATHEXT", "TEMP"),
)
# By launcher, how the names of its own variables begin.
_OF_A_LAUNCHER = {
    **dict.fromkeys(("srun", "salloc"), ("SLURM_", "SRUN_", "SALLOC_")),
    **dict.fromkeys(("kubectl", "oc"), ("KUBECONFIG", "AWS_", "CLOUDSDK_")),  # For their login plugins.
    **dict.fromkeys(("lxc", "incus"), ("LXD_", "INCUS_")),
    **dict.fromkeys(("apptainer", "singularity"), ("APPTAINER_", "SINGULARITY_")),
    **dict.fromkeys(("conda", "mamba", "micromamba"), ("CONDA_", "MAMBA_")),
    "docker": ("DOCKER_",),
    "podman": ("CONTAINER_", "CONTAINERS_"),
    "gcloud": ("CLOUDSDK_", "GOOGLE_APPLICATION_CREDENTIALS"),
    "aws": ("AWS_",),
    "az": ("AZURE_",),
    "qrsh": ("SGE_",),
    "bsub": ("LSF_", "LSB_"),
    "limactl": ("LIMA_",),
}


class CommandProvider(Provider):
    """Fabric's command follows `--exec` as separate arguments, or replaces `{}` as one line of shell."""

    name = "command"
    summary = "wherever --exec 'ARGV' runs a process"
    options = frozenset({"exec"})
    isolated = False
    owns_machine = False
    disk_lasts = True

    def check_options(self) -> None:
        super().check_options()
        self._launcher()

    def _launcher(self) -> Sequence[str]:
        try:
            words = shlex.split(self.target.exec or "")
        except ValueError as error:
            raise UsageError(f"Can't read --exec: {str(error).lower()}. Quote it as for a shell.") from None
        if not words:
            raise UsageError("The provider `command` needs --exec, as in --exec 'lxc exec lab --'.")
        return words

    async def create(self, request: Request) -> Machine:
        # No trial run: with a scheduler, that would mean waiting in its queue twice.
        program, *arguments = self._launcher()
        path = shutil.which(os.path.expanduser(program))
        if path is None:
            raise UnavailableError(
                f"Can't find `{program}`, which --exec names. Install it, or give its path."
            )
        if os.path.basename(program) == "srun":
            arguments.insert(0, "--unbuffered")  # Or it holds the link's bytes back until a line ends.
        # A reconnection may come from a process with another folder and PATH.
        return Machine(request.id, {"launcher": [os.path.abspath(path), *arguments], "folder": os.getcwd()})

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        launcher = machine.handle.get("launcher") or self._launcher()
        if PLACEHOLDER in launcher:
            command = [shlex.join(argv) if word == PLACEHOLDER else word for word in launcher]
        else:
            command = [*launcher, *argv]
        folder = machine.handle.get("folder", "")
        return await LocalProcess.start(
            command, env=self._environment(launcher), cwd=folder if os.path.isdir(folder) else None
        )

    def _environment(self, launcher: Sequence[str]) -> dict[str, str]:
        """Only what the launcher needs and what `--env` forwards: `srun` and others pass it all to cells."""
        program = os.path.splitext(os.path.basename(launcher[0]))[0]
        prefixes = _OF_A_LAUNCHER.get(program, ())
        named = {*_OF_THE_ACCOUNT, *(each.name for each in self.target.env if each.value is None)}
        return harmless_environment() | {
            name: value for name, value in os.environ.items() if name in named or name.startswith(prefixes)
        }

    async def destroy(self, machine: Machine) -> None:
        """Do nothing: the machine is the user's, and this provider made nothing on it."""
