"""The `slurm` provider."""

from __future__ import annotations

import asyncio
import functools
import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.config.log import log
from fabric_kernel.config.target import Target
from fabric_kernel.errors import ProviderError, SandboxGoneError, TransientError, UsageError
from fabric_kernel.providers.contract import LEASE_SECONDS, Host, Machine, Process, Provider, Request
from fabric_kernel.providers.retry import with_retries
from fabric_kernel.providers.slurm.login_node import LoginNode
from fabric_kernel.providers.slurm.queue import Job, Queue
from fabric_kernel.providers.slurm.request import job_flags
from fabric_kernel.providers.ssh import Remote, Route, account

IDLE_SECONDS = LEASE_SECONDS
"""A job that has run no process for this long ends by itself, as when its host has gone."""
_LONGEST_POLL_SECONDS = 10.0
_SAVE_SECONDS = 180.0

# $1 is the user's --python. Without any Python the batch script waits, so that a step can report that.
_WITH_PYTHON = (
    'given=$1; shift; for p in "$given" python3 python; do '
    'command -v "$p" >/dev/null && exec "$p" -IS -c "$@"; done; [ "$2" = serve ] && sleep 60; '
    'echo "the node has no Python on its PATH. Name one with --python PATH." >&2; exit 127'
)
# The agent removes these itself, unless Slurm ends it first. A private workspace may hold results.
_REMOVE_SANDBOX_FILES = """
cd "${1:-${XDG_CACHE_HOME:-$HOME/.cache}/fabric-kernel}/sandboxes/$2" || exit 0
for name in *; do [ "$name" = workspace ] || rm -rf -- "$name"; done
rmdir workspace; rmdir "$PWD"
"""


