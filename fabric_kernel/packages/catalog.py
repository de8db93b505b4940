"""Installs a package of the starting environment when a cell first imports it."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.errors import FabricError
from fabric_kernel.packages.entries import Entry, parse_entries
from fabric_kernel.packages.environment import Environment
from fabric_kernel.packages.host import CATALOG_FORMAT

# These look for a companion once, as they are imported, and fail or do less without it.
_COMPANIONS = {"plotly": ("nbformat",), "tqdm": ("ipywidgets",)}


class Offer:
    """All that a sandbox can do through this is to name distributions of the catalog."""

    def __init__(self, environment: Environment, catalog: dict[str, Any], turn: asyncio.Lock) -> None:
        """`turn` is held while installing."""
        self.catalog = catalog
        self._environment, self._turn = environment, turn
        readable = catalog.get("format") == CATALOG_FORMAT
        self._known = parse_entries(catalog.get("packages", []) if readable else [])
        self._task: asyncio.Task[None] | None = None
        self._granting: dict[int, asyncio.Task[None]] = {}

    async def open(self) -> None:
        """Call it again for each new kernel."""
        if self._task is None or self._task.done():
            channel = self._environment.link.channel(packages_requests.wishes)
            try:
                await channel.receive()
            except BaseException:
                channel.close()
                raise
            self._task = asyncio.create_task(self._serve(channel))
        modules: dict[str, list[str]] = {}
        for entry in self._known.values():
            for module in entry.modules:
                modules.setdefault(module, []).append(entry.name)
        await self._environment.link.operate(packages_requests.offer, modules=modules)

    async def close(self) -> None:
        tasks = [*self._granting.values(), *filter(None, [self._task])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _serve(self, channel: Channel) -> None:
        with channel, contextlib.suppress(FabricError):
            while wish := await channel.receive_json():
                self._granting = {number: task for number, task in self._granting.items() if not task.done()}
                match wish:
                    case {"number": int() as number, "names": list() as names} if (
                        number not in self._granting
                    ):
                        if len(self._granting) > len(self._known) + 100:
                            return
                        self._granting[number] = asyncio.create_task(self._answer(channel, number, names))
                    case {"number": int() as number} if number in self._granting:
                        self._granting[number].cancel()

    async def _answer(self, channel: Channel, number: int, names: list[Any]) -> None:
        asked = {name for name in names if isinstance(name, str)}
        asked.update(*(_COMPANIONS.get(name, ()) for name in asked))
        entries = [entry for name, entry in self._known.items() if name in asked]
        change = None
        try:
            async with self._turn:
                change = await self._install(entries)
        except (FabricError, OSError) as error:
            self._environment.reporter.notice(
                f"{', '.join(map(str, entries))} could not be installed. {error}"
            )
        finally:
            with contextlib.suppress(FabricError):
                await channel.send_json({"number": number, "change": change})

    async def _install(self, entries: list[Entry]) -> Any:
        from fabric_kernel.packages.dependencies import Follower, listing

        names = [entry.name for entry in entries]
        present = parse_entries(await self._environment.link.call(packages_requests.present, names=names))
        if not (missing := [entry for entry in entries if entry.name not in present]):
            return {"modules": {}, "native": [], "path_files": []}  # Another thread's wish has brought them.
        follower = Follower(self._environment, self._known, None, of_host=self.catalog.get("of_host") is True)
        outcome = await follower.install(missing, present, set(names))
        installed = listing(str(entry) for entry in outcome.installed if entry.name in names)
        said = [f"Installed {installed}, which the notebook had before it moved."] if installed else []
        self._environment.reporter.notice(" ".join([*said, *outcome.notices]))
        return outcome.change
