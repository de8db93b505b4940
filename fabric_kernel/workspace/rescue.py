"""Saves files that can't come home to the project, from a machine that is about to be deleted."""

from __future__ import annotations

from pathlib import Path

from fabric_kernel.common.files.receiver import Item, Outcome, Receiver
from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.common.files.tree import Tree
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.link import Link
from fabric_kernel.workspace.limits import OVER_THE_LIMIT

FOLDER = "rescued"
"""In `FABRIC_HOME`."""


class _Bounded(Receiver):
    def __init__(self, tree: Tree, room: int, parent: str = "") -> None:
        super().__init__(tree, lambda name: parent + name)
        self._room = room

    def refusal(self, item: Item) -> str | None:
        return OVER_THE_LIMIT if self.bytes + item.size > self._room else None


async def rescue(link: Link, stamps: dict[str, Stamp], destination: Path, room: int) -> list[str]:
    """Copy these paths, small ones first and folders whole, up to `room` bytes. Returns those left out."""
    left_out: list[str] = []

    def note(outcomes: list[Outcome]) -> None:
        left_out.extend(each.path for each in outcomes if each.problem)

    files = sorted(
        (path for path in stamps if not stamps[path].is_folder), key=lambda path: stamps[path].size
    )
    destination.mkdir(parents=True, exist_ok=True)
    with Tree(str(destination)) as tree:
        receiver = _Bounded(tree, room)
        with link.channel(files_requests.pull, paths=dict.fromkeys(files), steady_only=False) as channel:
            await receiver.receive(channel, note)
        for folder in sorted(stamps.keys() - files):
            room -= receiver.bytes
            receiver = _Bounded(tree, room, folder[: folder.rfind("/") + 1])
            with link.channel(files_requests.download, source=folder, cwd=link.workspace) as channel:
                await channel.receive_json()
                await receiver.receive(channel, note)
    return left_out
