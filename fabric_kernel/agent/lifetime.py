"""The `agent` service: how the sandbox is set up, and when it ends."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import time
from typing import TYPE_CHECKING

from fabric_kernel.common.files.removal import remove_tree
from fabric_kernel.common.layout import FOLDER_REMOVED
from fabric_kernel.common.processes import kill_descendants
from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

# The last guard, for a host that never comes back. A laptop may well sleep for a weekend.
ABANDONED_AFTER = 7 * 24 * 3600.0
_TIME_TO_ANSWER = 0.02


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._deadline: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._serving = asyncio.current_task()
        self._check()

    @agent_requests.configure.handler
    async def configure(self, channel: Channel, env: dict[str, str], secret: list[str], folder: str) -> None:
        agent = self._agent
        agent.env.update(env)
        agent.secret_names = secret
        agent.folder = os.path.normpath(os.path.join(agent.layout.workspace, folder))
        os.makedirs(agent.folder, exist_ok=True)

    @agent_requests.end_after.handler
    async def end_after(self, channel: Channel, seconds: float | None) -> None:
        self._deadline = None if seconds is None else time.time() + seconds
        self._check()

    @agent_requests.stop.handler
    async def stop(self, channel: Channel) -> None:
        try:
            self._end_processes()
            if not self._agent.layout.local:
                await self._remove_files()
            await channel.send(b"")
        finally:
            asyncio.get_running_loop().call_later(_TIME_TO_ANSWER, self._agent.stopping.set)

    async def _remove_files(self) -> None:
        """In a thread, because the host takes a long silence for a dropped link."""
        from fabric_kernel.common.files.threads import in_thread

        layout = self._agent.layout
        # No request, under way or to come, may tell a host of these deletions: it would repeat them.
        for task in asyncio.all_tasks() - {self._serving, asyncio.current_task()}:
            task.cancel()
        try:
            with contextlib.suppress(OSError):
                if layout.has_private_workspace:
                    os.rename(layout.workspace, f"{layout.workspace}-{os.urandom(4).hex()}")
                await in_thread(remove_tree, layout.private)
        finally:
            remove_tree(layout.private)  # Requests may have left something as they ended.
            self._agent.exit_code = FOLDER_REMOVED

    def _check(self) -> None:
        if self._timer:
            self._timer.cancel()
        left = (
            ABANDONED_AFTER - self._agent.silence()
            if self._deadline is None
            else self._deadline - time.time()
        )
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(min(left, 60), self._check)
        else:
            self._end_processes()
            if self._deadline is None and not self._agent.layout.local:
                self._remove_scratch_data()
            self._agent.stopping.set()

    def _end_processes(self) -> None:
        layout = self._agent.layout
        # The agent's parent adopts the daemons that cells start, unless it has been killed itself.
        root = self._agent.parent if os.getppid() == self._agent.parent else os.getpid()
        kill_descendants(root, spare=os.getpid())
        shutil.rmtree(layout.sockets, ignore_errors=True)

    def _remove_scratch_data(self) -> None:
        """The private folder itself stays: by it, a host that comes back after all finds the machine."""
        layout = self._agent.layout
        with contextlib.suppress(FileNotFoundError):
            for entry in os.scandir(layout.private):
                if entry.is_dir(follow_symlinks=False) and entry.path != layout.workspace:
                    remove_tree(entry.path)
