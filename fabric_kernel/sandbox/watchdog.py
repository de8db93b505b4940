"""Runs when a sandbox's owner has gone: brings the last files home and ends the sandbox, now or when due.

Arguments: the sandbox's id, this guard's name, and `--wait` to wait for the end of stdin first.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import time
from collections.abc import Awaitable
from pathlib import Path

from fabric_kernel.config.folders import drop_from_import_path
from fabric_kernel.errors import AuthError, FabricError
from fabric_kernel.reporting import Reporter
from fabric_kernel.sandbox import starting
from fabric_kernel.sandbox.box import Box
from fabric_kernel.sandbox.claim import LAST_WORDS
from fabric_kernel.sandbox.records import Record, read_record
from fabric_kernel.sandbox.release import stop_recorded, visit
from fabric_kernel.sandbox.site import Site
from fabric_kernel.sandbox.transfer import take_snapshot

_POLL_SECONDS = 1.0
_GIVE_UP_AFTER = 3600.0
_LATE_CREATE_SECONDS = 3.0
_SNAPSHOT_SECONDS = LAST_WORDS / 2


class Log(Reporter):
    def __init__(self, sandbox_id: str) -> None:
        self._id = sandbox_id

    def notice(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(time.strftime("%Y-%m-%d %H:%M:%S"), self._id, text, flush=True)


class Watchdog:
    def __init__(self, record: Record, name: str) -> None:
        self._record, self._name = record, name
        self._site = Site(Path(record.project), Log(record.id))
        self._site.notebook = record.notebook

    async def run(self) -> None:
        record = self._record
        if not record.kept and record.target.keep_running and record.synced:
            await self._try(self._let_cell_finish(record.target.keep_running))
        if record.kept and record.until is None:
            return
        while self._in_charge() and record.kept and time.time() < (record.until or 0):
            await asyncio.sleep(_POLL_SECONDS)
        if self._in_charge() and record.kept:
            await self._try(self._save_for_the_user())
        await self._end()

    def _in_charge(self) -> bool:
        return self._record.refresh() and self._record.guard == self._name

    async def _try(self, work: Awaitable[None]) -> None:
        try:
            await work
        except (FabricError, OSError) as error:
            self._site.reporter.notice(str(error) or type(error).__name__)

    async def _let_cell_finish(self, seconds: float) -> None:
        """Keep a busy sandbox until its cell ends, or until its time if a snapshot would lose something."""
        async with visit(self._site, self._record) as box:
            if not (await box.while_reachable(box.link.call("kernel.activity")))["busy"]:
                return
            self._record.update(kept=True, until=time.time() + seconds, owner=None)
            await box.link.call("agent.end_after", seconds=seconds + LAST_WORDS)
            await box.provider.renew(self._record.machine, seconds + LAST_WORDS)
            finished = asyncio.ensure_future(box.link.call("kernel.until_idle"))
            while not (await asyncio.wait([finished], timeout=_POLL_SECONDS))[0]:
                if not self._in_charge() or time.time() > (self._record.until or 0):
                    finished.cancel()
                    return
            finished.result()
            if self._in_charge() and await self._snapshot(box) and not await box.is_at_work():
                self._record.update(kept=False)

    async def _save_for_the_user(self) -> None:
        async with asyncio.timeout(_SNAPSHOT_SECONDS), visit(self._site, self._record) as box:
            await box.link.call("kernel.interrupt")
            await self._snapshot(box)

    async def _snapshot(self, box: Box) -> bool:
        """Returns whether it holds every variable."""
        if not (await box.link.call("kernel.activity"))["running"]:
            return True
        box.python = await box.packages.prepare()
        await box.level()
        taken = await take_snapshot(self._site, box, files=False, name=f"end-of-{box.id}", kind="safety")
        self._site.reporter.notice(f"Its variables are in the snapshot {taken.manifest.name}.")
        return not (taken.manifest.variables or {}).get("not_carried")

    async def _end(self) -> None:
        record, pause, started = self._record, 1.0, time.monotonic()
        while self._in_charge() and time.monotonic() - started < _GIVE_UP_AFTER:
            try:
                if record.status == "starting":
                    await self._await_late_machine()
                await stop_recorded(self._site, record)
            except AuthError as error:
                # A refused login is never tried again unattended.
                self._site.reporter.notice(f"{error} `fabric stop {record.id}` can ask you.")
                return
            except (FabricError, OSError) as error:
                self._site.reporter.notice(f"Could not stop it yet. {error}")
            if self._in_charge():
                await asyncio.sleep(pause)
                pause = min(pause * 2, 60)

    async def _await_late_machine(self) -> None:
        """The owner died while asking for the machine, and its request may still be under way."""
        claim = starting.claim_on(self._site, self._record)
        try:
            await claim.provider.destroy(claim.machine)
        finally:
            await claim.let_go()
        await asyncio.sleep(_LATE_CREATE_SECONDS)


def main() -> None:
    sandbox_id, name, *flags = sys.argv[1:]
    if "--wait" in flags and sys.stdin.readline():
        return
    if (record := read_record(sandbox_id)) and record.guard == name:
        drop_from_import_path(Path(record.workspace))
        asyncio.run(Watchdog(record, name).run())


if __name__ == "__main__":
    main()
