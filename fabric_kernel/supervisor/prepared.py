"""The sandbox that `prepare` starts and keeps stocked, so that a handoff to it sends only what changed."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import Callable
from typing import Any

from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError
from fabric_kernel.migration.delivery import check_trust
from fabric_kernel.migration.handoff import catalog_for
from fabric_kernel.reporter import format_duration
from fabric_kernel.sandbox import startup
from fabric_kernel.sandbox.capture import bring_home
from fabric_kernel.sandbox.lifetime.record import new_id
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime, Saved
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks, cancel, together
from fabric_kernel.supervisor.activity import Activity
from fabric_kernel.supervisor.autosave import Autosaver
from fabric_kernel.supervisor.idle import idle_limit

_MAX_TICK = 5.0
# Copying rests for this many times as long as the last copy took, which leaves the link to the user.
_REST_PER_COPY = 2


class Prepared:
    """No cell has run in it and it holds only copies, so it is discarded, never saved."""

    def __init__(
        self,
        session: HostSession,
        target: Target,
        source: Callable[[], Runtime | None],
        autosaver: Autosaver,
        activity: Activity,
        endings: Tasks,
        *,
        trust: bool,
    ) -> None:
        """`source` gives where cells run at that moment."""
        self.id, self.target = new_id(), target
        self.sandbox: LiveSandbox | None = None
        self.is_over = False
        self.name = target.label
        """What the user typed for it."""
        self.source_target: Target | None = None
        """Where cells ran then, whose limits `target` has."""
        self._session, self._source, self._trust = session, source, trust
        self._autosaver, self._activity, self._endings = autosaver, activity, endings
        self._tasks = Tasks(session.reporter)
        self._starting: asyncio.Task[None] | None = None
        self._copying: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        self._held: Saved | None = None
        self._versions: dict[str, Any] = {}
        self._libraries: list[str] = []
        self._asked = session.clock.now()

    async def begin(self, *, wait: bool) -> None:
        """Start the sandbox unless that is done, and copy the present state. Call it in a turn."""
        await cancel(self._copying)
        source, saved = self._source(), None
        if source:
            self._libraries = await source.operate(shell_requests.libraries)
            if wait or not (isinstance(source, LiveSandbox) and self._session.settings.autosave):
                self._session.reporter.progress("Saving variables")
                saved = await source.save()
        if wait:
            try:
                await (self._starting or self._start())
                if source and saved:
                    await self._copy(source, saved)
            finally:
                if source and saved:
                    await source.release(saved)
        self._asked = self._session.clock.now()
        with self._session.reporter.quietly():
            if not (self._starting or self.sandbox):
                self._starting = self._tasks.start(self._start(), f"Preparing {self.target.label}")
            following = self._follow(source, None if wait else saved, is_copied=wait)
            self._copying = self._tasks.start(following, f"Copying ahead to {self.target.label}")

    async def take(self) -> LiveSandbox | None:
        """The sandbox, for a handoff that then owns it. None if it did not start, or has gone."""
        if self._starting and not self._starting.done():
            self._session.reporter.progress(f"Waiting for the prepared sandbox on {self.target.label}")
            await asyncio.wait([self._starting])
        sandbox = self.sandbox
        if self.is_over or not (sandbox and sandbox.phase.is_in_use and sandbox.is_mine()):
            self.end()
            return None
        await cancel(self._copying, self._watching)
        self.is_over = True
        return sandbox

    async def release_copy(self) -> None:
        """The handoff has pinned its own state, so the one that was sent ahead may go."""
        if self.sandbox and self._held:
            await self.sandbox.release(self._held)

    def end(self) -> asyncio.Task[None] | None:
        if self.is_over:
            return None
        self.is_over = True
        return self._endings.start(self._end(), f"Stopping sandbox {self.id}")

    async def _end(self) -> None:
        await cancel(self._starting, self._copying, self._watching)
        if self.sandbox:
            await (self.sandbox.discard() if self.sandbox.is_mine() else self.sandbox.leave())

    async def _start(self) -> None:
        if self.sandbox:
            return
        try:
            self.sandbox = await startup.create(self._session, self.target, sandbox_id=self.id)
        except BaseException:
            self.is_over = True
            raise
        self._watching = self._tasks.start(self._watch(self.sandbox), f"Watching the time of {self.id}")
        if (source := self._source()) and (catalog := await catalog_for(source, self.target)):
            await self.sandbox.offer(catalog)

    async def _follow(self, source: Runtime | None, saved: Saved | None, *, is_copied: bool) -> None:
        """After the first copy, each later one is of an autosave, which no cell notices."""
        clock, copied = self._session.clock, self._autosaver.newest if is_copied else None
        if self._starting:
            await asyncio.wait([self._starting])
        while self.sandbox and self.sandbox.phase.is_in_use:
            began = clock.now()
            try:
                if not (saved or is_copied) and isinstance(source := self._source(), LiveSandbox):
                    autosave = await source.autosaves.of_step(copied and copied[0])
                    saved = autosave["saved"] if autosave else None
                if source and saved:
                    await self._copy(source, saved)
            except FabricError:
                if self._source() is source and self.sandbox.is_connected:  # Else one of the two has ended.
                    raise
            finally:
                if source and saved:
                    await source.release(saved)
            await clock.sleep(_REST_PER_COPY * (clock.now() - began))
            saved, is_copied, copied = None, False, await self._autosaver.next_after(copied)

    async def _copy(self, source: Runtime, saved: Saved) -> None:
        session, sandbox = self._session, self.sandbox
        assert sandbox
        check_trust(source.untrusted, self.target.provider, self._trust)  # Installing packages runs code.
        owner, note = f"{session.notebook}#prepared", {"kernel_id": self._autosaver.kernel_id}
        await source.sync()
        taken, _ = await together(
            bring_home(session, source, saved, kind="autosave", notebook=owner, note=note), sandbox.sync()
        )
        await asyncio.to_thread(session.store.prune_autosaves, owner, note["kernel_id"], 0)
        if source.untrusted:
            sandbox.distrust()
        earlier, self._held = self._held, saved | {"pin": os.urandom(8).hex()}
        try:
            await sandbox.stock(dataclasses.replace(taken.manifest, variables=self._held))
        finally:
            if earlier:
                await sandbox.release(earlier)
        versions = {package["name"]: package.get("version") for package in taken.manifest.packages}
        if any(versions.get(name, version) != version for name, version in self._versions.items()):
            await sandbox.clear()  # It may have imported the earlier version.
        self._versions |= versions
        await sandbox.operate(shell_requests.import_libraries, names=self._libraries)

    async def _watch(self, sandbox: LiveSandbox) -> None:
        """One that costs something is unused from `prepare` on. Any other is, while the notebook is too."""
        clock, limit = self._session.clock, self._session.settings.idle_stop
        while sandbox.phase.is_in_use and clock.now() < (sandbox.deadline or float("inf")):
            await clock.sleep(min(_MAX_TICK, (limit or float("inf")) / 10))
            is_free = idle_limit(sandbox) is None
            last_used = max(self._asked, self._activity.last if is_free else 0)
            if limit and clock.now() - last_used >= limit and not (is_free and self._activity.in_cell):
                self._session.reporter.warn(
                    f"The prepared sandbox {self.id} on {sandbox.label} was stopped after "
                    f"{format_duration(clock.now() - last_used)} without a handoff."
                )
                break
        self.end()
