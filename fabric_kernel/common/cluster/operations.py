"""Starts and stops the scheduler in the notebook's kernel. This file works without Dask."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.requests import cluster as cluster_requests
from fabric_kernel.common.requests.cluster import Member, Started
from fabric_kernel.common.shell.context import Context
from fabric_kernel.common.state.session import session_of

if TYPE_CHECKING:
    from fabric_kernel.common.cluster.scheduler import NotebookScheduler

_scheduler: NotebookScheduler | None = None


@cluster_requests.start.handler
def start(context: Context, member: Member, workspace: str) -> Started | None:
    global _scheduler
    importlib.invalidate_caches()
    if importlib.util.find_spec("distributed") is None:
        return None
    from fabric_kernel.common.cluster.scheduler import NotebookScheduler

    stop(context)
    scheduler = NotebookScheduler(member, workspace, context.layout and context.layout.private)
    started, _scheduler = scheduler.start(), scheduler
    return started


@cluster_requests.bind.handler
def bind(context: Context, name: str, dashboard: str) -> None:
    if _scheduler is None:
        raise AgentError("The cluster has ended. Start another.")
    context.shell.user_ns[name] = _scheduler.connect(dashboard)
    session = session_of(context.shell)
    session.bindings.start_over()  # Or the next cell would be taken for its origin.
    session.origins[name] = (None, "%fabric cluster")


@cluster_requests.stop.handler
def stop(context: Context) -> None:
    global _scheduler
    scheduler, _scheduler = _scheduler, None
    if scheduler:
        scheduler.close()
