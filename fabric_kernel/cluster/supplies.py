"""Gives a cluster's workers the notebook's packages, and keeps the project's files the same on all."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any

from fabric_kernel.errors import FabricError, UnreachableError
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime


class Supplies:
    def __init__(self, notebook: Runtime, home: LiveSandbox, reporter: Reporter) -> None:
        """`home` is the sandbox on the notebook's machine."""
        self.modules: list[str] = []
        """What the notebook has imported."""
        self._notebook, self._home, self._reporter = notebook, home, reporter
        self._packages: list[dict[str, Any]] | None = None
        self._catalog: dict[str, Any] | None = None
        self._listing = asyncio.Lock()
        self._turns: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._said: set[str] = set()

    def imports_changed(self, modules: list[str]) -> None:
        self.modules, self._packages = modules, None

    async def install(self, worker: LiveSandbox) -> None:
        """What the notebook has imported, at its versions. The rest of its packages follow at first use."""
        if isinstance(self._notebook, LiveSandbox) and self._notebook.shares_packages_with(worker.target):
            return
        async with self._listing:
            self._catalog = self._catalog or await self._notebook.catalog()
            packages = self._packages = self._packages or await self._notebook.packages_in_use(self.modules)
        # Workers on one machine share what is installed there.
        async with self._turns[worker.folder_identity]:
            await worker.offer(self._catalog)
            for notice in await worker.install(packages):
                self._say(notice)

    async def update_packages(self, workers: Iterable[LiveSandbox]) -> None:
        await self._on_each(workers, self.install)

    def is_apart(self, worker: LiveSandbox) -> bool:
        """Whether it has another project folder than the notebook."""
        return worker.folder_identity != self._home.folder_identity

    async def send_files(self, workers: Iterable[LiveSandbox]) -> None:
        """From the notebook and the host to the workers."""
        if apart := self._one_for_each_folder(workers):
            await self._on_each([self._home], LiveSandbox.bring_files_home)
            await self._on_each(apart, LiveSandbox.send_edits)

    async def fetch_files(self, workers: Iterable[LiveSandbox]) -> None:
        """From the workers to the host and the notebook."""
        await self._on_each(self._one_for_each_folder(workers), LiveSandbox.bring_files_home)
        await self._on_each([self._home], LiveSandbox.send_edits)

    def _one_for_each_folder(self, workers: Iterable[LiveSandbox]) -> list[LiveSandbox]:
        apart = (worker for worker in workers if worker.is_connected and self.is_apart(worker))
        return list({worker.folder_identity: worker for worker in apart}.values())

    async def _on_each(
        self, sandboxes: Iterable[LiveSandbox], work: Callable[[LiveSandbox], Awaitable[None]]
    ) -> None:
        """A fault is told once, and holds up no task."""

        async def attempt(sandbox: LiveSandbox) -> None:
            try:
                with contextlib.suppress(UnreachableError):  # It catches up when its link is back.
                    await sandbox.while_reachable(work(sandbox))
            except FabricError as error:
                if sandbox.phase.is_in_use:
                    self._say(f"The cluster's sandboxes on {sandbox.label} are not up to date. {error}")

        await asyncio.gather(*map(attempt, sandboxes))

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._reporter.notice(text)
