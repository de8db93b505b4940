"""One installed distribution, read from its files. None of its code is run.

`importlib.metadata` takes ten times as long, and knows nothing of an editable install's sources.
"""

from __future__ import annotations

import contextlib
import csv
import hashlib
import json
import os
import re
from functools import cached_property
from typing import Any, NamedTuple

from fabric_kernel.common.packages import editable

NOTE = "fabric.json"
"""In a copy's dist-info: what the original was."""
OUTSIDE = "../../../"
"""How a RECORD reaches the environment's root, where scripts and data go."""

_NATIVE = re.compile(r"\.(so(\.[\d.]+)?|pyd|dylib|dll)$")
_NAME_AND_EXTRAS = re.compile(r"\s*([\w.-]+)\s*(?:\[(.*?)])?")
_EXTRA_MARKER = re.compile(r"""\bextra\s*==\s*['"]([^'"]+)""")
_REMADE = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json")
_URL_FIELDS = ("home-page", "project-url", "download-url")
_IDENTITY_FIELDS = (*_URL_FIELDS, "summary", "author", "author-email", "maintainer-email")


class File(NamedTuple):
    name: str
    """Relative to site-packages, with forward slashes."""
    path: str
    hash: str = ""


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class Distribution:
    def __init__(self, info: str, *, root: str | None = None, linked: bool = False) -> None:
        """`info` is its dist-info, or an egg-info that may be `linked`. Files outside `root` are left out."""
        self.info, self.site = info, os.path.dirname(info)
        self.name = canonical(os.path.splitext(os.path.basename(info))[0].partition("-")[0])
        self._root, self._linked = root and os.path.realpath(root) + os.sep, linked

    def read(self, name: str) -> str:
        with contextlib.suppress(OSError), open(os.path.join(self.info, name), "rb") as file:
            return file.read().decode(errors="replace").replace("\r\n", "\n")
        return ""

    def field(self, name: str) -> list[str]:
        return self._headers.get(name, [])

    @cached_property
    def is_whole(self) -> bool:
        """An installation that was cut short leaves a dist-info without its metadata."""
        return any(os.path.exists(os.path.join(self.info, name)) for name in ("METADATA", "PKG-INFO"))

    @property
    def version(self) -> str:
        return "".join(self.field("version")[:1])

    @cached_property
    def requires(self) -> list[str]:
        """Its requirements, also those of its extras."""
        return self.field("requires-dist") or f"\n{self.read('requires.txt')}".partition("\n[")[0].split()

    def required(self, extra: str = "") -> list[tuple[str, str]]:
        """What it requires on any platform, or what `extra` adds: each name with "", and with its extras."""
        found = []
        for line in self.requires:
            wanted, _, marker = line.partition(";")
            owners = map(canonical, _EXTRA_MARKER.findall(marker) or [""])
            if extra in owners and (parts := _NAME_AND_EXTRAS.match(wanted)):
                extras = ["", *re.findall(r"[\w.-]+", parts[2] or "")]
                found += [(canonical(parts[1]), canonical(each)) for each in extras]
        return found

    def required_names(self, *, everywhere: bool = False) -> list[str]:
        """Those of its extras too. With `everywhere`, only those that no marker limits."""
        lines = [line for line in self.requires if not (everywhere and ";" in line)]
        return sorted({canonical(re.split(r"[^\w.-]", line)[0]) for line in lines})

    @cached_property
    def editable(self) -> bool:
        return self._linked or bool(re.search(r'"editable":\s*true', self.read("direct_url.json")))

    @cached_property
    def private(self) -> bool:
        """Came from a folder, a file or a repository, so a package of this name on an index is another."""
        # conda's builds all claim to come from the folder that they were built in.
        direct = bool(self.read("direct_url.json")) and self.read("INSTALLER").strip() != "conda"
        declared = any(line.startswith("Private ::") for line in self.field("classifier"))
        return direct or declared or self._linked or bool(self._note.get("private"))

    @property
    def is_copy(self) -> bool:
        """Whether Fabric made it from the files of a package that may be private."""
        return bool(self._note)

    @property
    def maybe_private(self) -> bool:
        """Published packages nearly always name a home page."""
        return self.private or not any(self._known(name) for name in _URL_FIELDS)

    @property
    def pure(self) -> bool:
        files = self.files()
        return bool(files) and not any(_NATIVE.search(file.name) for file in files)

    @cached_property
    def marks(self) -> list[str]:
        """Hashes of what it says of itself. Two releases of a project share some; namesakes share none."""
        values = (value.rpartition(", ")[2] for name in _IDENTITY_FIELDS for value in self._known(name))
        return sorted({short_hash(value.lower().rstrip("/."))[:8] for value in values})[:32]

    def digest(self) -> str:
        """Changes with its code. A copy has the digest of its original."""
        if not self.editable:
            return self._recorded_digest
        stamps = [(file.name, *editable.stamp(file.path)) for file in self.files()]
        return short_hash(repr(stamps))

    def modules(self) -> list[str]:
        """What can be imported from it. Under a namespace package these are dotted, as `ruamel.yaml`."""
        return sorted(self.sources()) if self.editable else self._recorded_modules

    def provides(self, tops: set[str]) -> bool:
        """Whether it has one of these top-level modules. Quicker than `modules`: snapshots ask it of all."""
        if not self.editable and tops.isdisjoint(self._recorded_tops):
            return False
        return any(module.partition(".")[0] in tops for module in self.modules())

    def sources(self) -> dict[str, str]:
        """Where each module of an editable install is."""
        own = [file.path for file in self._recorded]
        folders = [self.site] if self._linked else []
        return editable.find_sources(self.name, own, folders, self.read("top_level.txt").split())

    def files(self) -> list[File]:
        """All that a copy needs. Bytecode and the scripts of entry points are made anew where it lands."""
        if not self.editable:
            return self._recorded
        info = f"{self.name.replace('-', '_')}-{self.version}.dist-info"
        described = {name: name for name in ("METADATA", "entry_points.txt", "top_level.txt")}
        found = [File(name, path) for name, path in editable.walk(self.sources())]
        for name, source in (described | ({"METADATA": "PKG-INFO"} if self._linked else {})).items():
            if found and os.path.exists(path := os.path.join(self.info, source)):
                found.append(File(f"{info}/{name}", path))
        return found

    @cached_property
    def scripts(self) -> dict[str, str]:
        """Command names, and the `module:function` of each."""
        text = self.read("entry_points.txt")
        sections = re.findall(r"^\[(?:console|gui)_scripts]\n((?:[^\[\n].*\n?|\n)*)", text, re.M)
        return dict(re.findall(r"^\s*(\w[\w.+-]*)\s*=\s*([\w.]+:[\w.]+)", "\n".join(sections), re.M))

    def commands(self) -> list[str]:
        """The names of the programs that it puts on the PATH."""
        shipped = re.findall(r"^(?:\.\./)+bin/(\w[\w.+-]*),", self.read("RECORD"), re.M)
        return sorted({*self.scripts, *shipped})

    @cached_property
    def _headers(self) -> dict[str, list[str]]:
        text = self.read("METADATA") or self.read("PKG-INFO")
        headers: dict[str, list[str]] = {}
        for name, value in re.findall(r"^([\w-]+): *(.*)", text.partition("\n\n")[0], re.M):
            headers.setdefault(name.lower(), []).append(value.strip())
        return headers

    def _known(self, name: str) -> list[str]:
        return [value for value in self.field(name) if value not in ("", "UNKNOWN")]

    @cached_property
    def _note(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.read(NOTE) or "{}"))
        except (ValueError, TypeError):
            return {}

    @cached_property
    def _recorded(self) -> list[File]:
        found = []
        for name, *rest in filter(None, csv.reader(self.read("RECORD").splitlines())):
            folder, _, base = name.rpartition("/")
            if name.endswith(".pyc") and "__pycache__" in name:
                continue
            if base in _REMADE and folder.endswith(".dist-info"):
                continue
            path = f"{self.site}/{name}"
            if name.startswith("../"):
                name = OUTSIDE + re.sub(r"^(\.\./)+", "", name)
                if folder.endswith(("bin", "Scripts")) and base.removesuffix(".exe") in self.scripts:
                    continue
            if self._stays_inside(name, path):
                found.append(File(name, path, "".join(rest[:1])))
        return found

    def _stays_inside(self, name: str, path: str) -> bool:
        if name.startswith("/") or "../" in name.removeprefix(OUTSIDE):
            return False
        if not self._root:
            return True
        # Wheels hold no links, and resolving every path would take seconds for a large one.
        return os.path.normpath(path).startswith(self._root) and not os.path.islink(path)

    @cached_property
    def _recorded_digest(self) -> str:
        code = sorted((file.name, file.hash) for file in self._recorded if ".dist-info/" not in file.name)
        return str(self._note.get("digest") or short_hash(repr([row for row in code if row[0][:3] != "../"])))

    @cached_property
    def _recorded_tops(self) -> set[str]:
        return set(re.findall(r"\n(\w+)", f"\n{self.read('top_level.txt').strip() or self.read('RECORD')}"))

    @cached_property
    def _recorded_modules(self) -> list[str]:
        # The lookahead stops all backtracking, as `++` would from Python 3.11.
        code = r"\n(?=(\w[\w/]*))\1(?:\.[\w-]+)?\.(?:py|so|pyd),"
        names = re.findall(code, f"\n{self.read('RECORD')}")
        packages = {name.removesuffix("/__init__") for name in names if name.endswith("/__init__")}
        modules = set()
        for name in names:
            parts = name.split("/")
            if parts[0] in packages:
                modules.add(parts[0])
            else:
                outer = ("/".join(parts[:depth]) for depth in range(2, len(parts)))
                modules.add(next(filter(packages.__contains__, outer), name).replace("/", "."))
        return sorted(modules) or self.read("top_level.txt").split()
