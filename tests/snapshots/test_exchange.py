import base64
import contextlib
import json
import os
import random
import tracemalloc

import pytest

from fabric_kernel.common.chunks.addresses import address
from fabric_kernel.errors import FabricError, SnapshotError
from fabric_kernel.snapshots import (
    FileEntry,
    Manifest,
    Store,
    diff,
    export_snapshot,
    import_snapshot,
    json_stream,
)
from fabric_kernel.snapshots.shapes import ShapeError
from tests.snapshots.making import MB, contents, files_limited_to, noise, packs, snapshot

FILES = {"a b/数据.txt": 'é "😀"\r\n\\'.encode(), "empty": b"", "big.bin": noise(MB + 1), "x": b"\xff\0"}


def import_json(store, folder, *files, **fields):
    (folder / "in.json").write_text(json.dumps({"files": files, **fields}))
    return import_snapshot(store, folder / "in.json", folder)


def archive_of(document, data=b""):
    text = json.dumps(document).encode()
    return f"fabric-snapshot 1 {len(text)} {address(text)}\n".encode() + text + data


@pytest.mark.parametrize("format", ["fabric", "fabric-json"])
def test_a_snapshot_travels_as_one_file(store, tmp_path, format):
    manifest = snapshot(store, tmp_path, "día 1", FILES)
    manifest.files.append(FileEntry("link", "link", target="x"))
    left_out = export_snapshot(store, manifest, tmp_path / "out", format)
    theirs = Store(tmp_path / "theirs")
    import_snapshot(theirs, tmp_path / "out", tmp_path / "there")
    imported = theirs.find(tmp_path / "there", "día 1")
    assert contents(theirs, imported) == FILES
    assert imported.untrusted
    if format == "fabric":
        assert (imported.files, left_out) == (manifest.files, [])
    else:
        assert "links were left out" in left_out[0]
        document = json.loads((tmp_path / "out").read_text())
        assert {"id", "timestamp", "workspacePath"} < document.keys()
        decode = {"utf8": str.encode, "base64": base64.b64decode}
        assert {f["path"]: decode[f["encoding"]](f["content"]) for f in document["files"]} == FILES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("block", [1, 7, 1000])
def test_typescript_snapshots_are_read_however_they_were_saved(store, tmp_path, monkeypatch, encoding, block):
    monkeypatch.setattr(json_stream, "_BLOCK", block)
    text = 'é😀😀\\u0041 "\n\\'
    document = {
        "files": [
            {"content": text, "path": "/home/user/src/a.py", "encoding": "utf8"},
            {"path": "./b.bin", "content": "_-8A\r\n/w", "encoding": "base64", "size": -1.5e3},
        ],
        "metadata": {"nested": [{}, [], None, True]},
        "workspacePath": "/home/user/",
    }
    dumped = json.dumps(document, indent=1, ensure_ascii=block != 7).replace("\n", "\r\n")
    (tmp_path / "ts.json").write_bytes(dumped.encode(encoding))
    manifest = import_snapshot(store, tmp_path / "ts.json", tmp_path)
    assert contents(store, manifest) == {"src/a.py": text.encode(), "b.bin": b"\xff\xef\0\xff"}
    assert manifest.name == "ts"


