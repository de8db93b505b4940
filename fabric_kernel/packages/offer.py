"""Installs a package of the starting environment when a process in the sandbox first needs it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.common.requests.packages import Change, Grant, Wish
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.config.log import log
from fabric_kernel.errors import FabricError, KernelDiedError
from fabric_kernel.link.answers import checked
from fabric_kernel.packages.entries import Entry, parse_entries
from fabric_kernel.packages.environment import Environment

Install = Callable[[list[Entry]], Awaitable[tuple[Change | None, str]]]
"""Returns what changed, and why any of the entries could not be installed."""

_MAX_WAITING = 1000
_ONLY_FOR_THE_HOST = ("marks", "needs", "chunks")


class Offer:
    """All that a sandbox can do through this is to name distributions of the catalog."""

    def __init__(self, environment: Environment, catalog: dict[str, Any], install: Install) -> None:
        self.catalog = catalog
        self.known = parse_entries(catalog["packages"])
        self._link, self._install = environment.link, install
        self._task: asyncio.Task[None] | None = None
        self._granting: dict[int, asyncio.Task[None]] = {}

    async def open(self) -> None:
        """Call it again for each new kernel."""
        if self._task is None or self._task.done():
            listed = [entry.to_json(without=_ONLY_FOR_THE_HOST) for entry in self.known.values()]
            channel = self._link.channel(packages_requests.offer)
            try:
                await channel.send(zlib.compress(json.dumps(listed).encode()))
                await channel.receive()
            except BaseException:
                channel.close()
                raise
            self._task = asyncio.create_task(self._serve(channel))
        with contextlib.suppress(KernelDiedError):  # No kernel runs. Other processes find the offer alone.
            await self._link.operate(packages_requests.take_offer)

    async def close(self) -> None:
        tasks = [*self._granting.values(), *filter(None, [self._task])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, channel: Channel) -> None:
        try:
            with channel:
                while (message := await channel.receive_json()) and len(self._granting) < _MAX_WAITING:
                    wish: Wish = checked(message, Wish)
                    self._granting = {key: task for key, task in self._granting.items() if not task.done()}
                    if task := self._granting.get(wish["number"]):
                        task.cancel()
                    elif wish["names"]:
                        self._granting[wish["number"]] = asyncio.create_task(self._grant(channel, wish))
        except FabricError as error:
            log.debug("The offer of packages ended: %s", type(error).__name__)

    async def _grant(self, channel: Channel, wish: Wish) -> None:
        entries = [self.known[name] for name in self.known.keys() & wish["names"]]
        try:
            change, problem = await self._install(entries)
        except Exception as error:
            log.exception("Installing a package on offer failed")
            change, problem = None, f"{', '.join(map(str, entries))} could not be installed. {error}"
        with contextlib.suppress(FabricError):  # The link has ended, and the import with it.
            await channel.send_json(Grant(number=wish["number"], change=change, problem=problem))
