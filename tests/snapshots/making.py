"""Snapshots for tests."""

import contextlib
import random
import resource

from fabric_kernel.snapshots import FileEntry, Manifest

MB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def snapshot(store, workspace, name="", files=None, **fields):
    with store.writer() as writer:
        entries = [FileEntry(p, size=len(data), chunks=writer.put(data)) for p, data in (files or {}).items()]
    manifest = Manifest(name=name, workspace=str(workspace), files=entries, **fields)
    store.add(manifest)
    return manifest


def contents(store, manifest):
    return {
        entry.path: b"".join(store.read(entry.chunks)) for entry in manifest.files if entry.kind == "file"
    }


def packs(store):
    return sorted((store.folder / "packs").iterdir())


def stored_bytes(store):
    return sum(path.stat().st_size for path in packs(store))


def flip_byte(path, offset=10):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past this size fail, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
