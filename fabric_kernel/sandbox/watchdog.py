"""Runs when a sandbox's owner has gone: brings the last files home and ends the sandbox, now or when due.

Arguments: the sandbox's id, this watchdog's name, and `--wait` to wait for the end of stdin first.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import time
from collections import deque
from pathlib import Path

from fabric_kernel.common.files.removal import remove_tree
from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.config.folders import drop_from_import_path
from fabric_kernel.config.home import home_folder
from fabric_kernel.config.log import explain, log_loop_error
from fabric_kernel.errors import AuthError, SandboxGoneError, VersionError
from fabric_kernel.providers.kept import end_without_record
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.capture import take_snapshot
from fabric_kernel.sandbox.clock import Clock
from fabric_kernel.sandbox.lifetime.ending import Reason
from fabric_kernel.sandbox.lifetime.record import Record, read_record, record_folder
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.sandbox.parts import Parts
from fabric_kernel.sandbox.recorded import connected, end_recorded, last_snapshot, machine_of
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import cancel

_POLL_SECONDS = 1.0
_GIVE_UP_AFTER = 3600.0
_GIVE_UP_ON_A_BILL_AFTER = 24 * 3600.0
_LATE_CREATE_SECONDS = 3.0
_UNSEEN_OUTPUT_SECONDS = 30.0
_MAX_UNSEEN_PIECES = 2000
_MAX_UNSEEN_PIECE = 20_000


class Log(Reporter):
    def __init__(self, sandbox_id: str) -> None:
        self._id = sandbox_id

    def notice(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(time.strftime("%Y-%m-%d %H:%M:%S"), self._id, text, flush=True)


class Watchdog:
    """No fault, not even a sandbox's senseless answer, keeps it from going on to end the sandbox."""

    def __init__(self, record: Record, name: str, clock: Clock | None = None) -> None:
        self._record, self._name = record, name
        self._session = HostSession(Path(record.project), Log(record.id), clock=clock)
        self._session.notebook = record.notebook
        self._clock, self._reporter = self._session.clock, self._session.reporter

    async def run(self) -> None:
        record = self._record
        may_be_busy = record.synced and not (record.kept or record.ending or record.has_older_agent)
        if record.target.keep_running and may_be_busy:
            await self._let_cell_finish(self._clock.now() + record.target.keep_running)
        if record.kept and record.until is None:
            return
        while self._in_charge() and record.kept and self._clock.now() < (record.until or 0):
            await self._clock.sleep(_POLL_SECONDS)
        if self._in_charge() and record.kept and not record.is_bare and os.path.isdir(record.workspace):
            try:
                await self._keep_unseen_output()
            except Exception as error:
                self._reporter.notice(f"Its last output could not be fetched. {explain(error)}")
        await self._end()

    def _in_charge(self) -> bool:
        return self._record.refresh() and self._record.guard == self._name

    def _update(self, **changes: object) -> None:
        with contextlib.suppress(OSError):  # A full disk must not stop the watchdog.
            self._record.update_if_watched_by(self._name, **changes)

    async def _let_cell_finish(self, until: float) -> None:
        """Keep the sandbox if a cell is running. While it can't be reached, assume that one is."""
        record, pause = self._record, 1.0
        until = min(until, record.ttl_ends or until)
        while self._in_charge() and self._clock.now() < until:
            try:
                async with connected(self._session, record) as parts:
                    await self._follow_cell(parts, until)
                return
            except SandboxGoneError:
                self._update(kept=False)
                return
            except Exception as error:
                self._reporter.notice(str(explain(error)))
                self._update(kept=True, until=until, owner=None)
                if isinstance(error, AuthError | VersionError):
                    return
            await self._clock.sleep(max(0, min(pause, until - self._clock.now())))
            pause = min(pause * 2, 60)

    async def _follow_cell(self, parts: Parts, until: float) -> None:
        busy = (await parts.while_reachable(parts.link.call(kernel_requests.activity)))["busy"]
        if not (self._in_charge() and (busy or self._record.kept)):
            return
        self._update(kept=True, until=until, owner=None)
        await parts.end_at(until)
        await parts.machine.lease_until(until)
        finishing = asyncio.create_task(self._save_when_idle(parts))
        try:
            while not (await asyncio.wait([finishing], timeout=_POLL_SECONDS))[0]:
                if not self._in_charge() or self._clock.now() > until:
                    return
        finally:
            await cancel(finishing)
        at_work, all_saved = finishing.result()
        # The process and its output wait for `attach`, as far as that costs nothing.
        if at_work or not self._in_charge():
            return
        if parts.provider.pausable:
            await parts.disconnect()
            await parts.machine.pause()
        elif all_saved and parts.provider.billed and (idle_stop := self._session.settings.idle_stop):
            self._update(until=min(until, self._clock.now() + idle_stop))

    async def _save_when_idle(self, parts: Parts) -> tuple[bool, bool]:
        """Returns whether work goes on in the background, and whether every variable was saved."""
        sandbox = LiveSandbox(parts)
        await sandbox.call(kernel_requests.until_idle)
        await sandbox.sync_before_leaving()
        lost = None
        if (await sandbox.call(kernel_requests.activity))["running"]:
            sandbox.python = await parts.packages.prepare()
            taken = await take_snapshot(self._session, sandbox, files=False, **last_snapshot(sandbox.id))
            self._reporter.notice(f"Its variables are in the snapshot {taken.manifest.name}.")
            lost = (taken.manifest.variables or {}).get("not_carried")
        return await sandbox.is_at_work(), not lost

    async def _keep_unseen_output(self) -> None:
        pieces: deque[str] = deque(maxlen=_MAX_UNSEEN_PIECES)

        def note(message: Message) -> None:
            if message.kind in ("stream", "error"):
                content = message.read()
                text = content.get("text") or f"{content.get('ename')}: {content.get('evalue')}\n"
                pieces.append(str(text)[-_MAX_UNSEEN_PIECE:])

        with contextlib.suppress(TimeoutError):  # What has come by then is kept.
            async with (
                asyncio.timeout(_UNSEEN_OUTPUT_SECONDS),
                connected(self._session, self._record) as parts,
            ):
                # One that was paused wakes up overdue.
                await parts.end_at(self._clock.now() + _UNSEEN_OUTPUT_SECONDS)
                if (await parts.link.call(kernel_requests.activity))["running"]:
                    parts.kernel.listen(note)
                    await parts.kernel.start()
                    await parts.kernel.catch_up()
        if pieces:
            path = home_folder("logs") / f"{self._record.id}.txt"
            path.write_text("".join(pieces), encoding="utf-8", errors="replace")
            self._reporter.notice(f"What it printed while nobody was attached is in {path}.")

    async def _end(self) -> None:
        record, pause, started = self._record, 1.0, time.monotonic()
        kind = load_provider(record.target.provider)
        patience = _GIVE_UP_ON_A_BILL_AFTER if kind.billed and not kind.leased else _GIVE_UP_AFTER
        while self._in_charge() and time.monotonic() - started < patience:
            try:
                if record.status == "starting":
                    await self._await_late_machine()
                reason = Reason.TIME_LIMIT if record.kept else Reason.SHUTDOWN
                await end_recorded(self._session, record, reason, is_watchdog=True)
            except AuthError as error:
                # A refused login is never tried again unattended.
                self._reporter.notice(f"{error} `fabric stop {record.id}` can ask you.")
                return
            except VersionError as error:
                self._reporter.notice(str(error))
                return
            except Exception as error:
                self._reporter.notice(f"Could not stop it yet. {explain(error)}")
            if self._in_charge():
                await self._clock.sleep(pause)
                pause = min(pause * 2, 60)

    async def _await_late_machine(self) -> None:
        """The owner died while asking for the machine, and its request may still be under way."""
        async with machine_of(self._session, self._record) as machine:
            await machine.provider.destroy(self._record.machine)
        await self._clock.sleep(_LATE_CREATE_SECONDS)


def main() -> None:
    sandbox_id, name, *flags = sys.argv[1:]
    if "--wait" in flags and sys.stdin.readline():
        return
    if (record := read_record(sandbox_id)) is None:
        remove_tree(str(record_folder(sandbox_id)))  # The owner died while writing or removing it.
    elif record.guard == name:
        drop_from_import_path(Path(record.workspace))
        try:
            with asyncio.Runner() as runner:
                runner.get_loop().set_exception_handler(log_loop_error)
                runner.run(Watchdog(record, name).run())
        except Exception as error:
            Log(sandbox_id).notice(f"The watchdog gave up. {explain(error)} `fabric gc` ends the sandbox.")
    if sys.platform != "win32" and not (record and record.kept) and not record_folder(sandbox_id).exists():
        # If FABRIC_HOME was deleted, as a temporary one is, nothing else would end a local sandbox.
        asyncio.run(end_without_record(sandbox_id))


if __name__ == "__main__":
    main()
