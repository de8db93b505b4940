"""Keeps git on a remote machine answering as it does at home."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import shutil
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from fabric_kernel.common.requests import git as git_requests
from fabric_kernel.config.folders import find_git_root
from fabric_kernel.errors import SandboxError
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter, printable

if TYPE_CHECKING:
    from fabric_kernel.workspace.git_repository import GitRepository

_PIECE = 1 << 20


class GitMirror:
    def __init__(self, link: Link, workspace: Path, reporter: Reporter) -> None:
        self._link, self._workspace, self._reporter = link, workspace, reporter
        self._repository: GitRepository | None = None
        self._stamp: list[tuple[int, int]] | None = None
        self._digest = ""
        self._sent: set[str] = set()
        self._has_given_up = False

    async def update(self) -> None:
        """Call it once the files are there. It costs a few `stat`s unless the repository has changed."""
        if self._has_given_up or (self._repository and self._repository.stamp() == self._stamp):
            return
        top = find_git_root(self._workspace)
        if not top or not any(map(os.path.isfile, (top / ".git", top / ".git/HEAD"))):
            return
        from fabric_kernel.workspace.git_repository import GitError, GitRepository

        try:
            if not shutil.which("git"):
                self._has_given_up = True
                return
            self._repository = self._repository or await asyncio.to_thread(
                GitRepository, top, self._workspace
            )
            self._stamp = self._repository.stamp()
            await self._send(self._repository)
        except asyncio.CancelledError:
            self._stamp = None
            raise
        except (GitError, OSError, SandboxError) as error:
            if self._link.failure:
                raise
            # A failure in the sandbox may pass, so the next change at home tries again.
            self._has_given_up = not isinstance(error, SandboxError)
            self._reporter.notice(
                f"git in the sandbox will not know the repository in {top}: {printable(str(error))}. "
                "Pass the commit in a variable if a cell needs it."
            )

    async def _send(self, repository: GitRepository) -> None:
        if not (reading := await asyncio.to_thread(repository.read)):
            return
        digest = hashlib.sha256(json.dumps(reading.outline).encode() + reading.entries).hexdigest()
        if digest == self._digest:
            return
        there = await self._link.call(git_requests.mirrored)
        if there is None:
            self._has_given_up = True
            return
        if there != digest:
            known = self._sent if there == self._digest else set()
            new = [each for each in reading.objects if each not in known]
            pack = await asyncio.to_thread(repository.pack, new) if new else b""
            with self._link.channel(git_requests.mirror, outline=reading.outline, digest=digest) as channel:
                await channel.send(zlib.compress(reading.entries, 1))
                for start in range(0, len(pack), _PIECE):
                    await channel.send(pack[start : start + _PIECE])
                channel.finish()
                await channel.result()
        self._digest, self._sent = digest, set(reading.objects)
