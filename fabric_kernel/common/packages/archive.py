"""Copies of distributions, laid out like an environment. A snapshot holds each as a zip file."""

from __future__ import annotations

import csv
import io
import json
import os
import posixpath
import shutil
import stat
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.layout import WORKSPACE_VARIABLE
from fabric_kernel.common.packages.distribution import NOTE, Distribution, File

SITE = "lib/python/site-packages"
MAX_COPY = 100_000_000
"""The most bytes of a private package that a snapshot holds."""

_FORMAT = 1


class Member(NamedTuple):
    name: str
    """Relative to the environment's root."""
    source: str | bytes
    """The path of a file, or the content itself."""
    size: int
    executable: bool = False

    def open(self) -> IO[bytes]:
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else open(self.source, "rb")


def record(files: Iterable[File]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((file.name, file.hash, "") for file in files)
    return text.getvalue()


def info_folder(files: Sequence[File]) -> str:
    tops = (file.name.partition("/")[0] for file in files)
    return next((top for top in tops if top.endswith(".dist-info")), "")


def copy_of(distribution: Distribution, workspaces: Sequence[str]) -> bytes:
    """As a zip file. The same files always give the same bytes."""
    listed = list(members([distribution], workspaces))
    if sum(member.size for member in listed) > MAX_COPY:
        raise AgentError(f"it is larger than {MAX_COPY // 1_000_000} MB")
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        for member in listed:
            header = zipfile.ZipInfo(member.name)
            header.compress_type = zipfile.ZIP_DEFLATED
            header.external_attr = (0o755 if member.executable else 0o644) << 16
            header._compresslevel = 1  # type: ignore[attr-defined]
            with member.open() as content, archive.open(header, "w", force_zip64=True) as target:
                shutil.copyfileobj(content, target, 1 << 20)
    return output.getvalue()


def members(distributions: Iterable[Distribution], workspaces: Sequence[str]) -> Iterator[Member]:
    """An editable install from one of `workspaces` keeps reading its code from the workspace."""
    for distribution in distributions:
        present = [file for file in distribution.files() if os.path.isfile(file.path)]
        info = info_folder(present)
        made = _made_for_copy(distribution, info, workspaces) if distribution.maybe_private else {}
        files = list({file.name: file for file in present if file.name not in made}.values())
        for file in files:
            facts = os.stat(file.path)
            yield Member(_from_root(file.name), file.path, facts.st_size, bool(facts.st_mode & stat.S_IXUSR))
        made[f"{info}/RECORD"] = record([*files, *(File(name, "") for name in made)])
        for name, text in made.items():
            yield Member(_from_root(name), text.encode(), len(text))


def _from_root(name: str) -> str:
    return posixpath.normpath(f"{SITE}/{name}")


def unpack(source: IO[bytes], prefix: str) -> None:
    with zipfile.ZipFile(source) as archive:
        for member in archive.infolist():
            path = archive.extract(member, prefix)
            if member.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)


def _made_for_copy(distribution: Distribution, info: str, workspaces: Sequence[str]) -> dict[str, str]:
    note = {"format": _FORMAT, "digest": distribution.digest(), "private": distribution.private}
    made = {f"{info}/{NOTE}": json.dumps(note)}
    if distribution.editable and (folders := _workspace_folders(distribution, workspaces)):
        made[f"{distribution.name}-in-workspace.pth"] = "".join(
            f"import os, sys; root = os.environ.get({WORKSPACE_VARIABLE!a}); "
            f"folder = root and os.path.normpath(os.path.join(root, {folder!a})); "
            "not folder or folder in sys.path or sys.path.insert(0, folder)\n"
            for folder in folders
        )
    return made


def _workspace_folders(distribution: Distribution, workspaces: Sequence[str]) -> list[str]:
    folders = set()
    for module, source in distribution.sources().items():
        tail = os.sep + module.replace(".", os.sep)
        if (path := source.removesuffix(".py")).endswith(tail):
            folder = path.removesuffix(tail)
            inside = (root for root in workspaces if (folder + os.sep).startswith(root + os.sep))
            folders |= {os.path.relpath(folder, root).replace(os.sep, "/") for root in inside}
    return sorted(folders)
