"""Tells the host which changes in a shared workspace the kernel's own process made.

The host lists the folders to watch in one file of the sandbox's private folder, and finds the
testimony in another. An audit hook would work in more places, but it misses compiled code and
doubles the time of `copy.deepcopy`, since every `id()` calls it.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.files.outside_writes import OutsideWrites
from fabric_kernel.common.layout import FOLDERS_FILE, TESTIMONY_FILE, Layout

if TYPE_CHECKING:
    from fabric_kernel.agent.files.fanotify import Fanotify


class Witness:
    """Surrounds each cell. It never fails one, and writes nothing for a cell in which no file changed."""

    def __init__(self, layout: Layout) -> None:
        self._root, self._is_able = layout.workspace, layout.local
        self._folders_file = os.path.join(layout.private, FOLDERS_FILE)
        self._testimony_file = os.path.join(layout.private, TESTIMONY_FILE)
        self._fanotify: Fanotify | None = None
        self._watched_version: tuple[int, int] | None = None
        self._children_before = 0
        own = (
            layout.cache,
            layout.data,
            os.path.join(layout.data, "projects"),
            layout.private,
            layout.sockets,
        )
        self._outside = OutsideWrites(layout.workspace, own) if layout.temporary_disk else None

    def of_cell(self, code: str, namespace: dict[str, Any]) -> Witness:
        if self._outside:
            self._outside.expect(code, namespace)
        return self

    def __enter__(self) -> None:
        if not self._is_able:
            return
        try:
            self._testimony()  # What came between cells is nobody's.
            self._watch_listed_folders()
            self._children_before = _work_of_ended_children()
        except FileNotFoundError:
            pass  # The host has listed none yet.
        except (OSError, ValueError, ImportError, AttributeError):
            self._give_up()

    def __exit__(self, *_: object) -> None:
        if self._outside:
            self._outside.tell()
        with contextlib.suppress(OSError):  # On a full disk, the host judges without the testimony.
            if (testimony := self._testimony()) is not None:
                with open(self._testimony_file, "w") as file:
                    json.dump(testimony, file)

    def _testimony(self) -> dict[str, object] | None:
        if self._fanotify is None or not (notices := list(self._fanotify.read())):
            return None
        ours = set()
        for notice in notices:
            if notice is None or notice.is_folder:
                self._watched_version = None  # A new folder may stand under a name that was watched.
            if notice and notice.is_ours:
                ours.add(notice.path)
            elif notice and notice.rewrites:
                ours.discard(notice.path)
        had_children = _work_of_ended_children() != self._children_before or _has_children()
        return {"paths": list(ours), "complete": not had_children and None not in notices}

    def _watch_listed_folders(self) -> None:
        status = os.stat(self._folders_file)
        if (version := (status.st_ino, status.st_ctime_ns)) != self._watched_version:
            from fabric_kernel.agent.files.fanotify import Fanotify

            self._fanotify = self._fanotify or Fanotify(self._root)
            with open(self._folders_file, "rb") as file:
                self._fanotify.watch(json.load(file))
            self._watched_version = version

    def _give_up(self) -> None:
        fanotify, self._fanotify, self._is_able = self._fanotify, None, False
        if fanotify:
            with contextlib.suppress(OSError):  # A cell has closed its descriptor.
                fanotify.close()


def _work_of_ended_children() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
