"""Submits, looks up and cancels jobs. A job's name is its sandbox's id."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fabric_kernel.errors import FabricError, ProviderError, QuotaError, TransientError, UsageError
from fabric_kernel.providers.slurm.login_node import LoginNode
from fabric_kernel.providers.ssh.shell import printable

_WAITING = {"PENDING", "CONFIGURING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"}
_ENDINGS = {
    "TIMEOUT": "reached its time limit",
    "CANCELLED": "was cancelled",
    "PREEMPTED": "was preempted",
    "OUT_OF_MEMORY": "ran out of memory",
    "NODE_FAIL": "lost its node",
    "FAILED": "failed",
}
# Slurm accepts such a job, and leaves it pending for ever.
_HOPELESS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)|DependencyNeverSatisfied"
    r"|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+|MaxMemPerLimit"
)
_NO_CONTROLLER = re.compile(r"contact slurm controller|timed out|temporarily unavailable", re.IGNORECASE)
_DURATION = re.compile(r"(?:(?:([0-9]+)-)?([0-9]+):)?([0-9]+):([0-9]+)")
_LIST_NODES = ("sinfo", "--noheader", "--format=%R: %c CPUs, %m MB, %G, up to %l;")


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    reason: str
    """Why it is pending."""
    node: str
    deadline: float | None
    """When a running job reaches its time limit, by this computer's clock."""

    @property
    def is_running(self) -> bool:
        return self.state == "RUNNING"

    @property
    def has_ended(self) -> bool:
        return not (self.is_running or self.state in _WAITING)

    @property
    def can_never_start(self) -> bool:
        return self.state == "PENDING" and bool(_HOPELESS.fullmatch(self.reason))

    @property
    def ending(self) -> str:
        state = "TIMEOUT" if self.reason == "TimeLimit" else self.state
        return f"Slurm job {self.id} {_ENDINGS.get(state, 'has ended')}."


class Queue:
    def __init__(self, login: LoginNode) -> None:
        self._login = login

    async def submit(self, name: str, flags: Sequence[str], script: str) -> None:
        """Runs `sbatch` once. After a `TransientError`, the job may exist."""
        fixed = [f"--job-name={name}", "--no-requeue", f"--wrap={script}"]
        code, _, stderr = await self._login.run("sbatch", *flags, *fixed)
        if code:
            raise await self._refusal(stderr.decode(errors="replace"))

    async def find(self, name: str) -> Job | None:
        """None once Slurm has forgotten the job, some minutes after its end."""
        asked = time.time()
        flags = ["--noheader", "--all", "--states=all", f"--name={name}", "--format=job|%A|%T|%B|%L|%r"]
        for line in (await self._checked("squeue", *flags)).splitlines():
            if line.startswith("job|") and len(fields := printable(line, 1000).split("|", 5)) == 6:
                _, job_id, state, node, left, reason = fields
                seconds = _seconds(left)
                return Job(job_id, state, reason, node, None if seconds is None else asked + seconds)
        return None

    async def cancel(self, name: str) -> None:
        await self._checked("scancel", "--quiet", f"--name={name}")

    async def offer(self) -> str:
        """A sentence on what the cluster's partitions have."""
        listed = (await self._login.run(*_LIST_NODES)).stdout.decode(errors="replace")
        partitions = printable(listed.replace("(null), ", "no GPUs, ")[:400], 400).rpartition(";")[0]
        return f"Partitions: {partitions}." if partitions else "`sinfo` lists the partitions."

    async def _checked(self, *argv: str) -> str:
        code, stdout, stderr = await self._login.run(*argv)
        if code:
            said = printable(stderr).rstrip(".")
            raise TransientError(f"`{argv[0]}` failed on {self._login.name}: {said}. Check that Slurm is up.")
        return stdout.decode(errors="replace")

    async def _refusal(self, stderr: str) -> FabricError:
        said = re.sub(r"sbatch: (error: )?|Batch job submission failed: |Try \"sbatch --help.*", "", stderr)
        said = printable("; ".join(filter(None, map(str.strip, said.splitlines()))), 300).rstrip(".")
        refused = f"Slurm refused the job: {said or 'no reason given'}."
        if _NO_CONTROLLER.search(said):
            return TransientError(f"Slurm does not answer: {said}. Try again later.")
        if re.search(r"(unrecognized|invalid|ambiguous) option|option .* requires|Script arguments", said):
            return UsageError(f"{refused} Correct --slurm.")
        if re.search(r"accounting/QOS policy", said):
            return QuotaError(f"{refused} Ask for less, or wait for your other jobs.")
        for pattern, fix in (
            ("account", None),
            ("partition (name )?specified", "Correct --queue."),
            ("gres|generic resource", "Correct --gpu."),
            ("time limit", "Correct --ttl."),
            ("node configuration|memory|cpu|processors", "Check --cpus, --memory, --gpu and --queue."),
        ):
            if re.search(pattern, said, re.IGNORECASE):
                advice = f"{fix} {await self.offer()}" if fix else "Check --account and --queue."
                return UsageError(f"{refused} {advice}")
        return ProviderError(f"{refused} Check the options, or ask the cluster's staff.")


def _seconds(duration: str) -> int | None:
    """From `[[DAYS-]HOURS:]MINUTES:SECONDS`. None for `UNLIMITED` and the like."""
    if not (found := _DURATION.fullmatch(duration)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
