"""Exports and imports snapshots."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import stat
from pathlib import Path

from fabric_kernel.common.files.rules import SECRET, Rules, how_to_send
from fabric_kernel.common.files.sender import CREDENTIALS
from fabric_kernel.common.files.stamps import walk
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.errors import NotFoundError, SnapshotError, UsageError, did_you_mean
from fabric_kernel.snapshots import archive, fabric_json
from fabric_kernel.snapshots.failures import DamagedChunkError, refusal
from fabric_kernel.snapshots.manifest import FileEntry, Manifest, new_id
from fabric_kernel.snapshots.shapes import ShapeError, check_name, is_name
from fabric_kernel.snapshots.store import Store

_WRITERS = {"fabric": archive.write, "fabric-json": fabric_json.write}
FORMATS = tuple(_WRITERS)
_MAX_SCANNED = 50_000


def export_snapshot(
    store: Store,
    manifest: Manifest,
    path: Path,
    format: str = "fabric",
    rules: Rules | None = None,
    *,
    with_keys: bool = False,
) -> list[str]:
    """Write the file wholly or not at all. Returns a sentence for each thing that was left out.

    Credentials are left out, unless a `!` line of `rules` sends them. Variables that hold one of this
    computer's keys are refused, unless `with_keys`.
    """
    if format not in _WRITERS:
        hint = did_you_mean(format, FORMATS) or f" Use {' or '.join(FORMATS)}."
        raise UsageError(f"There is no snapshot format '{format}'.{hint}")
    destination = Path(os.path.realpath(path))
    draft = destination.parent / f".{os.urandom(4).hex()}.tmp"
    try:
        if destination.exists() and not destination.is_file():
            raise UsageError(f"{path} is not a regular file. Name a file to write.")
        if format == "fabric" and not with_keys:
            _refuse_keys_in_variables(store, manifest)
        manifest, held = _without_credentials(store, manifest, rules or Rules(manifest.workspace))
        manifest = dataclasses.replace(manifest, note={})  # It has the target's options.
        with open(draft, "xb") as file:
            _WRITERS[format](store, manifest, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(destination)
    except DamagedChunkError as error:
        raise refusal(
            f"Snapshot '{manifest.label}'", "some of its data is missing or does not match its hash"
        ) from error
    except OSError as error:
        raise SnapshotError(f"Can't write {path}: {error.strerror}. Choose another place.") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    notes = [f"{how_to_send(held)} Then take the snapshot again."] if held else []
    return notes + (_not_in_json(manifest) if format == "fabric-json" else [])


def _refuse_keys_in_variables(store: Store, manifest: Manifest) -> None:
    keys = {
        os.fsencode(value): name for value, name in Secrets(Path(manifest.workspace)).known_values().items()
    }
    if not (keys and manifest.variables):
        return
    found, tail, longest = set[str](), b"", max(map(len, keys))
    for data in store.read(manifest.variables.get("chunks") or []):
        seam = tail + data[:longest]
        found.update(name for value, name in keys.items() if value in data or value in seam)
        tail = (tail + data[-longest:])[-longest:]
    if found:
        raise SnapshotError(
            f"A variable in snapshot '{manifest.label}' holds the value of {', '.join(sorted(found))}. "
            "Delete it and take the snapshot again, or pass --with-keys."
        )


def _without_credentials(store: Store, manifest: Manifest, rules: Rules) -> tuple[Manifest, list[str]]:
    """Also returns the credentials that the export lacks, those that the snapshot never held among them."""
    if manifest.files is None:
        return manifest, []

    def is_secret(entry: FileEntry) -> bool:
        if rules.why_not_sent(entry.path, entry.kind == "folder") == SECRET:
            return True
        return rules.withholds(entry.path, b"".join(store.read(entry.chunks[:1])))

    held = {entry.path for entry in manifest.files if is_secret(entry)}
    files = [entry for entry in manifest.files if entry.path not in held]
    held.update(
        str(each.get("name"))
        for each in manifest.skipped_files
        if isinstance(each, dict) and each.get("reason") == CREDENTIALS
    )
    if os.path.isdir(manifest.workspace):
        for _ in itertools.islice(walk(manifest.workspace, rules.sends), _MAX_SCANNED):
            pass  # The rules note each secret that the walk meets.
    return dataclasses.replace(manifest, files=files), sorted(held.union(rules.take_held_back()))


def import_snapshot(store: Store, path: Path, workspace: Path, name: str | None = None) -> Manifest:
    """Add a file of either format as a new, untrusted snapshot. It keeps its own name unless given one."""
    check_name(name or "")
    try:
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise UsageError(f"{path} is not a regular file. Name an exported snapshot.")
        with store.writer() as writer, open(path, "rb") as file:
            head = file.read(4096)
            file.seek(0)
            if head.startswith(archive.MAGIC):
                found = archive.read(file, writer)
            elif fabric_json.is_json(head):
                found = fabric_json.read(file, writer, store)
            else:
                raise SnapshotError(f"{path} is not a snapshot. Name a file that `%fabric export` wrote.")
            # Checked here, so that the chunks of a refused file are left to be collected.
            found.encode()
            writer.flush()
            found.check_sizes(store.sizes(found.chunks()))
    except ShapeError as error:
        raise refusal(f"The snapshot in {path}", error) from error
    except FileNotFoundError as error:
        raise NotFoundError(f"There is no file {path}. Check its path.") from error
    except OSError as error:
        raise SnapshotError(f"Can't import {path}: {error.strerror}. Check the file and the disk.") from error
    manifest = dataclasses.replace(
        found,
        id=new_id(),
        name=name or found.name or (path.stem if is_name(path.stem) else ""),
        workspace=str(workspace),
        kind="named",
        notebook="",
        untrusted=True,
        note={},
        bytes_total=0,
    )
    store.add(manifest)
    return manifest


def _not_in_json(manifest: Manifest) -> list[str]:
    held = {
        "variables": (manifest.variables or {}).get("carried"),
        "links": any(entry.kind == "link" for entry in manifest.files or ()),
    }
    left_out = " and ".join(what for what, present in held.items() if present)
    return [f"The fabric-json format holds only files, so the {left_out} were left out."] if left_out else []
