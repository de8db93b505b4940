"""The `git` service: keeps a `.git` in the workspace that answers as the one at home does."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import zlib
from typing import TYPE_CHECKING

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.requests import git as git_requests
from fabric_kernel.common.requests.git import Outline
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

_MARKER = "fabric-mirror-1"
_MAX_BLOBS, _MAX_BLOB_BYTES = 2000, 128 << 10
_REFUSE_COMMITS = """#!/bin/sh
echo "This is Fabric's mirror of the repository, and a commit here would never come home. Commit there." >&2
exit 1
"""


def is_mirror(git_folder: str) -> bool:
    """Whether Fabric made this `.git`, which then holds nothing that home lacks."""
    return os.path.exists(os.path.join(git_folder, _MARKER))


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._root = agent.layout.workspace
        self._folder = os.path.join(self._root, ".git")

    @git_requests.mirrored.handler
    async def mirrored(self, channel: Channel) -> str | None:
        if not shutil.which("git", path=self._agent.env.get("PATH")):
            return None
        try:
            with open(os.path.join(self._folder, _MARKER)) as marker:
                return marker.read()
        except (FileNotFoundError, NotADirectoryError):
            return None if os.path.lexists(self._folder) else ""

    @git_requests.mirror.handler
    async def mirror(self, channel: Channel, outline: Outline, digest: str) -> None:
        index, *pack = [message async for message in channel]
        await in_thread(self._update_in_turn, outline, zlib.decompress(index), b"".join(pack), digest)

    def _update_in_turn(self, outline: Outline, index: bytes, pack: bytes, digest: str) -> None:
        """Sandboxes of one project share the folder, and git refuses a second writer of the index."""
        import fcntl  # Windows lacks it, and its sandboxes use the host's own repository.

        os.makedirs(self._folder, exist_ok=True)
        with open(os.path.join(self._folder, _MARKER), "a") as marker:
            with contextlib.suppress(OSError):  # Some clusters' file systems have no locks.
                fcntl.flock(marker, fcntl.LOCK_EX)
            marker.truncate(0)
            self._update(outline, index, pack)
            marker.write(digest)

    def _update(self, outline: Outline, index: bytes, pack: bytes) -> None:
        for name in ("objects", "refs", "info", "hooks"):
            os.makedirs(os.path.join(self._folder, name), exist_ok=True)
        self._write("config", "".join(_setting(name, value) for name, value in outline["settings"]))
        self._write("hooks/pre-commit", _REFUSE_COMMITS, 0o755)
        self._write("info/exclude", outline["excludes"])
        self._write("info/attributes", outline["attributes"])
        self._write("HEAD", f"{outline['head']}\n")
        if pack:
            self._git("index-pack", "--stdin", given=pack)
        self._write("packed-refs", "".join(f"{target} {name}\n" for name, target in outline["refs"].items()))
        if outline["shallow"]:
            self._write("shallow", "".join(f"{commit}\n" for commit in outline["shallow"]))
        elif os.path.exists(shallow := os.path.join(self._folder, "shallow")):
            os.unlink(shallow)
        self._update_index(index, {os.fsencode(path): letter for path, letter in outline["changed"].items()})

    def _update_index(self, index: bytes, changed: dict[bytes, str]) -> None:
        """Entries that stay keep their cached file times, so only changed files are read."""
        root, empty = os.fsencode(self._root), self._git("hash-object", "-w", "--stdin").strip()
        wanted, unseen = {}, []
        for entry in _split(index):
            facts, _, path = entry.partition(b"\t")
            # A file that sync leaves at home has not been deleted. It counts as changed if it is at home.
            if changed.get(path) != "D" and not os.path.lexists(os.path.join(root, path)):
                unseen.append(path)
                if path in changed:
                    entry = b"%s %s 0\t%s" % (facts.split()[0], empty, path)
            wanted[entry] = path
        listed = {entry[2:]: entry[:1] for entry in _split(self._git("ls-files", "-stz"))}
        kept = {entry for entry, tag in listed.items() if tag == b"H" and entry in wanted}
        removed = [b"0 %s\t%s" % (empty, entry.partition(b"\t")[2]) for entry in listed.keys() - kept]
        added = [entry for entry in wanted if entry not in kept]
        self._git("update-index", "-z", "--index-info", given=_join([*removed, *added]))
        # Without home's filters (LFS, nbstripout), git here would take their files for changed.
        clean = [path for path in wanted.values() if path not in changed]
        answers = self._git("check-attr", "-z", "--stdin", "filter", given=_join(clean)).split(b"\0")
        unseen += (
            path for path, value in zip(answers[::3], answers[2::3], strict=False) if value != b"unspecified"
        )
        self._git("update-index", "-z", "--skip-worktree", "--stdin", given=_join(unseen))
        self._git("update-index", "-q", "--unmerged", "--refresh")
        self._keep_contents([wanted[entry] for entry in added if wanted[entry] not in changed])

    def _keep_contents(self, paths: list[bytes]) -> None:
        """Store small files as they are here, so that `git diff` can show later edits."""
        root = os.fsencode(self._root)
        files = (os.path.join(root, path) for path in paths if b"\n" not in path)
        small = [file for file in files if os.path.isfile(file) and os.path.getsize(file) <= _MAX_BLOB_BYTES]
        self._git("hash-object", "-w", "--no-filters", "--stdin-paths", given=b"\n".join(small[:_MAX_BLOBS]))

    def _git(self, *arguments: str, given: bytes = b"") -> bytes:
        env = {name: value for name, value in self._agent.env.items() if not name.startswith("GIT_")}
        done = subprocess.run(["git", *arguments], input=given, capture_output=True, cwd=self._root, env=env)
        if done.returncode:
            raise AgentError(
                f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()[-300:]}"
            )
        return done.stdout

    def _write(self, name: str, text: str, mode: int = 0o644) -> None:
        path = os.path.join(self._folder, name)
        with open(draft := f"{path}.{os.getpid()}", "wb") as file:
            file.write(os.fsencode(text))
        os.chmod(draft, mode)
        os.replace(draft, path)


def _setting(name: str, value: str) -> str:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    section, _, rest = name.partition(".")
    subsection, _, key = rest.rpartition(".")
    return f"[{section}{f' {quoted(subsection)}' if subsection else ''}]\n\t{key} = {quoted(value)}\n"


def _split(listing: bytes) -> list[bytes]:
    return listing.split(b"\0")[:-1]


def _join(items: list[bytes]) -> bytes:
    return b"".join(item + b"\0" for item in items)
