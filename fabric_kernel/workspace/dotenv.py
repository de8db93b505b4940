"""The `.env` that an isolated local sandbox sees: that of the workspace, without the host's keys."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from fabric_kernel.config.mounts import OWN_FOLDER
from fabric_kernel.config.target import Mount
from fabric_kernel.config.text import read_text
from fabric_kernel.errors import ConfigError

COPY = f"{OWN_FOLDER}/dotenv"
"""Where the sandbox always sees the copy, so that it can be mounted over a later `.env` too."""
IS_COVERED = f'for path; do [ "$(cat "$path")" = "$(cat {COPY})" ] || exit 1; done'
"""A shell script that fails unless each of its arguments shows the copy."""
_KEY_NAME = re.compile(r"\b[A-Z][A-Z0-9_]*(?:KEY|TOKEN|SECRET|PASSWORD)[A-Z_]*\b")
# Keys that are not named after their provider.
_OTHER_PREFIXES = ("AZURE_CLIENT_", "CF_API_")


class DotenvView:
    """A filtered copy, kept beside the sandbox's private folder and mounted over the real file."""

    def __init__(self, root: Path, private: Path) -> None:
        self._real, self._copy = root / ".env", private.with_name("dotenv")
        self._note = private.with_name("dotenv.json")
        self._seen: list[int] = []
        self.exposed: list[str] = []

    def cover(self, mounts: Sequence[Mount], placeholders: Mapping[str, str] | None = None) -> list[Mount]:
        """`mounts`, with the copy over each path at which one of them shows the real file.

        In the copy, `placeholders` stand in for the values of those names.
        """
        note = {"version": 1, "covered": self._version(), "placeholders": placeholders or {}}
        self._note.write_text(json.dumps(note))
        self._copy.touch(0o600)
        real, covered = self._real.resolve(), [Mount(str(self._copy), COPY, read_only=True)]
        if not note["covered"]:
            return [*covered, *mounts]
        self.refresh()
        for mount in mounts:
            covered += [mount] if Path(mount.source).resolve() != real else []
            covered += [Mount(str(self._copy), path, read_only=True) for path in self.paths_in([mount])]
        return list(dict.fromkeys(reversed(covered)))[::-1]

    def refresh(self) -> list[str]:
        """Bring the user's edits into the copy. Returns the keys that the sandbox may have come to see.

        A mount covers one file, so a `.env` that was made or replaced after the start lies open.
        """
        if not ((version := self._version()) and self._note.exists()):
            self.exposed = []
            return []
        if version == self._seen:
            return self.exposed
        self._seen, note = version, json.loads(self._note.read_bytes())
        try:
            text, removed = self._filtered(read_text(self._real), note["placeholders"])
        except ConfigError:
            text, removed = "", []  # The host can't read it either, and says so when it needs a key.
        self._copy.write_text(text, encoding="utf-8")  # In place, since the mount is of this very file.
        self.exposed = [] if version == note["covered"] else removed
        return self.exposed

    def _version(self) -> list[int]:
        if not os.path.isfile(self._real):
            return []
        status = self._real.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def paths_in(self, mounts: Sequence[Mount]) -> list[str]:
        """Where these mounts show the real file."""
        real, sources = (
            self._real.resolve(),
            {each.destination: Path(each.source).resolve() for each in mounts},
        )
        return [
            str(PurePosixPath(destination, real.relative_to(source).as_posix()))
            for destination, source in sources.items()
            if real.is_relative_to(source)
        ]

    @staticmethod
    def _filtered(text: str, placeholders: Mapping[str, str]) -> tuple[str, list[str]]:
        """The text without the host's keys, commented out or mistyped ones too, and their names."""
        if not (placeholders or _KEY_NAME.search(text)):
            return text, []
        from dotenv.parser import parse_stream

        from fabric_kernel.providers.registry import provider_names

        prefixes = (*(name.upper().replace("-", "_") + "_" for name in provider_names()), *_OTHER_PREFIXES)
        kept, removed = [], []
        for binding in parse_stream(io.StringIO(text)):
            words = [binding.key] if binding.key else re.findall(r"\w+", binding.original.string)
            names = [
                word
                for word in words
                if word in placeholders or (word.startswith(prefixes) and _KEY_NAME.fullmatch(word))
            ]
            removed += names
            if binding.key and binding.key in placeholders:
                kept.append(f"{binding.key}={placeholders[binding.key]}\n")
            elif not names:
                kept.append(binding.original.string)
        return "".join(kept), list(dict.fromkeys(removed))
