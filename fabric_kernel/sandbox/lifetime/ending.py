"""The one way in which a sandbox ends: save, let the kernel exit, bring files home, release the machine.

Each finished step is noted in the record, so the watchdog goes on where a process that died had got to.
"""

from __future__ import annotations

import asyncio
import contextlib
import enum
from collections.abc import AsyncIterator, Awaitable
from typing import Any

from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.config.home import home_folder
from fabric_kernel.config.log import explain, log
from fabric_kernel.config.target import Target
from fabric_kernel.errors import (
    DetachedError,
    FabricError,
    SandboxGoneError,
    SnapshotError,
)
from fabric_kernel.reporter import format_duration, some_of
from fabric_kernel.sandbox.capture import take_snapshot
from fabric_kernel.sandbox.lifetime.machine import GRACE_SECONDS, time_when_detached
from fabric_kernel.sandbox.lifetime.record import EndingNote, Record, all_records
from fabric_kernel.sandbox.parts import SYNC_ERRORS, Parts
from fabric_kernel.sandbox.phase import Phase
from fabric_kernel.sandbox.sandbox_runtime import SandboxRuntime
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.sandbox.steps import SandboxStep
from fabric_kernel.sandbox.tasks import Tasks, cancel
from fabric_kernel.workspace.failures import explained

_AGENT_SECONDS = 10.0
_INTERRUPT_SECONDS = 30.0
_LONGEST_SAVE = 3600.0


class Reason(enum.StrEnum):
    STOP = "stop"
    """The user or the program asked."""
    FORCED = "forced"
    """The user asked, and gave up whatever can't come home."""
    SHUTDOWN = "shutdown"
    """Its owner is exiting, or has died."""
    MOVED = "moved"
    """Cells have gone on elsewhere."""
    IDLE = "idle"
    JOB_ENDED = "job ended"
    """Nobody may be there to mend a problem with its files, so those are rescued at once."""
    TIME_LIMIT = "time limit"
    DISCARD = "discard"
    """It holds none of the user's work, as after a failed start. No exit handler runs, and no file moves."""


def stays_running(sandbox_id: str, target: Target) -> str:
    name = target.name or target.pod or sandbox_id
    return f"The machine '{name}' on {target.label} is yours: Fabric leaves it running when it is done."


def plan_ending(
    record: Record, reason: Reason, snapshot: dict[str, Any] | None = None, *, delete_machine: bool = False
) -> EndingNote:
    """A new ending, or the rest of the one on record. `snapshot` is manifest fields, for a last snapshot."""
    begun = record.ending
    if begun is None or reason in (Reason.FORCED, Reason.DISCARD):
        return {"reason": reason, "snapshot": snapshot, "delete_machine": delete_machine, "done": []}
    return {**begun, "delete_machine": delete_machine or begun["delete_machine"]}


async def end(parts: Parts, runtime: SandboxRuntime, note: EndingNote) -> None:
    """Leaves the sandbox stopped or parked, or detached if only its disposable machine has some file.

    If it raises or is cancelled, the phase stays `STOPPING`, and the watchdog does the rest.
    """
    await _Ending(parts, runtime, note).run()


