"""The shell that loaded the extension, as a runtime that state can leave and come back to."""

from __future__ import annotations

import asyncio
import contextlib
import os
import platform
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from fabric_kernel.common import state
from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.requests.declarations import Answer, Operation, P, find_handler
from fabric_kernel.common.shell.context import Context
from fabric_kernel.config.folders import is_home_or_above
from fabric_kernel.errors import UsageError
from fabric_kernel.extension.bridge import Bridge
from fabric_kernel.extension.imports import ImportGuard
from fabric_kernel.link.failures import translate
from fabric_kernel.packages import host_catalog, host_packages
from fabric_kernel.sandbox.runtime import Runtime, Saved, Surroundings
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.stopwatch import timing
from fabric_kernel.workspace.shared import SharedCopy

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Manifest
    from fabric_kernel.workspace import SyncReport

T = TypeVar("T")


class HostRuntime(Runtime):
    """It saves straight into the store and loads straight from it, so nothing is fetched or stocked."""

    def __init__(self, shell: Any, session: HostSession, bridge: Bridge, guard: ImportGuard) -> None:
        self.label, self.python = "host", platform.python_version()
        self.workspace = session.workspace(on_host=True)
        self._shell, self._session, self._bridge, self._guard = shell, session, bridge, guard
        self._bytes_new = 0
        # It tells which files the cells wrote, for `restore`. Only a transfer would need a link.
        self._files = SharedCopy(self.workspace, cast(Any, None), session.reporter)
        state.track(shell, str(self.workspace.root), [])

    async def start(self) -> None:
        if not is_home_or_above(self.workspace.root):
            await self._files.start()

    @contextlib.asynccontextmanager
    async def using_files(self) -> AsyncIterator[None]:
        """Surrounds the user's code, so that the files it writes count as this notebook's."""
        await self._files.before_cell()
        try:
            yield
        finally:
            self._files.after_cell()

    async def close(self) -> None:
        await self._files.close()

    @property
    def untrusted(self) -> bool:
        return False

    def distrust(self) -> None:
        """Nothing to note: state that the user has let load here has already run as them."""

    def status(self) -> dict[str, Any]:
        return {
            **dict.fromkeys(("provider", "target"), self.label),
            **dict.fromkeys(("isolated", "billed"), False),
            "sandbox_id": None,
            "status": "running",
            "python": self.python,
            "workspace": str(self.workspace.root),
        }

    async def operate(self, operation: Operation[P, Answer], /, *_: P.args, **params: P.kwargs) -> Answer:
        handler = find_handler(operation.name)
        context = Context(self._shell, cast(Any, None), lambda text: None)
        return await self._in_shell(lambda: handler(context, **params))

    async def look_up(self, names: Sequence[str]) -> Surroundings:
        return Surroundings(**await self.operate(shell_requests.look_up, names=list(names)))

    async def sync(self) -> SyncReport:
        return await self._files.sync()

    @timing("variables")
    async def save(self, names: Sequence[str] | None = None) -> Saved:
        def save() -> Saved:
            with self._session.store.writer() as writer:
                saved = state.save(self._shell, writer, None if names is None else list(names))
            self._bytes_new += writer.bytes_new
            return {**saved, "pin": os.urandom(8).hex()}

        return await self._in_shell(save)

    async def fetch(self, saved: Saved) -> int:
        bytes_new, self._bytes_new = self._bytes_new, 0
        return bytes_new

    async def release(self, saved: Saved) -> None:
        pass

    @timing("packages")
    async def packages_in_use(self, modules: Sequence[str]) -> list[dict[str, Any]]:
        return await asyncio.to_thread(host_packages, list(modules), self._session.store)

    @timing("packages")
    async def catalog(self) -> dict[str, Any]:
        return await asyncio.to_thread(host_catalog)

    async def stock(self, manifest: Manifest) -> tuple[int, list[str]]:
        """Fabric installs nothing in the user's own environment. The load names what lacks a package."""
        return 0, []

    async def clear(self) -> None:
        raise UsageError("Fabric never empties the host's shell. `%reset` does.")

    @timing("variables")
    async def load(self, saved: Saved, *, replace: bool = True) -> dict[str, Any]:
        def load() -> dict[str, Any]:
            # Trusted state may need the user's own modules.
            with self._guard.switched(on=False), self._keeping_history():
                return state.load(self._shell, saved, self._session.store.source(), replace=replace)

        return await self._in_shell(load)

    @contextlib.contextmanager
    def _keeping_history(self) -> Iterator[None]:
        """This shell saw every cell, wherever it ran, and its database refuses a number twice."""
        shell, history = self._shell, self._shell.history_manager
        count, inputs = shell.execution_count, (history.input_hist_parsed, history.input_hist_raw)
        copies = [list(each) for each in inputs]
        try:
            yield
        finally:
            shell.execution_count = count
            inputs[0][:], inputs[1][:] = copies

    async def _in_shell(self, function: Callable[[], T]) -> T:
        try:
            return await self._bridge.in_shell(function)
        except AgentError as error:
            raise translate(error) from error
