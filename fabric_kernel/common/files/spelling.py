"""Names that a disk takes for one: Windows and macOS ignore case, and macOS also how accents are composed."""

from __future__ import annotations

import os
import unicodedata

OTHER_SPELLING = "that disk can't tell its name from another's, which differs only in case or accents"


class Spellings:
    """It remembers what folders hold, so it serves one pass over them."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._names: dict[str, set[str]] = {}
        self._folders: set[str] = {""}

    def is_taken(self, path: str) -> bool:
        """Whether `path`, or a folder on the way to it, leads to something that is spelt otherwise."""
        folder, _, name = path.rpartition("/")
        if folder not in self._folders:
            if self.is_taken(folder):
                return True
            self._folders.add(folder)
        parent = os.path.join(self._root, folder, "")
        names = self._names.get(folder, set())
        if not os.path.lexists(parent + name):
            names.add(name)  # The caller may make it now.
            return False
        if name in names or not any(os.path.lexists(parent + other) for other in _variants(name)):
            return False
        self._names[folder] = set(os.listdir(parent))
        return name not in self._names[folder]


def _variants(name: str) -> set[str]:
    """Disks differ in which letters they fold, but all that fold any fold those of ASCII."""
    found = {"".join(each.swapcase() if each.isascii() else each for each in name)}
    if not name.isascii():
        found |= {name.upper(), name.lower(), *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))}
    return found - {name}
