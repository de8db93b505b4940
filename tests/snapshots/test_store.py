import contextlib
import io
import json
import subprocess
import sys
import time

import pytest

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE
from fabric_kernel.common.chunks.packs import MAX_SMALL_PACKS
from fabric_kernel.errors import NotFoundError, SnapshotError, UsageError
from fabric_kernel.snapshots import FileEntry, Manifest, Store, collection, diff, retention
from fabric_kernel.snapshots.index import index_of
from tests.snapshots.making import (
    MB,
    contents,
    files_limited_to,
    flip_byte,
    noise,
    packs,
    snapshot,
    stored_bytes,
)
from tests.support.needs import need_program


def other_kernel(code, *launcher):
    prelude = "from fabric_kernel.snapshots import *; from tests.snapshots.making import *; store = Store()\n"
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; {prelude}{code}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def test_only_what_changed_is_stored(store):
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(min(size, 100_000))

    data = bytearray(noise(3 * MB + 5))
    with store.writer() as first:
        chunks = first.put(data)
        assert first.put_file(Trickle(data)) == chunks
        assert first.put(b"") == []
    data[MB] ^= 1
    with store.writer() as second:
        changed = second.put(memoryview(data))
    assert (first.bytes_new, second.bytes_new) == (len(data), CHUNK_SIZE)
    buffer = bytearray(len(data))
    store.source().read_into(changed, memoryview(buffer))
    assert buffer == data
    assert store.has(chunks)
    assert not store.has([*chunks, "0" * 64])


def test_names_belong_to_the_workspace_and_ids_to_all(store, tmp_path):
    name = 'l\'été "2" 数据/%'
    first, second = (snapshot(store, tmp_path, name, {"a": data}) for data in (b"1", b"22"))
    snapshot(store, tmp_path, kind="autosave", notebook="n")
    assert [(s.name, s.bytes) for s in store.list(tmp_path)] == [(first.id, 1), (name, 2)]
    assert store.find(tmp_path, name) == second
    assert store.find(tmp_path / "other", first.id) == first
    with pytest.raises(NotFoundError, match="no snapshot"):
        store.find(tmp_path / "other", name)
    with pytest.raises(NotFoundError, match="Did you mean 'l'été"):
        store.forget(tmp_path, name[:-1])
    for bad in ("two\nlines", "x" * 201):
        with pytest.raises(UsageError, match="one line"):
            snapshot(store, tmp_path, bad)


def test_collection_frees_dead_chunks_and_repacks(store, tmp_path):
    shared = noise(MB)
    snapshot(store, tmp_path, "big", {"shared": shared, "own": noise(4 * MB, 1)})
    with store.writer() as writer:
        package = {"name": "private", "version": "1", "chunks": writer.put(b"wheel")}
    kept = snapshot(store, tmp_path, "kept", {"shared": shared}, packages=[package])
    assert store.collect() == 0
    reading = store.read(kept.files[0].chunks)
    store.forget(tmp_path, "big")
    before = stored_bytes(store)
    assert store.collect() == before - stored_bytes(store) >= 4 * MB
    assert b"".join(reading) == shared
    store.check(kept)
    store.forget(tmp_path, "kept")
    store.collect()
    assert packs(store) == []


def test_collection_spares_what_another_kernel_is_about_to_use(store, tmp_path):
    snapshot(store, tmp_path, "old", {"a": b"old"})
    code = (
        "with store.writer() as writer: chunks = writer.put(b'old') + writer.put(b'new')\n"
        "print(flush=True); input()\n"
        "store.add(Manifest(id='late', files=[FileEntry('a', size=6, chunks=chunks)]))\n"
        "with store.writer() as writer: writer.put(noise(MB))"
    )
    with other_kernel(code) as kernel:
        kernel.stdout.readline()
        store.forget(tmp_path, "old")
        assert store.collect() == 0
        kernel.communicate(b"\n")
    assert contents(store, store.find(tmp_path, "late")) == {"a": b"oldnew"}
    assert store.collect() >= MB, "what a dead kernel left is garbage"


def test_kernels_share_a_store_while_each_collects(store, tmp_path):
    code = f"""
for number in range(40):
    files = {{"common": noise(300_000, number % 3), "own": noise(400_000, id(store) + number)}}
    manifest = snapshot(store, {str(tmp_path)!r}, files=files)
    store.collect()
    assert contents(store, manifest) == files
    store.forget(manifest.workspace, manifest.id)
"""
    with contextlib.ExitStack() as stack:
        kernels = [stack.enter_context(other_kernel(code)) for _ in range(3)]
        assert [kernel.wait() for kernel in kernels] == [0, 0, 0]
    store.collect()
    assert packs(store) == []


