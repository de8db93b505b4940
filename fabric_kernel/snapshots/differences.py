"""What differs between two snapshots."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fabric_kernel.snapshots.manifest import FileEntry, Manifest


def diff(a: Manifest, b: Manifest) -> dict[str, Any]:
    """From `a` to `b`: for `variables`, `files` and `packages`, the names `added`, `removed` and `changed`.

    Each also has `details`, with `before` and `after` for each of those names. A file's time is not compared.
    """
    return {
        "variables": _compare(_variables(a), _variables(b), _describe_variable),
        "files": _compare(_files(a), _files(b), _describe_file),
        "packages": _compare(_packages(a), _packages(b), lambda package: {"version": package[0]}),
    }


def _compare(old: dict[str, Any], new: dict[str, Any], describe: Callable[[Any], Any]) -> dict[str, Any]:
    differing = sorted(name for name in old | new if old.get(name) != new.get(name))

    def side(things: dict[str, Any], name: str) -> Any:
        return describe(things[name]) if name in things else None

    return {
        "added": [name for name in differing if name not in old],
        "removed": [name for name in differing if name not in new],
        "changed": [name for name in differing if name in old and name in new],
        "details": {name: {"before": side(old, name), "after": side(new, name)} for name in differing},
    }


def _variables(manifest: Manifest) -> dict[str, tuple[Any, ...]]:
    variables = (manifest.variables or {}).get("variables", {})
    return {name: (v.get("type"), v.get("size"), v.get("digest")) for name, v in variables.items()}


def _describe_variable(variable: tuple[Any, ...]) -> dict[str, Any]:
    return {"type": variable[0], "size": variable[1]}


def _files(manifest: Manifest) -> dict[str, FileEntry]:
    return {
        entry.path: FileEntry(entry.path, entry.kind, entry.mode, entry.size, 0, entry.chunks, entry.target)
        for entry in manifest.files or ()
        if entry.kind != "folder"
    }


def _describe_file(entry: FileEntry) -> dict[str, Any]:
    return {"kind": entry.kind, "size": entry.size, "mode": entry.mode, "target": entry.target}


def _packages(manifest: Manifest) -> dict[str, tuple[Any, ...]]:
    return {p["name"]: (p.get("version"), p.get("chunks") or []) for p in manifest.packages}
