"""Follows a job and collects it, from whichever process comes next: a kernel, a command or a watchdog."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fabric_kernel.common.requests import job as job_requests
from fabric_kernel.errors import FabricError, SandboxGoneError, SnapshotError, TransferError
from fabric_kernel.jobs.output import fetch_output
from fabric_kernel.jobs.record import Job
from fabric_kernel.jobs.results import fetch_results
from fabric_kernel.reporter import Reporter, printable
from fabric_kernel.sandbox import recorded, tasks
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import Record, read_record
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.remains import visit_remains
from fabric_kernel.sandbox.session import HostSession

CATALOG = "catalog.json"


class _Noting(Reporter):
    """Keeps notices in the job's record, for whoever waits for it."""

    def __init__(self, job: Job, reporter: Reporter) -> None:
        self._job, self._reporter = job, reporter

    def notice(self, text: str) -> None:
        with contextlib.suppress(OSError):  # A full disk must not keep a bill running.
            self._job.update(notices=[*dict.fromkeys([*self._job.notices, text])][-20:])

    def progress(self, text: str, done: float | None = None, total: float | None = None) -> None:
        self._reporter.progress(text, done, total)

    @property
    def can_ask(self) -> bool:
        return self._reporter.can_ask

    async def ask(self, prompt: str, *, secret: bool = False) -> str:
        return await self._reporter.ask(prompt, secret=secret)


def session_for(job: Job, reporter: Reporter) -> contextlib.closing[HostSession]:
    return contextlib.closing(HostSession(Path(job.project), _Noting(job, reporter)))


def sandbox_record(job: Job) -> Record | None:
    """None once the job's sandbox has ended, or has been left to the one ending."""
    record = read_record(job.sandbox_id) if job.sandbox_id else None
    return record if record and record.job == job.key else None


@contextlib.asynccontextmanager
async def reaching(session: HostSession, job: Job, *, with_files: bool) -> AsyncIterator[LiveSandbox]:
    """Raises `SandboxGoneError` if the job's agent has left."""
    if (record := sandbox_record(job)) is None:
        raise SandboxGoneError(f"Sandbox {job.sandbox_id} has ended.")
    with_files = with_files and os.path.isdir(record.workspace)  # It may be moved, or not mounted.
    async with recorded.visit(session, record, with_files=with_files) as sandbox:
        yield sandbox


async def look(session: HostSession, job: Job) -> None:
    """Fetch the output so far, and collect the job if it has ended."""
    if job.status == "starting":
        if job.has("watcher"):
            return
        _take_up_start(job)
    if job.status == "running" and not job.has("collector"):
        try:
            async with reaching(session, job, with_files=False) as sandbox:
                if await sandbox.while_reachable(fetch_output(job, sandbox, follow=False)) is None:
                    return
        except FabricError as error:
            if not _is_over(job, error):
                raise
    await collect(session, job)


async def follow(session: HostSession, job: Job, *, as_watcher: bool = False) -> None:
    """Fetch output and files as they come, and collect the job at its end."""
    while job.status == "starting" and not as_watcher and job.has("watcher"):
        await asyncio.sleep(0.2)
        job.refresh()
    _take_up_start(job)
    try:
        if job.status == "running" and not job.has("collector"):
            async with reaching(session, job, with_files=True) as sandbox:
                if as_watcher:
                    await sandbox.unowned.serve_proxy()
                    await _offer_packages(job, sandbox)
                await follow_in(job, sandbox)
    except FabricError as error:
        if not _is_over(job, error):
            raise
    await collect(session, job)


async def follow_in(job: Job, sandbox: LiveSandbox) -> None:
    leasing = asyncio.create_task(sandbox.unowned.keep_leased())
    try:
        await fetch_output(job, sandbox, follow=True)
    finally:
        await tasks.cancel(leasing)
    async with job.acting_as("collector"):
        if sandbox_record(job):
            await _take(job, sandbox)


async def cancel(session: HostSession, job: Job, grace: float) -> None:
    """Only asks for it. The job ends as any other."""
    try:
        async with reaching(session, job, with_files=False) as sandbox:
            await sandbox.while_reachable(sandbox.call(job_requests.cancel, grace=grace))
    except FabricError as error:
        if not _is_over(job, error):
            raise


async def collect(session: HostSession, job: Job, *, give_up: bool = False) -> None:
    """For a job that has ended, or whose agent has. With `give_up`, what is still there is not fetched."""
    async with job.acting_as("collector"):
        cause = "The process that was starting it ended." if job.status == "starting" else ""
        if (record := sandbox_record(job)) and not give_up:
            try:
                async with visit_remains(session, record) as (sandbox, cause):
                    await _take(job, sandbox, cause)
            except SandboxGoneError as error:
                cause = str(error)
        if not job.has_ended:
            ending = ("cancelled", "It was ended by force.") if give_up else ("lost", cause or "It is gone.")
            job.update(status=ending[0], reason=ending[1], seconds=time.time() - job.started)
        if record := sandbox_record(job):
            record.update(job="", kept=False)
            await recorded.end_recorded(session, record, Reason.FORCED)


def _take_up_start(job: Job) -> None:
    """The process that was starting it has gone. If it got as far as to let go, the sandbox knows more."""
    job.refresh()
    if job.status == "starting" and sandbox_record(job):
        job.update(status="running")


async def _offer_packages(job: Job, sandbox: LiveSandbox) -> None:
    """As its notebook did, for what a library imports only when it is needed."""
    with contextlib.suppress(FileNotFoundError):  # The notebook had nothing to offer.
        await sandbox.offer(json.loads((job.folder / CATALOG).read_bytes()))


def _is_over(job: Job, error: FabricError) -> bool:
    """Whether the link failed because the agent has left, or another process is ending the sandbox."""
    job.refresh()
    return isinstance(error, SandboxGoneError) or job.has_ended or job.has("collector")


async def _take(job: Job, sandbox: LiveSandbox, why_gone: str = "") -> None:
    """Output, variables and files come home, and only then does the sandbox end."""
    async with sandbox.unowned.held_for_collection():
        if not job.has_ended:
            job.update(**await _outcome(job, sandbox, why_gone))
        await sandbox.unowned.bring_files_home()
    (job.folder / CATALOG).unlink(missing_ok=True)
    await sandbox.unowned.end()


async def _outcome(job: Job, sandbox: LiveSandbox, why_gone: str) -> dict[str, Any]:
    end = await fetch_output(job, sandbox, follow=True)
    assert end
    changes: dict[str, Any] = {"status": end["status"], "seconds": end["seconds"]}
    changes["reason"] = printable(end["reason"][:2000])
    if end["status"] == "lost":
        changes |= {"reason": why_gone or changes["reason"], "seconds": time.time() - job.started}
    if end["results"]:
        changes |= await _results(job, sandbox, end["results"])
    return changes


async def _results(job: Job, sandbox: LiveSandbox, results: job_requests.Results) -> dict[str, Any]:
    try:
        return await fetch_results(job, sandbox, results)
    except (SnapshotError, TransferError, OSError) as error:
        raise SnapshotError(
            f"The variables of job '{job.name}' could not come home, and stay in its sandbox. {error} "
            f"`%fabric cancel {job.name} --force` gives them up."
        ) from error