@pytest.mark.parametrize(
    "damage", [flip_byte, lambda pack: pack.write_bytes(b""), lambda pack: pack.unlink()]
)
def test_damaged_data_is_refused_by_name_and_heals(store, tmp_path, damage):
    files = {"a": noise(MB)}
    manifest = snapshot(store, tmp_path, "hurt", files)
    damage(packs(store)[0])
    with pytest.raises(SnapshotError, match="'hurt' is damaged"):
        store.check(manifest)
    with pytest.raises(SnapshotError, match="damaged"):
        contents(store, manifest)
    snapshot(store, tmp_path, "again", files)
    store.collect()
    assert contents(store, manifest) == files


def test_data_lost_in_a_power_cut_is_not_relied_on(store, tmp_path, monkeypatch):
    files = {"a": noise(1000)}
    snapshot(store, tmp_path, "torn", files)
    flip_byte(packs(store)[0])
    monkeypatch.setattr(collection, "boot_time", time.time)
    assert contents(store, snapshot(store, tmp_path, "after", files)) == files


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "was written by a newer Fabric"),
        ({"provider": "x"}, "is damaged"),
        ({"files": 1}, "is dam"),
    ],
)
def test_a_changed_manifest_is_refused_by_name_but_can_be_forgotten(store, tmp_path, change, message):
    path = store.folder / "manifests" / f"{snapshot(store, tmp_path, 'odd', {'a': b'1'}).id}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SnapshotError, match=f"'odd' {message}"):
        store.find(tmp_path, "odd")
    store.forget(tmp_path, "odd")
    assert store.collect() > 0


def test_the_index_is_rebuilt_from_the_files(store, tmp_path):
    files = {"a": noise(MB)}
    snapshot(store, tmp_path, "one", files)
    listed = store.list(tmp_path)
    for path in store.folder.glob("index.*"):
        path.unlink()
    (store.folder / "index.sqlite").write_bytes(noise(5000))
    with pytest.raises(SnapshotError, match="Delete the index"):
        store.list(tmp_path)
    (store.folder / "index.sqlite").unlink()
    assert Store().collect() == 0
    assert store.list(tmp_path) == listed
    assert contents(store, store.find(tmp_path, "one")) == files


def test_a_full_disk_fails_one_call(store, tmp_path):
    earlier = snapshot(store, tmp_path, "earlier", {"a": b"1"})
    with files_limited_to(MB):
        with pytest.raises(SnapshotError, match="is full"):
            snapshot(store, tmp_path, "data", {"a": noise(2 * MB)})
        with pytest.raises(SnapshotError, match="is full"):
            snapshot(store, tmp_path, "earlier", skipped_files=["x" * 2 * MB])
        with pytest.raises(SnapshotError, match="is full"), store.writer() as writer:  # noqa: SIM117
            with contextlib.suppress(SnapshotError):
                writer.put(noise(2 * MB))
    assert store.find(tmp_path, "earlier") == earlier
    assert len(packs(store)) == len(list((store.folder / "manifests").iterdir())) == 1
    store.check(snapshot(store, tmp_path, "data", {"a": noise(2 * MB)}))


def test_room_can_be_made_on_a_disk_with_no_byte_left(fabric_home):
    code = """
import contextlib, os
from fabric_kernel.snapshots.index import index_of
snapshot(store, "/w", "big", {"a": noise(2 * MB)})
kept = snapshot(store, "/w", "kept", {"a": b"1"})
with store._index.transaction() as db: pass
db.close(); index_of.cache_clear()  # As if this kernel had ended, and another began.
with contextlib.suppress(OSError): (store.folder / "filler").write_bytes(bytes(8 * MB))
store.forget("/w", "big")
store.check(store.find("/w", "kept"))
snapshot(store, "/w", "next", {"a": noise(MB, 1)})
"""
    small_disk = ("--dev-bind", "/", "/", "--size", str(4 * MB), "--tmpfs", fabric_home)
    with other_kernel(code, need_program("bwrap"), *small_disk) as kernel:
        assert kernel.wait() == 0


def test_a_manifest_without_its_data_is_not_added(store, tmp_path):
    with pytest.raises(SnapshotError, match="data is missing"):
        store.add(Manifest(workspace=str(tmp_path), files=[FileEntry("a", size=1, chunks=["0" * 64])]))
    assert store.list(tmp_path) == []


