"""The part of `list` and `gc` that concerns projects' folders on machines."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabric_kernel.commands.cards import Table, counted
from fabric_kernel.commands.kept_data import LAYER_LIMIT, Kept
from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.common.requests import packages as packages_requests
from fabric_kernel.config.folders import find_root
from fabric_kernel.errors import FabricError, SandboxGoneError, TransientError
from fabric_kernel.link import Destination, Link
from fabric_kernel.reporter import format_bytes, format_duration
from fabric_kernel.sandbox.lifetime.machine_folders import MachineFolder, all_folders
from fabric_kernel.sandbox.lifetime.record import new_id
from fabric_kernel.sandbox.session import HostSession
from fabric_kernel.sandbox.targets import open_provider
from fabric_kernel.workspace import usage
from fabric_kernel.workspace.ledger import Ledger
from fabric_kernel.workspace.notices import name_some, printable

_CONNECT_SECONDS = 30.0
_LONGEST_VISIT = 3600.0


def describe(folder: MachineFolder) -> dict[str, Any]:
    """The sizes are those at the last sync, so that no machine need be asked."""
    last = usage.recall(folder.state_folder)
    return {
        "target": folder.target.label,
        "path": folder.path,
        "workspace": folder.workspace,
        "sandboxes": folder.users(),
        "files": last and last.files,
        "bytes": last and last.bytes,
        "only_there": last and last.only_there,
        "synced_seconds_ago": last and round(time.time() - last.synced_at, 1),
    }


def describe_all() -> list[dict[str, Any]]:
    return [describe(folder) for folder in all_folders()]


def table_of(folders: list[dict[str, Any]]) -> Table:
    def state(each: dict[str, Any]) -> str:
        ago = each["synced_seconds_ago"]
        use = "in use" if each["sandboxes"] else "" if ago is None else f"synced {format_duration(ago)} ago"
        only_there = f"{counted(each['only_there'], 'file')} only there" if each["only_there"] else ""
        return ", ".join(filter(None, (use, only_there)))

    rows = [
        (each["target"], printable(each["path"]), format_bytes(each["bytes"] or 0), state(each))
        for each in folders
    ]
    return Table(("on", "folder", "size", "state"), rows, "Projects' folders on machines")


@dataclass
class Collection:
    freed: list[dict[str, Any]] = field(default_factory=list)
    staying: list[dict[str, Any]] = field(default_factory=list)
    """Each has a `reason`."""
    layers: dict[str, Kept] = field(default_factory=dict)
    """By disk, the package layers of the machines that were visited."""

    def notes(self) -> list[str]:
        return [
            f"{printable(each['path'])} stays on {each['target']}. {each['reason']}" for each in self.staying
        ]


async def collect(session: HostSession, *, dry_run: bool) -> Collection:
    """Free the folders that no sandbox uses, and whose files are all at home."""
    found = Collection()
    for folder in all_folders():
        described = describe(folder)
        if described["sandboxes"]:
            continue
        if folder.target.dir:
            reason = "It was named with --dir, so only you remove it."
        else:
            session.reporter.progress(f"Looking at {printable(folder.path)} on {folder.target.label}")
            reason = await _free(session, folder, dry_run, found)
        if reason:
            found.staying.append(described | {"reason": reason})
        else:
            found.freed.append(described)
    return found


async def _free(session: HostSession, folder: MachineFolder, dry_run: bool, found: Collection) -> str:
    """Returns why the folder stays, or "" if it is no more."""
    ledger = Ledger(folder.state_folder)
    async with ledger.locked():  # A sandbox that starts meanwhile waits, and then finds a new folder.
        if folder.users():
            return "A sandbox has begun to use it."
        at_home = await asyncio.to_thread(usage.at_home, ledger, folder.workspace)
        try:
            only_there = await _ask_to_free(session, folder, at_home, dry_run, found)
        except SandboxGoneError:
            only_there = []
        except FabricError as error:
            return str(error)
        if only_there:
            return f"These are not on this computer: {name_some(only_there)}. Fetch or delete them first."
        if not dry_run:
            folder.forget()
    return ""


async def _ask_to_free(
    session: HostSession, folder: MachineFolder, at_home: dict[str, Any], dry_run: bool, found: Collection
) -> list[str]:
    root, reporter = find_root(Path(folder.project)), session.reporter
    target, machine = open_provider(folder.target, root, reporter).way_to_disk(folder.machine)
    provider, machine.id = open_provider(target, root, reporter), new_id()
    link = Link(provider, machine, Destination(folder.target.python or "", layer=""))
    try:
        try:
            async with asyncio.timeout(None if reporter.can_ask else _CONNECT_SECONDS):
                if machine.persistent:
                    await provider.attach(machine)
                await link.open()
        except TimeoutError:
            raise TransientError("The machine does not answer.") from None
        # This agent has no record and no watchdog, so it must end by itself if this process dies.
        await link.call(agent_requests.end_after, seconds=_LONGEST_VISIT)
        try:
            if folder.disk not in found.layers:
                size = await link.call(packages_requests.trim, dry_run=dry_run)
                what = f"package layers on {folder.target.label}"
                found.layers[folder.disk] = Kept(what=what, bytes=size, limit=LAYER_LIMIT)
            return await link.call(
                files_requests.free, folder=folder.path, disk=folder.disk, at_home=at_home, dry_run=dry_run
            )
        finally:
            await link.stop_agent()
    finally:
        await link.close()
        await provider.close()
