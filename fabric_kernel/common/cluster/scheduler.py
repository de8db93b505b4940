"""Dask's scheduler, in a thread of the notebook's kernel as with `LocalCluster`, and its line to the host."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import json
import logging
import os
import sys
import threading
from typing import Any

import dask
from distributed import Client, Scheduler, SchedulerPlugin
from distributed.protocol.pickle import dumps
from distributed.utils import silence_logging_cmgr

from fabric_kernel.common.cluster.comms import PREFIX, Transport
from fabric_kernel.common.cluster.project import Folders
from fabric_kernel.common.cluster.scattered import keep_scattered_data
from fabric_kernel.common.cluster.sockets import listening_socket
from fabric_kernel.common.requests.cluster import CONTROL_PORT, Member, News, Order, Started

# Dask's messages with which a client's code or data sets out, and those that tell it of an outcome.
_SUBMISSIONS = {"update-graph", "scatter", "broadcast", "register_worker_plugin"}
_OUTCOMES = {"key-in-memory", "task-erred"}
_TICK = 0.5
_CLOSE_SECONDS = 20.0


class NotebookScheduler:
    def __init__(self, member: Member, workspace: str, scratch: str | None) -> None:
        self._member, self._workspace, self._scratch = member, workspace, scratch
        self._thread = threading.Thread(target=self._serve, name="Dask's scheduler", daemon=True)
        self._started: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._client: Client | None = None
        self._settings = contextlib.ExitStack()
        self._host: asyncio.StreamWriter | None = None
        self._needs_sync = False
        self._submissions = 0
        self._told: object = None
        self._packages = _packages_version()
        self._modules = _top_modules()
        self._folders: object = None

    def start(self) -> Started:
        Transport(self._member, self._hold_messages)
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self._started.cancel()
            raise
        self._dashboards = _top_modules() - self._modules  # No worker needs these.
        port = self._scheduler.service_ports["dashboard"]
        return {"address": self._scheduler.address, "dashboard_port": port, "modules": sorted(self._modules)}

    def connect(self, dashboard: str) -> Client:
        self._settings.enter_context(dask.config.set({"distributed.dashboard.link": dashboard}))
        if self._client is None or self._client.status != "running":
            self._client = Client(self._scheduler.address, loop=self._scheduler.loop)
        return self._client

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has closed by itself, and so has its loop.
            self._loop.call_soon_threadsafe(self._ending.set)
        self._thread.join(_CLOSE_SECONDS)

    def _serve(self) -> None:
        with self._settings:
            self._settings.enter_context(silence_logging_cmgr(logging.WARNING))
            try:
                asyncio.run(self._run())
            except Exception as error:
                if not self._started.done():
                    self._started.set_exception(error)

    async def _run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ending, self._go_on, self._asking = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        # The host knows a worker that is lost from one whose link is being mended.
        with dask.config.set({"distributed.scheduler.worker-ttl": None}):
            self._scheduler = scheduler = Scheduler(
                host=f"{PREFIX}{self._member['id']}", dashboard=True, dashboard_address="127.0.0.1:0"
            )
        keep_scattered_data(scheduler, self._scratch)
        control = listening_socket(self._member["id"], CONTROL_PORT)
        async with scheduler:
            scheduler.add_plugin(_Membership(self._tell_state))
            await self._share_folders()
            with contextlib.closing(await asyncio.start_unix_server(self._obey, control)):
                self._started.set_result(None)  # It raises if the start was interrupted.
                while not self._ending.is_set() and scheduler.status.name == "running":
                    self._tell_state()
                    with contextlib.suppress(asyncio.TimeoutError):
                        await asyncio.wait_for(self._ending.wait(), _TICK)
            self._settings.enter_context(silence_logging_cmgr(logging.CRITICAL))  # Workers are lost now.
            host, self._host = self._host, None
            self._go_on.set()
            if host:
                host.close()
            if self._client:
                await self._client._close(fast=True)

    async def _obey(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._host, retiring = writer, set()
        with contextlib.suppress(ConnectionError):
            async for line in reader:
                order: Order = json.loads(line)
                if order["do"] == "go on":
                    self._go_on.set()
                elif order["do"] == "sync":
                    self._needs_sync = True
                else:
                    retiring.add(task := asyncio.ensure_future(self._let_go(order)))
                    task.add_done_callback(retiring.discard)
        self._ending.set()

    async def _let_go(self, order: Order) -> None:
        scheduler = self._scheduler
        addresses = [worker.address for worker in scheduler.workers.values() if worker.name in order["ids"]]
        if order["do"] == "drop":
            for address in addresses:
                await scheduler.remove_worker(address, stimulus_id="fabric-drop", expected=True)
            return
        try:
            await scheduler.retire_workers(addresses, close_workers=True)
        finally:
            self._tell("retired")

    def _news(self, event: Any, modules: list[str] | None = None) -> News:
        scheduler = self._scheduler
        workers = scheduler.workers.values()
        return {
            "event": event,
            "joined": [str(worker.name) for worker in workers],
            "busy": bool(
                scheduler.queued or scheduler.unrunnable or any(each.processing for each in workers)
            ),
            "submissions": self._submissions,
            "holds_results": any(worker.has_what for worker in workers),
            "modules": modules,
        }

    def _tell(self, event: str, modules: list[str] | None = None) -> None:
        if self._host:
            self._told = news = self._news(event, modules)
            self._host.write(json.dumps(news).encode() + b"\n")

    def _tell_state(self) -> None:
        if self._news("state") != self._told:
            self._tell("state")

    async def _ask(self, event: str, modules: list[str] | None = None) -> None:
        async with self._asking:
            if self._host:
                self._go_on.clear()
                self._tell(event, modules)
                await self._go_on.wait()

    def _hold_messages(self, comm: Any) -> None:
        """Tasks must find what the cell has just written, and the cell what its tasks wrote.

        Dask gathers messages while one batch waits, so a flood of tasks costs a few round trips.
        """
        write = comm.write

        async def write_when_ready(message: Any, *arguments: Any, **options: Any) -> int:
            batch = message if isinstance(message, list | tuple) else [message]
            kinds = {each.get("op") for each in batch if type(each) is dict and type(each.get("op")) is str}
            if kinds & _SUBMISSIONS:
                await self._before_submission()
            elif self._needs_sync and kinds & _OUTCOMES:
                await self._ask("has results")
            return await write(message, *arguments, **options)

        comm.write = write_when_ready

    async def _before_submission(self) -> None:
        self._submissions += 1
        modules, packages = _top_modules() - self._dashboards, _packages_version()
        if (modules, packages) != (self._modules, self._packages):
            self._modules, self._packages = modules, packages
            await self._ask("submits", sorted(modules))
        elif self._needs_sync:
            await self._ask("submits")
        await self._share_folders()

    async def _share_folders(self) -> None:
        with contextlib.suppress(OSError):  # The current folder is deleted, or a worker is lost meanwhile.
            if (now := (os.getcwd(), sys.path.copy())) != self._folders:
                self._folders, plugin = now, dumps(Folders(self._workspace))
                await self._scheduler.register_worker_plugin(None, plugin, Folders.name, idempotent=False)


class _Membership(SchedulerPlugin):
    def __init__(self, on_change: Any) -> None:
        self._on_change = on_change

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._on_change()

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._on_change()


def _top_modules() -> set[str]:
    return {name for name in sys.modules.copy() if "." not in name} - {"fabric_kernel"}


def _packages_version() -> list[int]:
    """Changes when a package is installed or removed."""
    sites = [folder for folder in sys.path if str(folder).endswith("-packages") and os.path.isdir(folder)]
    return [os.stat(folder).st_mtime_ns for folder in sites]