def test_autosaves_are_bounded_in_number_packs_and_bytes(store, tmp_path):
    def autosave(kernel, cell, files, limit=MB, notebook="n"):
        note = {"kernel_id": kernel, "cell": cell}
        snapshot(store, tmp_path, "", files, kind="autosave", notebook=notebook, note=note)
        store.prune_autosaves(notebook, kernel, limit)
        return [(s.note["kernel_id"], s.note["cell"]) for s in store.autosaves(notebook)]

    autosave("other", 0, {}, notebook="another")
    for kernel in ("first", "second"):
        autosave(kernel, 1, {})
        autosave(kernel, 2, {})
    for cell in range(150):
        kept = autosave("third", cell, {str(n): b"%d" % n for n in range(cell)})
    assert kept == [*(("third", 149 - n) for n in range(retention.MAX_AUTOSAVES)), ("second", 2)]
    assert len(packs(store)) <= MAX_SMALL_PACKS
    for cell in range(4):
        kept = autosave("fourth", cell, {"same": noise(MB), "own": noise(MB, cell + 1)}, limit=3 * MB)
    assert kept == [("fourth", 3), ("fourth", 2), ("third", 149)]
    assert stored_bytes(store) < 4.1 * MB
    assert autosave("fourth", 4, {"same": noise(MB)}, limit=1) == [("fourth", 4), ("third", 149)]
    assert len(store.autosaves("another")) == 1


def test_only_named_snapshots_are_kept_for_ever(store, tmp_path, monkeypatch):
    snapshot(store, tmp_path, "mine")
    snapshot(store, tmp_path, kind="autosave", notebook="gone")
    taken = [snapshot(store, tmp_path, kind="safety").id for _ in range(retention.MAX_SAFETY + 2)]
    assert [summary.name for summary in store.list(tmp_path)] == ["mine", *taken[2:]]
    later = time.time() + 31 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    store.collect()
    assert [summary.name for summary in store.list(tmp_path) + store.autosaves("gone")] == ["mine"]


def test_diff_names_what_differs():
    def manifest(digests, files, version):
        variables = {name: {"type": "int", "size": 1, "digest": digest} for name, digest in digests.items()}
        packages = [{"name": "numpy", "version": version}]
        return Manifest(variables={"variables": variables}, files=files, packages=packages)

    a = manifest({"same": "1", "x": "1", "old": "1"}, [FileEntry("touched"), FileEntry("run.sh")], "1")
    files = [FileEntry("touched", mtime_ns=5), FileEntry("run.sh", mode=0o755), FileEntry("new")]
    found = json.loads(json.dumps(diff(a, manifest({"same": "1", "x": "2", "new": "1"}, files, "2"))))
    assert {part: [found[part][k] for k in ("added", "removed", "changed")] for part in found} == {
        "variables": [["new"], ["old"], ["x"]],
        "files": [["new"], [], ["run.sh"]],
        "packages": [[], [], ["numpy"]],
    }
    assert found["packages"]["details"] == {"numpy": {"before": {"version": "1"}, "after": {"version": "2"}}}


def test_a_name_means_the_notebooks_own_snapshot_first_also_after_a_rename(store, tmp_path):
    def found(notebook):
        return store.find(tmp_path, "clean", notebook).id

    sales, stock = (snapshot(store, tmp_path, "clean", notebook=name).id for name in ("sales", "stock"))
    assert [found(name) for name in ("sales", "stock", "third")] == [sales, stock, stock]
    autosave = snapshot(store, tmp_path, kind="autosave", notebook="sales", note={"connection": "c"})
    store.follow_rename("c", "revenue")
    assert found("revenue") == sales and [each.id for each in store.autosaves("revenue")] == [autosave.id]
    imported = snapshot(store, tmp_path, "clean").id
    assert found("revenue") == found("stock") == imported


def test_an_index_of_the_first_release_is_upgraded(store, tmp_path):
    old = snapshot(store, tmp_path, "old", {"a": b"1"}, notebook="n")
    with store._index.transaction() as db:
        db.execute("ALTER TABLE snapshots DROP COLUMN notebook")
        db.execute("PRAGMA user_version = 1")
    index_of.cache_clear()
    assert store.find(tmp_path, "old", "n") == old
    assert snapshot(store, tmp_path, "old", notebook="n") == store.find(tmp_path, "old", "n")


def test_safety_snapshots_fit_their_bytes_but_keep_a_persons_only_copy(store, tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "MAX_SAFETY_BYTES", 4.5 * MB)
    first = snapshot(
        store, tmp_path, "before-restore", {"notes.md": b"mine", "out": noise(MB)}, kind="safety"
    )
    store.protect_files(first, ["notes.md", "absent"])
    later = [snapshot(store, tmp_path, "", {"out": noise(MB, n + 1)}, kind="safety").id for n in range(6)]
    assert {summary.id for summary in store.list(tmp_path)} == {first.id, *later[2:]}
    assert store.usage() == {"named": 4, "safety": 4 * MB, "autosave": 0}
    next_year = time.time() + 365 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: next_year)
    store.collect()
    (left,) = store.list(tmp_path)
    assert contents(store, store.find(tmp_path, left.id)) == {"notes.md": b"mine"}
