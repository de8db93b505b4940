"""The two kinds of copy: a shared folder, and one that is synced."""

from __future__ import annotations

from pathlib import Path

from fabric_kernel.config.target import DataLink
from fabric_kernel.link import Link
from fabric_kernel.reporter import Reporter
from fabric_kernel.workspace.copy import Copy
from fabric_kernel.workspace.workspace import Workspace


def open_copy(
    workspace: Workspace,
    link: Link,
    *,
    shared: bool,
    state_folder: Path,
    private: Path | None = None,
    links: tuple[DataLink, ...] = (),
    is_chosen: bool = False,
    reporter: Reporter,
) -> Copy:
    """`shared` means that the sandbox sees the host's folder itself, and the host its `private` one.

    All who sync one folder on a machine open the same `state_folder`, so that nothing is sent twice.
    A folder that `is_chosen` by the user may hold files of its own.
    """
    if shared:
        from fabric_kernel.workspace.shared import SharedCopy

        return SharedCopy(workspace, link, reporter, private)
    from fabric_kernel.workspace.remote import RemoteCopy

    return RemoteCopy(workspace, link, reporter, state_folder, links, is_chosen)
