"""Runs when a sandbox's owner has gone: brings the last files home and ends the sandbox, now or when due.

Arguments: the sandbox's id, this guard's name, and `--wait` to wait for the end of stdin first.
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
from fabric_kernel.errors import AuthError, FabricError, SandboxGoneError
from fabric_kernel.migration.capture import take_snapshot
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.lifetime.claim import LAST_WORDS
from fabric_kernel.sandbox.lifetime.record import Record, read_record, record_folder
from fabric_kernel.sandbox.lifetime.release import stop_recorded, visit
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import cancel

_POLL_SECONDS = 1.0
_GIVE_UP_AFTER = 3600.0
_GIVE_UP_ON_A_BILL_AFTER = 24 * 3600.0
_LATE_CREATE_SECONDS = 3.0
_SNAPSHOT_SECONDS = LAST_WORDS / 2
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

    def __init__(self, record: Record, name: str) -> None:
        self._record, self._name = record, name
        self._session = HostSession(Path(record.project), Log(record.id))
        self._session.notebook = record.notebook

    async def run(self) -> None:
        record = self._record
        if not record.kept and record.target.keep_running and record.synced:
            await self._let_cell_finish(time.time() + record.target.keep_running)
        if record.kept and record.until is None:
            return
        while self._in_charge() and record.kept and time.time() < (record.until or 0):
            await asyncio.sleep(_POLL_SECONDS)
        if self._in_charge() and record.kept:
            try:
                await self._save_for_the_user()
            except Exception as error:
                self._session.reporter.notice(f"No last snapshot was taken. {_cause(error)}")
        await self._end()

    def _in_charge(self) -> bool:
        return self._record.refresh() and self._record.guard == self._name

    async def _let_cell_finish(self, until: float) -> None:
        """Keep the sandbox if a cell is running. While it can't be reached, assume that one is."""
        record, pause = self._record, 1.0
        until = min(until, record.ttl_ends or until)
        while self._in_charge() and time.time() < until:
            try:
                async with visit(self._session, record) as sandbox:
                    await self._follow_cell(sandbox, until)
                return
            except SandboxGoneError:
                if self._in_charge():
                    record.update(kept=False)
                return
            except Exception as error:
                self._session.reporter.notice(_cause(error))
                if self._in_charge():
                    with contextlib.suppress(OSError):
                        record.update(kept=True, until=until, owner=None)
                if isinstance(error, AuthError):
                    return
            await asyncio.sleep(max(0, min(pause, until - time.time())))
            pause = min(pause * 2, 60)

    async def _follow_cell(self, sandbox: LiveSandbox, until: float) -> None:
        record = self._record
        busy = (await sandbox.while_reachable(sandbox.link.call(kernel_requests.activity)))["busy"]
        if not (self._in_charge() and (busy or record.kept)):
            return
        record.update(kept=True, until=until, owner=None)
        await sandbox.end_at(until)
        await sandbox.provider.renew(record.machine, until + LAST_WORDS - time.time())
        finishing = asyncio.create_task(self._save_when_idle(sandbox))
        try:
            while not (await asyncio.wait([finishing], timeout=_POLL_SECONDS))[0]:
                if not self._in_charge() or time.time() > until:
                    return
        finally:
            await cancel(finishing)
        at_work, all_saved = finishing.result()
        # The process and its output wait for `attach`, as far as that costs nothing.
        if at_work or not self._in_charge():
            return
        if sandbox.provider.pausable:
            await sandbox.hang_up()
            await sandbox.claim.pause()
        elif all_saved and sandbox.provider.billed and (idle_stop := self._session.settings.idle_stop):
            record.update(until=min(until, time.time() + idle_stop))

    async def _save_when_idle(self, sandbox: LiveSandbox) -> tuple[bool, bool]:
        await sandbox.link.call(kernel_requests.until_idle)
        all_saved = await self._snapshot(sandbox)
        return await sandbox.is_at_work(), all_saved

    async def _save_for_the_user(self) -> None:
        if not os.path.isdir(self._record.workspace):
            return
        async with asyncio.timeout(_SNAPSHOT_SECONDS), visit(self._session, self._record) as sandbox:
            await sandbox.end_at(time.time())  # One that was paused wakes up overdue.
            if (await sandbox.link.call(kernel_requests.activity))["running"]:
                await self._keep_unseen_output(sandbox)
                sandbox.kernel.interrupt()
                await self._snapshot(sandbox)

    async def _keep_unseen_output(self, sandbox: LiveSandbox) -> None:
        pieces: deque[str] = deque(maxlen=_MAX_UNSEEN_PIECES)

        def note(message: Message) -> None:
            if message.kind in ("stream", "error"):
                content = message.read()
                text = content.get("text") or f"{content.get('ename')}: {content.get('evalue')}\n"
                pieces.append(str(text)[-_MAX_UNSEEN_PIECE:])

        sandbox.kernel.listen(note)
        await sandbox.start_kernel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SNAPSHOT_SECONDS / 6):
                await sandbox.kernel.catch_up()
        if pieces:
            path = home_folder("logs") / f"{sandbox.id}.txt"
            path.write_text("".join(pieces), encoding="utf-8", errors="replace")
            self._session.reporter.notice(f"What it printed while nobody was attached is in {path}.")

    async def _snapshot(self, sandbox: LiveSandbox) -> bool:
        """Returns whether it holds every variable."""
        if not (await sandbox.link.call(kernel_requests.activity))["running"]:
            return True
        sandbox.python = await sandbox.packages.prepare()
        await sandbox.sync()
        taken = await take_snapshot(
            self._session, sandbox, files=False, name=f"end-of-{sandbox.id}", kind="safety"
        )
        self._session.reporter.notice(f"Its variables are in the snapshot {taken.manifest.name}.")
        return not (taken.manifest.variables or {}).get("not_carried")

    async def _end(self) -> None:
        record, pause, started = self._record, 1.0, time.monotonic()
        kind = load_provider(record.target.provider)
        patience = _GIVE_UP_ON_A_BILL_AFTER if kind.billed and not kind.leased else _GIVE_UP_AFTER
        while self._in_charge() and time.monotonic() - started < patience:
            try:
                if record.status == "starting":
                    await self._await_late_machine()
                await stop_recorded(self._session, record)
            except AuthError as error:
                # A refused login is never tried again unattended.
                self._session.reporter.notice(f"{error} `fabric stop {record.id}` can ask you.")
                return
            except Exception as error:
                self._session.reporter.notice(f"Could not stop it yet. {_cause(error)}")
            if self._in_charge():
                await asyncio.sleep(pause)
                pause = min(pause * 2, 60)

    async def _await_late_machine(self) -> None:
        """The owner died while asking for the machine, and its request may still be under way."""
        async with startup.claim_on(self._session, self._record) as claim:
            await claim.provider.destroy(claim.machine)
        await asyncio.sleep(_LATE_CREATE_SECONDS)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, FabricError) else repr(error)


def main() -> None:
    sandbox_id, name, *flags = sys.argv[1:]
    if "--wait" in flags and sys.stdin.readline():
        return
    if (record := read_record(sandbox_id)) is None:
        remove_tree(str(record_folder(sandbox_id)))  # The owner died while writing or removing it.
    elif record.guard == name:
        drop_from_import_path(Path(record.workspace))
        asyncio.run(Watchdog(record, name).run())


if __name__ == "__main__":
    main()