class _Ending:
    def __init__(self, parts: Parts, runtime: SandboxRuntime, note: EndingNote) -> None:
        self._parts, self._runtime, self._note = parts, runtime, note
        self._record, self._session = parts.record, parts.session
        self._reason = Reason(note["reason"])
        self._watchdog = parts.record.guard

    async def run(self) -> None:
        parts, record = self._parts, self._record
        log.debug("%s: ending (%s), done so far: %s", record.id, self._reason, self._note["done"])
        cause = SandboxGoneError(
            f"Sandbox {record.id} on {record.target.label} is gone: it reached its time limit."
            if self._reason is Reason.TIME_LIMIT
            else f"Sandbox {record.id} is stopped. Start another."
        )
        try:
            if parts.lifecycle.phase.is_in_use:
                parts.lifecycle.enter(Phase.STOPPING, cause)
            parts.kernel.fail(cause)
            if self._reason is Reason.DISCARD:
                self._store(kept=False, synced=False)
                left_behind = None
            else:
                self._store(kept=False)
                left_behind = await self._collect_work()
            if left_behind and not await self._settle(left_behind):
                await self._keep(left_behind)
                return
            self._check_in_charge()
            await self._stop_agent(left_behind)
            await parts.machine.release(even_persistent=self._note["delete_machine"])
            if parts.lifecycle.phase is Phase.STOPPING:
                parts.lifecycle.enter(Phase.PARKED if self._reason is Reason.IDLE else Phase.STOPPED, cause)
        finally:
            await parts.leave()

    async def _collect_work(self) -> str | None:
        """The steps that need the agent. Returns a sentence on the files that could not come home."""
        steps = {SandboxStep.LAST_SNAPSHOT: self._save, SandboxStep.EXIT_KERNEL: self._exit_kernel}
        try:
            async with self._holding_off_the_limit():
                for step, work in steps.items():
                    if step not in self._note["done"]:
                        self._check_in_charge()
                        with self._session.step(step):
                            await self._parts.while_reachable(work())
                        self._note["done"].append(step)
                        self._store()
                self._check_in_charge()
                with self._session.step(SandboxStep.BRING_FILES_HOME):
                    left_behind = await self._bring_files_home()
                if self._keeps_last_autosave:
                    keeping = self._runtime.autosaves.keep_last(disk_lasts=self._disk_lasts)
                    await self._parts.while_reachable(self._try_to_save(keeping, insist=self._is_only_copy))
                return left_behind
        except FabricError as error:
            # An agent that has died may have left files, for which the watchdog starts another.
            needs_no_files = self._reason is Reason.FORCED or self._parts.provider.local
            if needs_no_files and not (self._parts.is_connected or isinstance(error, DetachedError)):
                return None
            raise

    @property
    def _keeps_last_autosave(self) -> bool:
        """After a move or an idle stop, a snapshot has the state."""
        is_abrupt = self._reason in (Reason.SHUTDOWN, Reason.STOP, Reason.TIME_LIMIT)
        return is_abrupt and not self._record.project_is_deleted()

    @property
    def _is_only_copy(self) -> bool:
        return not (self._parts.provider.local or self._disk_lasts)

    async def _save(self) -> None:
        if (details := self._note["snapshot"]) is not None:
            await self._try_to_save(self._take_snapshot(details), insist=True)
        if self._keeps_last_autosave:
            await self._try_to_save(self._runtime.autosaves.save_last(), insist=False)

    async def _take_snapshot(self, details: dict[str, Any]) -> None:
        parts = self._parts
        if not (await parts.link.call(kernel_requests.activity))["running"]:
            return
        parts.kernel.interrupt()
        await asyncio.wait_for(parts.link.call(kernel_requests.until_idle), _INTERRUPT_SECONDS)
        self._runtime.python = self._runtime.python or await parts.packages.prepare()
        taken = await take_snapshot(self._session, self._runtime, files=False, **details)
        self._runtime.autosaves.disown()
        if taken.manifest.name:
            self._session.reporter.notice(f"Its variables are in the snapshot {taken.manifest.name}.")

    async def _try_to_save(self, saving: Awaitable[None], *, insist: bool) -> None:
        """A link can be mended, so the watchdog tries again. With `insist` it does after a full disk too."""
        try:
            async with asyncio.timeout(_LONGEST_SAVE):
                await saving
        except TimeoutError:
            self._session.reporter.notice("No last snapshot was taken: the kernel did not answer in time.")
        except Exception as error:
            may_pass = insist and isinstance(error, OSError | SnapshotError) and not self._is_overdue
            if may_pass or not self._parts.is_connected:
                raise
            self._session.reporter.notice(f"No last snapshot was taken. {explain(error)}")

    async def _exit_kernel(self) -> None:
        try:
            exited = await self._parts.link.call(kernel_requests.shut_down)
        except Exception as error:
            if not self._parts.is_connected:
                raise
            self._session.reporter.notice(f"The kernel could not be asked to exit. {explain(error)}")
        else:
            if not exited:
                self._session.reporter.notice(
                    f"The kernel on {self._record.target.label} was killed, because a cell, a thread or an "
                    "exit handler kept it from exiting. Files that it had open may be unfinished."
                )

    async def _bring_files_home(self) -> str | None:
        parts, record = self._parts, self._record
        if not record.synced or parts.provider.local:
            return None
        if (
            is_scratch(record.workspace)
            and sum(each.workspace == record.workspace for each in all_records()) < 2
        ):
            return None  # A private workspace is deleted with its last sandbox.
        try:
            if parts.workspace.root.is_dir():
                report = await parts.while_reachable(parts.files.sync(leaving=True))
                names, why = [each["name"] for each in report.only_there], ""
            else:  # A project that was renamed looks like one that was deleted.
                names = sorted(await parts.while_reachable(parts.files.not_at_home()))
                state = "was moved or deleted" if record.project_is_deleted() else "is not mounted"
                why = f", because {record.workspace} {state}"
        except SYNC_ERRORS as error:
            if not parts.is_connected:
                raise
            return f"Some files may not have come home. {error}"
        return f"These files could not come home{why}: {some_of(names)}." if names else None

    async def _settle(self, left_behind: str) -> bool:
        """Say what becomes of the files that only the machine has, unless it must wait for the user."""
        may_wait = self._may_wait_for_the_user()
        if self._disk_lasts:
            fate = f"They stay on {self._record.target.label}, in {self._parts.link.workspace}."
        elif self._reason is Reason.FORCED:
            fate = "They are lost."
        elif may_wait and self._reason is not Reason.JOB_ENDED:
            return False
        else:
            self._check_in_charge()
            fate, are_safe = await self._rescue()
            if may_wait and not are_safe:
                return False
        self._session.reporter.warn(f"{left_behind} {fate}")
        return True

    async def _rescue(self) -> tuple[str, bool]:
        """A sentence on where the files are now, and whether all are."""
        from fabric_kernel.workspace import rescue

        parts, room = self._parts, self._session.settings.max_workspace_size
        try:
            destination = home_folder(rescue.FOLDER) / self._record.id
            async with self._holding_off_the_limit():
                stamps = await parts.while_reachable(parts.files.not_at_home())
                with explained():
                    lost = await parts.while_reachable(rescue.rescue(parts.link, stamps, destination, room))
        except (*SYNC_ERRORS, OSError) as error:
            if not parts.is_connected:
                raise
            return f"They are lost. {explain(error)}", False
        others = f" These did not fit, and are lost: {some_of(lost)}." if lost else ""
        return f"They are in {destination}.{others}", not lost

    @property
    def _is_overdue(self) -> bool:
        until = self._record.until
        return until is not None and until + _LONGEST_SAVE < self._session.clock.now()

    @property
    def _disk_lasts(self) -> bool:
        is_deleted = self._record.machine.persistent and self._note["delete_machine"]
        return not (is_deleted or self._parts.link.temporary_disk)

    def _may_wait_for_the_user(self) -> bool:
        ttl_ends = self._record.ttl_ends
        has_time = ttl_ends is None or self._session.clock.now() < ttl_ends
        return has_time and self._reason is not Reason.TIME_LIMIT

    async def _keep(self, left_behind: str) -> None:
        parts, record = self._parts, self._record
        await parts.machine.keep(time_when_detached(record.target))
        left = format_duration((record.until or 0) - self._session.clock.now())
        kept = DetachedError(
            f"{left_behind} Sandbox {record.id} has the only copy, so it is kept for {left}. "
            f"`%fabric attach {record.id}` goes back to it, and `%fabric stop {record.id} --force` ends it."
        )
        self._session.reporter.warn(str(kept))
        if parts.lifecycle.phase is Phase.STOPPING:
            parts.lifecycle.enter(Phase.DETACHED, kept)
        await let_run_alone(parts, pause=parts.provider.pausable)

    async def _stop_agent(self, left_behind: str | None) -> None:
        parts, record = self._parts, self._record
        # Stopping the agent removes a private workspace, and no other.
        keep_files = bool(left_behind and self._disk_lasts and is_scratch(record.workspace))
        if not keep_files:
            # Should this process die while the sandbox's folder is being removed, nobody must sync with it.
            self._store(synced=False)
        with self._session.step(SandboxStep.STOP_AGENT):
            await stop_agent(parts, keep_files=keep_files)

    @contextlib.asynccontextmanager
    async def _holding_off_the_limit(self) -> AsyncIterator[None]:
        """Neither the agent's own timer nor a lease may end the sandbox while its work is coming home."""
        parts, clock = self._parts, self._session.clock

        async def extend() -> None:
            while True:
                is_due = self._record.until is not None and self._record.until < clock.now()
                with contextlib.suppress(FabricError):  # The step under way meets the same fault.
                    if is_due:
                        await parts.end_at(clock.now())
                    if is_due or parts.machine.lease_ends is None:
                        await parts.machine.lease_until(clock.now() + self._session.settings.lease)
                await clock.sleep(GRACE_SECONDS / 3)

        extending = Tasks(self._session.reporter).start(extend(), "Extending the sandbox's time")
        try:
            yield
        finally:
            await cancel(extending)

    def _check_in_charge(self) -> None:
        with contextlib.suppress(OSError):  # An unreadable record must not keep a bill running.
            if self._record.refresh() and self._record.guard != self._watchdog:
                raise DetachedError(f"Another process has taken sandbox {self._record.id} over.")

    def _store(self, **changes: Any) -> None:
        with contextlib.suppress(OSError):  # Nor must a full disk. Steps are harmless twice.
            self._record.update_if_watched_by(self._watchdog, ending=self._note, **changes)


async def stop_agent(parts: Parts, *, keep_files: bool = False) -> None:
    """End the sandbox's processes, and disconnect. That matters where the machine stays."""
    try:
        # A link that never opened has no workspace.
        if parts.link.workspace and parts.link.failure is None:
            with contextlib.suppress(FabricError, TimeoutError):  # The record then stays, for the watchdog.
                async with asyncio.timeout(1 if parts.link.trouble else _AGENT_SECONDS):
                    await parts.files.close()
                    if keep_files:
                        await parts.link.call(agent_requests.end_after, seconds=1)
                    else:
                        await parts.link.stop_agent()
                parts.machine.note_agent_ended()
    finally:
        await parts.disconnect()


async def let_run_alone(parts: Parts, *, pause: bool) -> None:
    """Tell the agent of a sandbox that is now kept when to end, and let go of its kernel."""
    await parts.end_at(parts.record.until)
    await parts.link.call(kernel_requests.detach)
    await parts.disconnect()
    if pause:
        with contextlib.suppress(FabricError):  # It then runs on, until the time that the user was told.
            await parts.machine.pause()
