"""Brings autosaves into the host's store in the background, and lets their runtime drop the old ones."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from fabric_kernel.errors import FabricError, KernelDiedError, SandboxGoneError
from fabric_kernel.reporter import format_bytes
from fabric_kernel.sandbox.capture import bring_home
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime, Saved
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks
from fabric_kernel.supervisor.history import History, Step

_MAX_HELD = 20
_LONGEST_PAUSE = 1.0


def is_remote(runtime: Runtime | None) -> bool:
    return isinstance(runtime, LiveSandbox) and not runtime.is_local


class HomeCopies:
    def __init__(
        self,
        session: HostSession,
        history: History,
        tasks: Tasks,
        kernel_id: str,
        say_once: Callable[[str], None],
    ) -> None:
        self._session, self._history, self._kernel_id, self._say_once = session, history, kernel_id, say_once
        self._tasks = tasks
        self._jobs: asyncio.Task[None] | None = None
        """The newest, which waits for those before it."""
        self._may_work = asyncio.Event()
        self._may_work.set()

    def details(self, cell: int) -> dict[str, Any]:
        """The manifest's fields that make a snapshot this notebook's newest autosave."""
        return {"kind": "autosave", "note": {"kernel_id": self._kernel_id, "cell": cell}}

    def replace(self, runtime: Runtime, step: Step, saved: Saved | None) -> None:
        """`saved` is now all that `step` has. None says that nothing will go back to it."""
        earlier, step.held, step.snapshot_id, step.blank = step.held, saved, None, False
        if saved or earlier:
            job = self._settle(self._jobs, runtime, step, saved, earlier)
            self._jobs = self._tasks.start(job, "Storing the autosave")

    def pause(self) -> None:
        """For a moment. Storing a small state costs more than saving it, and would slow a run of cells."""
        if self._may_work.is_set():
            self._may_work.clear()
            asyncio.get_running_loop().call_later(_LONGEST_PAUSE, self.resume)

    def resume(self) -> None:
        self._may_work.set()

    async def finish(self) -> None:
        self.resume()
        if self._jobs:
            await asyncio.wait([self._jobs])

    def cancel(self) -> None:
        if self._jobs:
            self._jobs.cancel()
        self._jobs = None

    async def prune(self) -> None:
        session = self._session
        limit = session.settings.autosave_disk
        await asyncio.to_thread(session.store.prune_autosaves, session.notebook, self._kernel_id, limit)

    async def _settle(
        self,
        previous: asyncio.Task[None] | None,
        runtime: Runtime,
        step: Step,
        saved: Saved | None,
        earlier: Saved | None,
    ) -> None:
        if previous:
            try:
                await asyncio.wait([previous])  # Its failure is its own.
            finally:
                previous.cancel()
        await self._may_work.wait()
        try:
            if saved and self._should_come_home(runtime, step, saved):
                with self._session.reporter.quietly():
                    taken = await bring_home(self._session, runtime, saved, **self.details(step.cell))
                if step.held is saved:
                    step.snapshot_id = taken.manifest.id
                await self.prune()
        except (KernelDiedError, SandboxGoneError):
            return
        except (FabricError, OSError) as error:
            self._say_once(f"The autosave could not be stored on this computer. {error}")
        for old in filter(None, [earlier, *self._surplus()]):
            await runtime.release(old)

    def _should_come_home(self, runtime: Runtime, step: Step, saved: Saved) -> bool:
        """Only the newest does. Where it costs little, so does the one before, for `undo` after a handoff."""
        settings, size = self._session.settings, saved["bytes"]
        if is_remote(runtime) and size > settings.autosave_home:
            self._say_once(
                f"Autosaves now stay in the sandbox: at {format_bytes(size)} they are over `autosave_home` "
                f"({format_bytes(settings.autosave_home)}). `%fabric snapshot` brings the state home."
            )
            return False
        saved_steps = [each for each in self._history.steps if each.is_saved]
        return step.held is saved and step in saved_steps[-1 if is_remote(runtime) else -2 :]

    def _surplus(self) -> list[Saved]:
        """Takes from the history the saves that the runtime need not hold any longer."""
        surplus, room = [], self._session.settings.autosave_disk
        for age, step in enumerate(step for step in reversed(self._history.steps) if step.held):
            assert step.held
            room -= step.held["bytes"]
            if age >= 2 and (step.snapshot_id or room < 0 or age >= _MAX_HELD):
                surplus.append(step.held)
                step.held = None
        return surplus