def test_a_large_file_is_never_held_whole(store, tmp_path):
    manifest = snapshot(store, tmp_path, "big", {"a": noise(40 * MB)})
    tracemalloc.start()
    try:
        export_snapshot(store, manifest, tmp_path / "out", "fabric-json")
        imported = import_snapshot(store, tmp_path / "out", tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 30 * MB
    finally:
        tracemalloc.stop()
    assert imported.files[0].chunks == manifest.files[0].chunks


@pytest.mark.parametrize(
    "paths",
    [["../x"], ["/etc/x"], ["/work/../x"], ["/workshop/x"], [""], ["a\0"], ["a", "./a"], ["a", "a/b/c"]],
)
def test_paths_that_leave_the_workspace_or_clash_are_refused(store, tmp_path, paths):
    with pytest.raises(SnapshotError, match=r"in\.json is damaged"):
        import_json(store, tmp_path, *({"path": p, "content": "x"} for p in paths), workspacePath="/work")
    store.collect()
    assert store.list(tmp_path) == packs(store) == []


def test_an_archive_must_be_what_it_says(store, tmp_path):
    def refused(data, message):
        (tmp_path / "in").write_bytes(data)
        with pytest.raises(SnapshotError, match=message):
            import_snapshot(store, tmp_path / "in", tmp_path)

    document = json.loads(snapshot(store, tmp_path, "private", {"a": b"secret"}).encode())
    entry, data = document["files"][0], b"\0\0\0\6secret"
    link = entry | {"path": "up", "kind": "link", "target": "/"}
    refused(archive_of(document), "cut short")
    refused(archive_of(document, b"\0\0\0\6public"), "does not match its hash")
    refused(archive_of(document, b"\xff\0\0\0"), "over the limit")
    refused(archive_of(document | {"files": [entry | {"size": 7}]}, data), "size of 'a' is wrong")
    refused(archive_of(document | {"files": [link, entry | {"path": "up/a"}]}, data), "not a folder")
    refused(archive_of(document | {"format": 2}), "newer Fabric")
    refused(b"fabric-snapshot 2 whatever comes", "newer Fabric")
    refused(b"a,b\n1,2\n", "is not a snapshot")
    refused(b'{"cells": []}', "no list of files")
    refused(b'{"x":' + b"[" * 100_000, "nested too deeply")
    assert len(store.list(tmp_path)) == 1


def test_odd_places_fail_cleanly(store, tmp_path):
    manifest = snapshot(store, tmp_path, "s", FILES)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "out").write_text("earlier")
    for path in (tmp_path / "pipe", tmp_path, tmp_path / "no" / "such"):
        with pytest.raises(FabricError, match=path.name):
            import_snapshot(store, path, tmp_path)
        with pytest.raises(FabricError, match=path.name):
            export_snapshot(store, manifest, path)
    with files_limited_to(MB), pytest.raises(SnapshotError, match="Can't write"):
        export_snapshot(store, manifest, tmp_path / "out")
    assert (tmp_path / "out").read_text() == "earlier"
    assert sorted(os.listdir(tmp_path)) == ["out", "pipe"]


@pytest.mark.parametrize("format", ["fabric", "fabric-json"])
def test_fuzzed_files_are_refused_or_sound(store, tmp_path, format):
    files = {"a": "é😀".encode(), "b/c": b"\xff" * 20}
    export_snapshot(store, snapshot(store, tmp_path, "s", files), tmp_path / "in", format)
    original, chance, accepted = (tmp_path / "in").read_bytes(), random.Random(1), 0
    for _ in range(400):
        data, at = bytearray(original), chance.randrange(len(original))
        data[at : at + chance.choice([0, 1, 3, 1000])] = chance.choice(
            [b"", b"\\", b'"', b"[", b"\xff", b"0"]
        )
        (tmp_path / "in").write_bytes(data)
        with contextlib.suppress(SnapshotError):
            manifest = import_snapshot(store, tmp_path / "in", tmp_path)
            accepted += 1
            assert format == "fabric-json" or data == original
            assert len(contents(store, manifest)) == len(manifest.files)
    assert 0 < accepted < 200


def test_fuzzed_manifests_are_refused_or_usable():
    saved = {"format": 1, "python": "3.11", "chunks": ["a" * 64], "bytes": 1, "execution_count": 1}
    saved |= {
        "carried": ["x"],
        "notices": [],
        "modules": ["os"],
        "variables": {"x": {"type": "int", "size": 1}},
    }
    saved["not_carried"] = [{"name": "g", "reason": "a generator", "cell": 1, "source": ""}]
    files = [FileEntry("a/b", size=1, chunks=["b" * 64]), FileEntry("l", "link", target="a")]
    original = Manifest(
        variables=saved, files=files, packages=[{"name": "p", "version": "1"}], written=["a/b"]
    )
    junk = [None, True, -1, 2**70, 1.5, "", "..", "\ud800", "a" * 64, [], [[]], [None], {}, {"a": {}}]
    chance, refused = random.Random(2), 0

    def slots(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from slots(value[key])

    for _ in range(3000):
        document = json.loads(original.encode())
        holder, key = chance.choice(list(slots(document)))
        if chance.random() < 0.1:
            del holder[key]
        else:
            holder[key] = chance.choice(junk)
        try:
            manifest = Manifest.decode(json.dumps(document).encode())
        except ShapeError:
            refused += 1
        else:
            assert Manifest.decode(manifest.encode()) == manifest
            assert json.dumps([manifest.chunks(), manifest.content_size(), diff(original, manifest)])
    assert 1500 < refused < 3000


def test_a_manifest_of_countless_tiny_values_is_refused_unparsed():
    data = b'{"format":1,"files":[' + b"[]," * (3 * MB) + b"[]]}"
    tracemalloc.start()
    try:
        with pytest.raises(ShapeError, match="too many values"):
            Manifest.decode(data)
        assert tracemalloc.get_traced_memory()[1] < MB
    finally:
        tracemalloc.stop()
