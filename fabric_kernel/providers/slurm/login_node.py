"""Where Slurm's commands run: on this computer, or on a login node over SSH."""

from __future__ import annotations

import asyncio
import os
import re
import sys
from collections.abc import Sequence

from fabric_kernel.errors import TransientError, UnavailableError
from fabric_kernel.providers.contract import Process
from fabric_kernel.providers.processes import Finished, LocalProcess, run_to_end
from fabric_kernel.providers.ssh import Remote
from fabric_kernel.providers.ssh.shell import CONNECTION_LOST

_ANSWER_SECONDS = 120
_NOT_FOUND = 127

# A job inherits sbatch's variables, and gets none of the user's secrets unless --env names them.
_INHERITED = re.compile(
    r"PATH|LD_LIBRARY_PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|SCRATCH|KRB5CCNAME|XDG_(CACHE|DATA)_HOME"
    r"|MODULE\w+|LMOD_\w+|SLURM_CONF(_SERVER)?|SBATCH_\w+"
)
# Many clusters put Slurm on PATH only in a login shell. The user's defaults must not hide a job.
_WITH_SLURM = """
command -v sbatch >/dev/null ||
    eval "$(bash -lc 'set -o posix; export -p >&3' 3>&1 >/dev/null 2>&1 </dev/null)"
unset SLURM_CLUSTERS SBATCH_WAIT SBATCH_ARRAY_INX SLURM_LABELIO
for name in ACCOUNT PARTITION QOS STATE INTERACTIVE; do unset SQUEUE_$name SCANCEL_$name; done
cd
case $1 in squeue|scancel) set -- "$@" --user="$(id -un)";; esac
exec "$@"
"""


class LoginNode:
    def __init__(self, remote: Remote | None) -> None:
        self.remote = remote
        self.name = str(remote.route.address) if remote else "this computer"

    async def spawn(self, argv: Sequence[str]) -> Process:
        """`squeue` and `scancel` see only the user's own jobs."""
        argv = _with_slurm(argv)
        return await (
            self.remote.spawn(argv) if self.remote else LocalProcess.start(argv, env=_environment())
        )

    async def run(self, *argv: str) -> Finished:
        """Run one of Slurm's commands. After a `TransientError` it may have taken effect."""
        process = await self.spawn(argv)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                finished = await run_to_end(process)
        except TimeoutError:
            await self.close()
            raise TransientError(f"`{argv[0]}` on {self.name} does not answer. Try again later.") from None
        if finished.code == _NOT_FOUND:
            raise UnavailableError(f"{self.name} has no `{argv[0]}`. Name a login node: slurm://HOST.")
        if (
            finished.code == CONNECTION_LOST
            and self.remote
            and not finished.stderr.startswith(argv[0].encode())
        ):
            raise TransientError(f"The connection to {self.name} closed. Check the network.")
        return finished

    def terminal_command(self, argv: Sequence[str]) -> list[str]:
        if self.remote:
            return self.remote.terminal_command(_with_slurm(argv))
        variables = (f"{name}={value}" for name, value in _environment().items())
        return ["env", "-i", f"TERM={os.environ.get('TERM', 'dumb')}", *variables, *_with_slurm(argv)]

    async def reconnect(self) -> None:
        if self.remote:
            await self.remote.reconnect()

    async def close(self) -> None:
        if self.remote:
            await self.remote.close()


def _with_slurm(argv: Sequence[str]) -> list[str]:
    return ["sh", "-c", _WITH_SLURM, "sh", *argv]


def _environment() -> dict[str, str]:
    """The kernel's own Python comes first on PATH: the nodes usually share its disk."""
    kept = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    return kept | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])}
