"""A kernel's first sandbox, begun before the rest of the host is imported."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.steps import SandboxStep
from fabric_kernel.sandbox.targets import why_unusable

if TYPE_CHECKING:
    from fabric_kernel.sandbox.live import LiveSandbox

_PATIENCE_SECONDS = 0.1
_REQUEST_SECONDS = 0.003
"""For the few turns of the loop in which the link writes its first request."""


class HeadStart:
    """Only a local sandbox gets one. One that costs money or may ask for a password waits for a cell."""

    def __init__(self, session: HostSession) -> None:
        self.has_time_to_spare = asyncio.Event()
        """The sandbox waits only for its kernel, or none is starting."""
        loop = asyncio.get_running_loop()
        self._begun: defaultdict[SandboxStep, asyncio.Future[None]] = defaultdict(loop.create_future)
        self.sandbox = loop.create_task(self._start(session))

    async def launch(self) -> None:
        """Returns once the agent is starting, so that the caller's own imports delay nothing."""
        await self._until(SandboxStep.CREATE_MACHINE)
        import fabric_kernel.sandbox.furnishings  # noqa: F401  # While the machine starts.

        await self._until(SandboxStep.START_AGENT)
        await asyncio.sleep(_REQUEST_SECONDS)

    async def _until(self, step: SandboxStep) -> None:
        """But only briefly: an engine may be pulling an image."""
        either: list[asyncio.Future[Any]] = [self._begun[step], self.sandbox]
        await asyncio.wait(either, timeout=_PATIENCE_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    async def _start(self, session: HostSession) -> LiveSandbox | None:
        trial = asyncio.get_running_loop().run_in_executor(None, why_unusable, "bubblewrap", session.root)
        from fabric_kernel.sandbox import startup  # While the trial's process runs. Its answer is kept.

        unsubscribe = session.on_step.subscribe(self._note)
        try:
            await trial
            try:
                if not startup.check_target(session, target := await session.starting_target()).local:
                    return None
            except FabricError:  # The first cell meets it again, and can show it.
                return None
            return await startup.create(session, target, on_synced=lambda _: self.has_time_to_spare.set())
        finally:
            unsubscribe()
            self.has_time_to_spare.set()

    def _note(self, step: SandboxStep) -> None:
        if not self._begun[step].done():
            self._begun[step].set_result(None)
