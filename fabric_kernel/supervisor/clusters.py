"""The notebook's one Dask cluster. Its scheduler is in the kernel, so it ends when cells leave that."""

from __future__ import annotations

import asyncio
import contextlib
import functools

from fabric_kernel.cluster.cluster import Cluster
from fabric_kernel.common.requests import cluster as cluster_requests
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, SandboxError
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.runtime import Runtime
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.tasks import Tasks
from fabric_kernel.supervisor.activity import Activity
from fabric_kernel.supervisor.forwards import Forwards
from fabric_kernel.supervisor.idle import idle_limit


class Clusters:
    def __init__(self, session: HostSession, forwards: Forwards, activity: Activity, endings: Tasks) -> None:
        self.current: Cluster | None = None
        self.name = "client"
        """The variable that holds the client."""
        self.dashboard: str | None = None
        self._session, self._forwards, self._endings = session, forwards, endings
        self._activity, self._is_closing = activity, False
        self._ending: asyncio.Task[None] | None = None

    async def resize(
        self,
        notebook: Runtime,
        target: Target,
        count: int,
        threads: int | None,
        name: str | None,
        trust: bool,
    ) -> None:
        """Start a cluster if there is none. One that is new and gets no worker is ended again."""
        await self.ended()
        is_new, cluster = self.current is None, self.current or Cluster(self._session, notebook)
        cluster.is_trusted |= trust
        cluster.check_trust(target)
        self.current, self.name = cluster, name or ("client" if is_new else self.name)
        try:
            if is_new:
                cluster.on_over.subscribe(functools.partial(self._end_and_tell, cluster))
                await cluster.start(self._idle_limit)
                forward = await self._forwards.open(cluster.scheduler.dashboard_port, None)
                self.dashboard = f"{forward.url}/status"
            await cluster.resize(target, count, threads)
        except BaseException:
            if is_new and not cluster.sandboxes:
                await self.stop()
            elif self.current:
                await self._bind(notebook)
            raise
        if self.current is not cluster:
            raise SandboxError("The cluster ended while its workers were starting. Run the command again.")
        await self._bind(notebook)

    async def stop(self) -> None:
        if cluster := self.current:
            self._end(cluster)
            # Its own closing would do the same, but the next cell might begin before that.
            with contextlib.suppress(FabricError):
                await cluster.notebook.operate(cluster_requests.stop)
        await self.ended()

    async def close(self) -> None:
        self._is_closing = True
        if self.current:
            self._end(self.current)

    async def ended(self) -> None:
        """Wait for the workers of a cluster that is ending."""
        if self._ending:
            await asyncio.wait([self._ending])

    def cells_moved(self, runtime: Runtime | None) -> None:
        if self.current and runtime is not self.current.notebook:
            self._end_and_tell(self.current, "cells have left the kernel that its scheduler ran in")

    def _idle_limit(self, sandbox: LiveSandbox) -> float | None:
        """The notebook's own sandbox is in use while cells run, whether or not they submit tasks."""
        limit, activity = idle_limit(sandbox), self._activity
        if limit and self.current and sandbox is self.current.notebook:
            return None if activity.in_cell or self._session.clock.now() - activity.last < limit else limit
        return limit

    async def _bind(self, notebook: Runtime) -> None:
        assert self.dashboard
        await notebook.operate(cluster_requests.bind, name=self.name, dashboard=self.dashboard)

    def _end_and_tell(self, cluster: Cluster, why: str) -> None:
        if cluster is not self.current:
            return
        lines = [
            f"`%fabric cluster {group.target.label} --workers {count}`"
            for group in cluster.groups.values()
            if (count := len(group.workers) + group.resting)
        ]
        way_on = f" To start another: {', then '.join(lines)}." if lines else ""
        self._end(cluster, f"The cluster has ended, with its futures, because {why}.{way_on}")

    def _end(self, cluster: Cluster, news: str = "") -> None:
        async def end(has_dashboard: bool) -> None:
            await cluster.end()
            if has_dashboard:
                await self._forwards.stop(cluster.scheduler.dashboard_port)
            if news and not self._is_closing:
                self._session.reporter.warn(news)

        self._ending = self._endings.start(end(bool(self.dashboard)), "Stopping the cluster")
        self.current = self.dashboard = None
