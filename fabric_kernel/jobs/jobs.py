"""One process's hold on jobs: it starts them, and follows those that it started for as long as it lives."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fabric_kernel.common.requests import job as job_requests
from fabric_kernel.config.home import write_atomically
from fabric_kernel.config.log import explain, log
from fabric_kernel.config.target import Target
from fabric_kernel.errors import ConflictError, FabricError, NotFoundError, SandboxError
from fabric_kernel.jobs import collection
from fabric_kernel.jobs.output import fetch_output
from fabric_kernel.jobs.record import Job, all_jobs, free_name, names_lock
from fabric_kernel.jobs.results import remove_job
from fabric_kernel.link.answers import checked
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.waiting_watchdog import WaitingWatchdog
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import execute_request
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks, cancel

_WATCHDOG = "fabric_kernel.jobs.watchdog"
_WITHDRAWN = "withdrawn"
_POLL_SECONDS = 0.3


class Jobs:
    def __init__(self, session: HostSession) -> None:
        self._session, self._tasks = session, Tasks(session.reporter)
        self._own: dict[str, tuple[LiveSandbox, asyncio.Task[None]]] = {}
        self._beside: list[asyncio.Task[None]] = []

    async def start(
        self,
        name: str | None,
        target: Target,
        code: str,
        send_inputs: Callable[[LiveSandbox], Awaitable[None]],
        *,
        outputs: list[str],
        trust: bool,
    ) -> Job:
        """Returns once the job needs this process no more. After a failure nothing is left of it."""
        session = self._session
        job = Job("", str(session.root), str(session.folder), target.provider, target.label, outputs, trust)
        async with contextlib.AsyncExitStack() as undo:
            job.folder.mkdir()
            undo.callback(remove_job, session, job)
            lock = job.try_lock("watcher")
            assert lock
            undo.callback(lock.release)
            self._register(job, name)
            sandbox = await _unless_withdrawn(job, startup.create(session, target, is_job=True))
            undo.push_async_callback(sandbox.discard)
            sandbox.listen(lambda message: None)
            await send_inputs(sandbox)
            await sandbox.operate(job_requests.install_imports, code=code)
            watchdog = WaitingWatchdog(job.key, _WATCHDOG)
            undo.callback(watchdog.dismiss)
            job.update(sandbox_id=sandbox.id)
            until = await sandbox.unowned.begin(job.key)
            cell = await self._send(job, sandbox, code, until)
            undo.push_async_callback(cancel, cell)
            job.update(status="running", started=time.time(), until=until)
            undo.pop_all()
        if not sandbox.unowned.keeps_results:
            session.reporter.notice(
                f"The results of job '{job.name}' end with its sandbox. Have this computer online by then."
            )

        async def follow() -> None:
            try:
                await self._follow(job, sandbox)
            finally:
                del self._own[job.key]
                await cancel(cell)
                await sandbox.leave()
                lock.release()
                (watchdog.start if collection.sandbox_record(job) else watchdog.dismiss)()

        with session.reporter.quietly():
            self._own[job.key] = sandbox, self._tasks.start(follow(), f"Following job '{job.name}'")
        await asyncio.sleep(0)  # A task that is cancelled before it begins would not clean up.
        return job

    async def look(self, job: Job) -> None:
        """Bring the job's record and output up to date. If it has ended, so has its sandbox then."""
        if own := self._own.get(job.key):
            sandbox, following = own
            try:
                if await sandbox.while_reachable(fetch_output(job, sandbox, follow=False)) is None:
                    return
            except FabricError:
                if sandbox.trouble:  # Otherwise the sandbox has just ended.
                    raise
            await asyncio.wait([following])
        job.refresh()
        if not job.has_ended or collection.sandbox_record(job) or job.has("collector"):
            await self._visit(job, collection.look)

    async def wait(self, job: Job) -> None:
        """Until the job and its sandbox have ended. Cancelling the wait leaves the job running."""
        if own := self._own.get(job.key):
            await asyncio.wait([own[1]])
        job.refresh()
        await self._visit(job, collection.follow)

    async def cancel(self, job: Job, grace: float) -> None:
        if await _withdraw(job):
            return
        if own := self._own.get(job.key):
            try:
                await own[0].while_reachable(own[0].call(job_requests.cancel, grace=grace))
            except FabricError:
                if own[0].trouble:  # Otherwise the sandbox has just ended.
                    raise
        elif not job.has_ended:
            await self._visit(job, lambda session, job: collection.cancel(session, job, grace))
        await self.wait(job)

    async def give_up(self, job: Job) -> None:
        """End its sandbox, whatever is still there."""
        if await _withdraw(job):
            return
        if own := self._own.get(job.key):
            await cancel(own[1])
        await self._visit(job, lambda session, job: collection.collect(session, job, give_up=True))

    def beside(self, work: Coroutine[Any, Any, None], name: str) -> None:
        """Own a task that shows a job."""
        self._beside = [*(task for task in self._beside if not task.done()), self._tasks.start(work, name)]

    async def close(self) -> None:
        """Leave the running jobs to their watchdogs."""
        await cancel(*self._beside, *(task for _, task in self._own.values()))

    def _register(self, job: Job, name: str | None) -> None:
        with names_lock():
            others = {other.name: other for other in all_jobs(self._session.root)}
            job.name = name or free_name("job", set(others))
            if earlier := others.get(job.name):
                if not earlier.has_ended:
                    raise ConflictError(
                        f"Job '{name}' has not been seen to end. `%fabric wait {name}` waits for it, and "
                        f"`%fabric cancel {name}` ends it. Or choose another name."
                    )
                if earlier.collected and not collection.sandbox_record(earlier):
                    remove_job(self._session, earlier)
                else:
                    earlier.update(name=free_name(job.name, set(others)))
                    self._session.reporter.notice(
                        f"Nobody waited for the earlier job '{name}', so it is kept as '{earlier.name}'."
                    )
            job.write()

    async def _send(
        self, job: Job, sandbox: LiveSandbox, code: str, until: float | None
    ) -> asyncio.Task[Any]:
        """Returns once the cell has arrived. While the task runs, what the sandbox writes is the cell's."""
        request = execute_request(code, store_history=True)
        order: job_requests.Order = {
            "cell": request.id,
            "outputs": job.outputs,
            "plain": sandbox.untrusted and not job.trust,
            "seconds": until and until - self._session.clock.now(),
            "is_launched": bool(sandbox.target.exec),
            "parking": sandbox.unowned.parking,
        }
        with sandbox.channel(job_requests.expect, order=order) as channel:
            await sandbox.unowned.pause_after(checked(await channel.receive_json(), int))
            cell = asyncio.create_task(sandbox.run_cell(request))
            arrived = asyncio.create_task(channel.result())
            try:
                await asyncio.wait([cell, arrived], return_when=asyncio.FIRST_COMPLETED)
                if not arrived.done():
                    cell.result()
                await arrived
            except BaseException:
                await cancel(cell, arrived)
                raise
        return cell

    async def _follow(self, job: Job, sandbox: LiveSandbox) -> None:
        try:
            path, catalog = job.folder / collection.CATALOG, await sandbox.catalog()
            await asyncio.to_thread(lambda: write_atomically(path, json.dumps(catalog).encode()))
            await collection.follow_in(job, sandbox)
        except (FabricError, OSError) as error:  # The watchdog goes on, and `wait` meets the same fault.
            log.debug("%s: left to the watchdog. %s", sandbox.id, explain(error))

    async def _visit(self, job: Job, work: Callable[[HostSession, Job], Awaitable[None]]) -> None:
        try:
            with collection.session_for(job, self._session.reporter) as session:
                await work(session, job)
        finally:
            if job.status != "starting" and collection.sandbox_record(job) and not job.has("watcher"):
                WaitingWatchdog(job.key, _WATCHDOG).start()  # The last one ended, as in a reboot.


async def _unless_withdrawn(job: Job, creation: Coroutine[Any, Any, LiveSandbox]) -> LiveSandbox:
    """A sandbox may wait in a queue for hours, and a terminal may cancel its job meanwhile."""

    async def watch(limit: asyncio.Timeout) -> None:
        while not (job.folder / _WITHDRAWN).exists():
            await asyncio.sleep(_POLL_SECONDS)
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watching = asyncio.create_task(watch(limit))
            try:
                return await creation
            finally:
                watching.cancel()
    except TimeoutError:
        if not limit.expired():
            raise
        raise SandboxError(f"Job '{job.name}' was cancelled before it started.") from None


async def _withdraw(job: Job) -> bool:
    """Ask whoever is starting the job to give up. Returns False if it has started."""
    try:
        while job.status == "starting" and job.has("watcher"):
            (job.folder / _WITHDRAWN).touch()
            await asyncio.sleep(_POLL_SECONDS)
            job.refresh()
        job.refresh()
    except (NotFoundError, FileNotFoundError):
        job.status, job.reason = "cancelled", "It had not started."
        return True
    return False