class SlurmProvider(Provider):
    name = "slurm"
    summary = "a Slurm job, from this login node or as slurm://[user@]login[:port]"
    options = frozenset(
        {"identity", "ssh_config", "home", "queue", "account", "slurm", "cpus", "memory", "gpu"}
    )
    isolated = False
    shares_network = True
    disk_lasts = True

    def __init__(self, target: Target, host: Host) -> None:
        super().__init__(target, host)
        self._submissions: dict[str, asyncio.Task[None]] = {}
        self._never_submitted: set[str] = set()
        """Sandboxes whose `destroy` needs no login, which may be the very thing that failed."""

    @functools.cached_property
    def _login(self) -> LoginNode:
        target = self.target
        route = Route.checked(target.address, target.identity, target.ssh_config) if target.address else None
        return LoginNode(Remote(route, self.host.reporter) if route else None)

    @property
    def _queue(self) -> Queue:
        return Queue(self._login)

    def why_unusable(self) -> str | None:
        if self.target.address or shutil.which("sbatch"):
            return None
        return "This computer has no `sbatch`. Name the cluster's login node: slurm://[user@]login."

    def check_options(self) -> None:
        super().check_options()
        job_flags(self.target)
        if self._login.remote is None and (self.target.identity or self.target.ssh_config):
            raise UsageError("--identity and --ssh-config need a login node. Write slurm://[user@]login.")

    async def create(self, request: Request) -> Machine:
        login, reporter, wanted = self._login, self.host.reporter, self.target.home
        self._never_submitted.add(request.id)
        reporter.progress(f"Connecting to {login.name}" if login.remote else "Submitting a Slurm job")
        facts = await account.ask(login.spawn, account.FIND_HOME, wanted or "", *account.SHARED_FALLBACKS)
        home = account.chosen_home(facts, wanted, login.name, reporter)
        self._never_submitted.remove(request.id)
        # An interrupt must not lose sight of a job that is being submitted: `destroy` waits for this.
        self._submissions[request.id] = asyncio.create_task(self._submit(request.id))
        await asyncio.shield(self._submissions[request.id])
        job = await self._until_running(request.id)
        reporter.progress(f"Slurm job {job.id} has started on {job.node}")
        handle = {"job": job.id, "node": job.node}
        return Machine(request.id, handle, deadline=job.deadline, ttl_ends=self._ttl_ends(job), home=home)

    async def attach(self, machine: Machine) -> None:
        await self._login.reconnect()
        job = await self._living(machine)
        if not job.is_running:
            raise TransientError(f"Slurm job {job.id} is {job.state.lower()}. Wait until it runs.")
        machine.handle, machine.deadline = {"job": job.id, "node": job.node}, job.deadline

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        if not machine.handle:
            await self.attach(machine)
        # `srun` holds output back until a line ends, unless it is unbuffered.
        return await self._login.spawn(
            [*_step(machine), "--unbuffered", *self._in_job("run", machine.id, *argv)]
        )

    async def destroy(self, machine: Machine) -> None:
        if submission := self._submissions.pop(machine.id, None):
            await asyncio.gather(submission, return_exceptions=True)
        if machine.id in self._never_submitted:
            return
        await with_retries(lambda: self._queue.cancel(machine.id))
        if machine.handle:
            await self._login.run("sh", "-c", _REMOVE_SANDBOX_FILES, "sh", machine.home or "", machine.id)

    def way_to_disk(self, machine: Machine) -> tuple[Target, Machine]:
        """The login node sees the jobs' folders, and has no queue."""
        target = self.target
        login = Target("ssh", target.address, identity=target.identity, ssh_config=target.ssh_config)
        way = login if target.address else Target("command", exec="env")
        return way, Machine(machine.id, home=machine.home)

    def terminal_command(self, machine: Machine, argv: Sequence[str]) -> Sequence[str]:
        return self._login.terminal_command([*_step(machine), "--pty", *argv])

    async def close(self) -> None:
        if "_login" in vars(self):
            await self._login.close()

    def _ttl_ends(self, job: Job) -> float | None:
        """Time in the queue does not count, and the last of the job's time is for saving."""
        now, ttl = time.time(), self.target.ttl
        ahead = job.deadline and job.deadline - min(_SAVE_SECONDS, (job.deadline - now) / 4)
        return min(filter(None, (ahead, ttl and now + ttl)), default=None)

    def _in_job(self, *arguments: str) -> list[str]:
        source = Path(__file__).with_name("in_job.py").read_text(encoding="utf-8")
        return ["sh", "-c", _WITH_PYTHON, "sh", self.target.python or "", source, *arguments]

    async def _submit(self, name: str) -> None:
        script = f"exec {shlex.join(self._in_job('serve', name, str(IDLE_SECONDS)))}"
        try:
            await self._queue.submit(name, job_flags(self.target), script)
        except TransientError:
            # Only the reply may have been lost. A second submission could make a second job.
            if not await with_retries(lambda: self._queue.find(name)):
                raise
        except (ProviderError, UsageError):
            self._never_submitted.add(name)
            raise

    async def _until_running(self, name: str) -> Job:
        pause = 0.2
        while True:
            try:
                job = await self._queue.find(name)
            except TransientError as error:  # A dropped connection must not cost the job its turn.
                self.host.reporter.progress(f"Waiting for Slurm. {error}")
            else:
                if job is None or job.has_ended:
                    raise ProviderError(
                        f"{job.ending if job else 'The Slurm job has ended.'} It never ran a cell: "
                        "try again, and keep its messages with --slurm '--output=FILE'."
                    )
                log.debug("Slurm job %s is %s (%s)", job.id, job.state, job.reason)
                if job.is_running:
                    return job
                if job.can_never_start:
                    raise UsageError(
                        f"Slurm would never start this job ({job.reason}), so Fabric withdrew it. "
                        f"Ask for less, or for another --queue or --account. {await self._queue.offer()}"
                    )
                reason = "" if job.reason == "None" else f" ({job.reason})"
                self.host.reporter.progress(
                    f"Slurm job {job.id} is {job.state.lower()}{reason}. An interrupt withdraws it"
                )
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, _LONGEST_POLL_SECONDS)

    async def _living(self, machine: Machine) -> Job:
        job = await self._queue.find(machine.id)
        if job and not job.has_ended:
            return job
        if job is None and machine.deadline and machine.deadline < time.time():
            raise SandboxGoneError("Its Slurm job reached its time limit.")
        raise SandboxGoneError(job.ending if job else "Its Slurm job has ended.")


def _step(machine: Machine) -> list[str]:
    """`srun` for one task beside the batch script. Without `--overlap` it would wait for other steps."""
    job, node = machine.handle["job"], machine.handle["node"]
    return [
        "srun",
        f"--jobid={job}",
        f"--nodelist={node}",
        "-N1",
        "-n1",
        "--overlap",
        "--mpi=none",
        "--quiet",
    ]
