"""The host's line to the scheduler in the notebook's kernel."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from typing import Literal

from fabric_kernel.common.requests import cluster as cluster_requests
from fabric_kernel.common.requests.cluster import Member, News, Order, Started
from fabric_kernel.errors import FabricError, UnavailableError
from fabric_kernel.link.answers import checked
from fabric_kernel.packages import host_packages
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime

_DASK = ["dask", "distributed"]


async def start_scheduler(notebook: Runtime, home: LiveSandbox, member: Member) -> Started:
    """A sandbox without Dask gets the host's."""
    home.session.reporter.progress("Starting Dask's scheduler")
    started = await notebook.operate(cluster_requests.start, member=member, workspace=home.workspace_path)
    if started is None and notebook is home:
        packages = await asyncio.to_thread(host_packages, [*_DASK, "bokeh"], home.session.store)
        for notice in await home.install(packages):
            home.session.reporter.notice(notice)
        started = await home.operate(cluster_requests.start, member=member, workspace=home.workspace_path)
    if started is None:
        raise UnavailableError(
            "A cluster needs Dask. Run `%pip install distributed bokeh`, or install fabric-kernel[dask]."
        )
    return started


class SchedulerLine:
    def __init__(self, home: LiveSandbox, started: Started) -> None:
        self.address, self.dashboard_port = started["address"], started["dashboard_port"]
        self.joined: set[str] = set()
        """The sandboxes whose workers the scheduler has."""
        self.is_busy = self.holds_results = False
        self._channel = home.channel(cluster_requests.control)
        self._changed = asyncio.Event()
        self._retiring = 0
        self._is_closed = False

    def order(self, do: Literal["go on", "retire", "drop", "sync"], *ids: str) -> None:
        self._channel.send_nowait(json.dumps(Order(do=do, ids=list(ids))).encode())

    async def hear(self) -> News | None:
        """None once the scheduler has closed, or its kernel has ended."""
        try:
            message = await self._channel.receive_json()
            news: News | None = message and checked(message, News)
        except FabricError:
            return None
        if news:
            self.joined = set(news["joined"])
            self.is_busy, self.holds_results = news["busy"], news["holds_results"]
            self._retiring -= news["event"] == "retired"
            self._changed.set()
        return news

    async def until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self._is_closed):
            self._changed.clear()
            await self._changed.wait()

    async def retire(self, *ids: str) -> None:
        """Move their results to other workers. One whose results have nowhere to go stays `joined`."""
        self._retiring += 1
        self.order("retire", *ids)
        await self.until(lambda: self._retiring <= 0)

    def close(self) -> None:
        """The scheduler closes too."""
        self._channel.close()
        self._is_closed = True
        self._changed.set()
