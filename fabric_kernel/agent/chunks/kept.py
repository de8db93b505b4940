"""The last autosaves of sandboxes, in a folder of their machine that outlives them."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import time

from fabric_kernel.agent.atomic import replace_text
from fabric_kernel.agent.chunks.shelf import Shelf
from fabric_kernel.common.requests.chunks import Autosave

MAX_AGE = 14 * 24 * 3600.0
PER_NOTEBOOK = 2
_FORMAT = 1
_DESCRIPTION = "autosave.json"


class KeptAutosaves:
    """Each is a description, and hard links to its packs. Its name is `NOTEBOOK-KERNEL`, in hexadecimal."""

    def __init__(self, parent: str) -> None:
        self._folder = os.path.join(parent, "autosaves")

    def keep(self, name: str, autosave: Autosave, source: Shelf) -> None:
        """Replace the one of this name. A kill at any moment leaves the old or the new one whole."""
        folder = self._path(name)
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        kept = Shelf(folder)
        os.makedirs(kept.folder, exist_ok=True)
        source.refresh()
        packs = source.packs_with(autosave["saved"]["chunks"])
        if any(map(os.path.isabs, packs)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        linked = set(os.listdir(kept.folder))
        for pack in packs - linked:
            _link(source.path(pack), kept.path(pack))
        replace_text(os.path.join(folder, _DESCRIPTION), json.dumps({"format": _FORMAT, **autosave}))
        for pack in linked - packs:
            kept.remove(pack)
        self.evict()

    def lend(self, name: str, to: Shelf) -> Autosave | None:
        kept = Shelf(self._path(name))
        try:
            with open(os.path.join(self._path(name), _DESCRIPTION)) as file:
                autosave = json.load(file)
        except (FileNotFoundError, ValueError):
            return None
        to.refresh()
        for pack in set(os.listdir(kept.folder)) - to.tables.keys():
            _link(kept.path(pack), to.path(pack))
        return autosave if autosave.pop("format", None) == _FORMAT else None

    def remove(self, name: str) -> None:
        shutil.rmtree(self._path(name), ignore_errors=True)

    def evict(self) -> None:
        """Keep each notebook's newest few, as the host does with the autosaves that came home."""
        counts: dict[str, int] = {}
        with contextlib.suppress(FileNotFoundError):  # There are none, or another sandbox is evicting too.
            for entry in sorted(os.scandir(self._folder), key=lambda entry: -entry.stat().st_mtime):
                notebook = entry.name.partition("-")[0]
                counts[notebook] = counts.get(notebook, 0) + 1
                if counts[notebook] > PER_NOTEBOOK or time.time() - entry.stat().st_mtime > MAX_AGE:
                    self.remove(entry.name)

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, os.path.basename(name).strip(".") or "unnamed")


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # Some file systems have no hard links.
        shutil.copyfile(source, f"{destination}.draft")
        os.replace(f"{destination}.draft", destination)
