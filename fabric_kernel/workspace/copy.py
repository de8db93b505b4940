"""One sandbox's view of the workspace."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Literal

from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.common.requests import files as files_requests
from fabric_kernel.errors import UsageError
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.workspace.failures import explained
from fabric_kernel.workspace.listing import FileInfo
from fabric_kernel.workspace.workspace import Workspace

if TYPE_CHECKING:
    from fabric_kernel.workspace.reports import Copied, SyncReport, TransferReport

PathLike = str | os.PathLike[str]
Missing = Literal["fetch", "delete"]
"""What becomes of the files whose absence on the host has paused sync."""
_PIECE = 1 << 20


class Copy(ABC):
    def __init__(self, workspace: Workspace, link: Link, reporter: Reporter) -> None:
        self.workspace, self.link, self.reporter = workspace, link, reporter

    @abstractmethod
    async def start(self, *, resumed: bool = False) -> int:
        """Give the sandbox the workspace, and return the bytes sent.

        If another process started the sandbox, it is `resumed`, and a failure to send is only a notice.
        """

    @abstractmethod
    async def before_cell(self, code: str = "") -> None:
        """Send every edit saved so far, and the notebooks that `code` names. With none, never suspend."""

    @abstractmethod
    def after_cell(self) -> None:
        """Never blocks. What the cell wrote comes home in the background."""

    @abstractmethod
    async def sync(self, missing: Missing | None = None, *, leaving: bool = False) -> SyncReport:
        """Move everything that differs, both ways. Files come home even if sending fails.

        For a user who is `leaving` the sandbox, a failure to send is only a notice.
        """

    async def send_edits(self) -> None:
        """Send every edit saved so far, whether or not a cell runs."""
        await self._catch_up()

    async def bring_home_now(self) -> None:  # noqa: B027
        """Fetch the files that a running cell has finished, without waiting for them to come to rest."""

    async def not_at_home(self) -> dict[str, Stamp]:
        """The sandbox's files that no sync has copied, and folders that none enters. It needs no project."""
        return {}

    @abstractmethod
    async def close(self) -> None:
        """Stop watching. Nothing more is moved. Closing twice is harmless."""

    async def upload(
        self, source: PathLike, destination: PathLike | None = None, *, cwd: str | None = None
    ) -> TransferReport:
        """Copy a file, a folder or a glob's matches to the sandbox, by the table in docs/workspace.md."""
        from fabric_kernel.workspace.upload import upload

        with explained():
            async with self._by_hand(writes=True) as copied:
                return await upload(
                    self.workspace,
                    self.link,
                    self.reporter,
                    _text(source),
                    _text(destination or "."),
                    cwd,
                    copied,
                )

    async def download(
        self, source: PathLike, destination: PathLike | None = None, *, cwd: str | None = None
    ) -> TransferReport:
        """The reverse of `upload`. Whatever the sandbox answers, only what `source` names is written."""
        from fabric_kernel.workspace.download import download

        with explained():
            async with self._by_hand(writes=False) as copied:
                return await download(
                    self.workspace,
                    self.link,
                    self.reporter,
                    _text(source),
                    _text(destination or "."),
                    cwd,
                    copied,
                )

    async def read_file(self, path: PathLike) -> bytes:
        await self._catch_up()
        with self.link.channel(files_requests.read, path=_text(path)) as channel:
            return b"".join([piece async for piece in channel])

    async def write_file(self, path: PathLike, data: bytes | str) -> None:
        """Atomically, making its folders. In the workspace it counts as a cell's write."""
        content = data.encode() if isinstance(data, str) else data
        async with self._by_hand(writes=True):
            with self.link.channel(files_requests.write, path=_text(path)) as channel:
                for at in range(0, len(content), _PIECE):
                    await channel.send(bytes(content[at : at + _PIECE]))
                channel.finish()
                await channel.result()

    async def list_files(self, path: PathLike = ".") -> list[FileInfo]:
        await self._catch_up()
        return list(map(FileInfo.of, await self.link.call(files_requests.entries, path=_text(path))))

    @abstractmethod
    async def _catch_up(self) -> None:
        """Like `before_cell`, but no cell begins."""

    @abstractmethod
    def _by_hand(self, writes: bool) -> contextlib.AbstractAsyncContextManager[Copied]:
        """Surrounds a transfer that the user asked for. `writes` says that it changes the sandbox."""


def _text(path: PathLike) -> str:
    text = os.fspath(path)
    if not text or "\0" in text or len(text) > 4096:
        raise UsageError(f"{text[:60]!r} is not a path. Name a file or a folder.")
    return text
