"""Large states, which go between a local sandbox and the store by hard links."""

import contextlib
import errno
import json
import os
import sqlite3

import pytest

from fabric_kernel.common.chunks.addresses import CHUNK_SIZE, address, fingerprint
from fabric_kernel.common.chunks.packs import PackWriter
from fabric_kernel.config.target import Target
from fabric_kernel.errors import SnapshotError
from fabric_kernel.snapshots import Manifest, staging
from fabric_kernel.testing.machines import open_provider
from tests.snapshots.kernels import kernel
from tests.snapshots.making import MB, contents, flip_byte, noise, packs, snapshot
from tests.support import needs
from tests.support.notebook import Notebook

DATA = "import random; data = bytearray(random.Random(0).randbytes(8 << 20))"


@pytest.fixture(autouse=True)
def all_states_are_large(monkeypatch):
    monkeypatch.setattr(staging, "VERIFY_AT_ONCE", 0)


def inodes(paths):
    return {path.stat().st_ino for path in paths}


def overwrite(path, data):
    """As through a descriptor that was kept: the file stays the same one."""
    with open(path, "r+b") as file:
        file.write(data)
        file.truncate()


def forge(path, scratch, rows):
    """Give a pack these addresses and contents, with fingerprints to match."""
    scratch.mkdir()
    with PackWriter(str(scratch)) as writer:
        for chunk, data in rows.items():
            writer.add(chunk, fingerprint(data), data)
    overwrite(path, next(scratch.iterdir()).read_bytes())


def delete_index(store):
    for path in store.folder.glob("index.*"):
        path.unlink()


async def stored(sandbox, store, names=None):
    saved = await sandbox.carrier.save(names)
    size = await sandbox.carrier.fetch(saved)
    store.add(manifest := Manifest(variables=saved))
    return manifest, size


async def hand_over(saved, sandbox):
    (sandbox.private.with_name("lent")).mkdir(exist_ok=True)
    async with sandbox.carrier.lending(saved):
        await sandbox.carrier.send(saved)
        await sandbox.carrier.load(saved, timeout=60)


async def test_a_sandbox_that_writes_to_its_packs_spoils_only_its_own_snapshots(store, tmp_path):
    shared = noise(8 * MB)[:CHUNK_SIZE]
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.run(DATA)
        own, size = await stored(sandbox, store)
        assert size >= 8 * MB and inodes(packs(store)) <= inodes(sandbox.packs())
        assert (await stored(sandbox, store))[1] == 0
        delete_index(store)
        store.check(own)
        other = snapshot(store, tmp_path, "other", {"a": shared})
        for number, pack in enumerate(sandbox.packs()):
            forge(pack, tmp_path / str(number), dict.fromkeys(own.chunks()[:40], bytes(CHUNK_SIZE)))
    for _ in range(2):
        assert contents(store, other) == {"a": shared}
        with pytest.raises(SnapshotError, match="damaged"):
            store.check(own)
        delete_index(store)
    assert not store.has(own.chunks()[-1:])


async def test_a_target_is_lent_its_state_and_nothing_else_and_checks_it(store, tmp_path):
    async with (
        kernel(tmp_path / "a", store, local=True) as a,
        kernel(tmp_path / "b", store, local=True) as b,
    ):
        await a.run(f"{DATA}; secret = b'private!' * 4000")
        await stored(a, store)
        await a.run("del secret")
        saved = (await stored(a, store))[0].variables
        await hand_over(saved, b)
        await b.run(f"got = data; {DATA}; assert got == data; del got")
        assert not any(b"private!" * 2 in pack.read_bytes() for pack in b.packs())

        await a.run("more = random.Random(1).randbytes(4 << 20)")
        saved = (await stored(a, store))[0].variables
        await hand_over(saved, b)
        lent = [pack for pack in b.packs() if pack.is_symlink()]
        assert sum(pack.stat().st_size for pack in lent) >= 4 * MB and inodes(lent) <= inodes(a.packs())
        later, size = await stored(b, store)
        assert size < MB
        for pack in lent:
            flip_byte(pack)
        store.check(later)
        with pytest.raises(SnapshotError, match="damaged"):
            await b.carrier.load(saved, timeout=60)


async def test_forged_fingerprints_and_spoiled_loans_are_found(store, tmp_path):
    async with (
        kernel(tmp_path / "a", store, local=True) as a,
        kernel(tmp_path / "b", store, local=True) as b,
    ):
        await a.run("data = bytes(range(256)) * 1024")
        saved = (await stored(a, store, ["data"]))[0].variables
        await hand_over(saved, b)
        (pack,) = a.packs()
        honest, chunk = pack.read_bytes(), address(bytes(range(256)) * 1024)
        flip_byte(pack)
        with pytest.raises(SnapshotError, match="does not match its hash"):
            await stored(b, store, ["data"])
        store.check((await stored(b, store, ["data"]))[0])

        overwrite(pack, honest)
        await a.run("data = data[::-1]")
        saved = (await stored(a, store, ["data"]))[0].variables
        (pack,) = set(a.packs()) - {pack}
        true, false = bytes(range(256))[::-1] * 1024, bytes(CHUNK_SIZE)
        overwrite(pack, pack.read_bytes().replace(true, false).replace(fingerprint(true), fingerprint(false)))
        with pytest.raises(SnapshotError, match="damaged"):
            await hand_over(saved, b)
        assert store.sizes([chunk, address(true)]).keys() == {chunk}


async def test_packs_are_copied_where_the_file_system_has_no_links(store, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    async with (
        kernel(tmp_path / "a", store, local=True) as a,
        kernel(tmp_path / "b", store, local=True) as b,
    ):
        await a.run(DATA)
        await hand_over((await stored(a, store))[0].variables, b)
        await b.run(f"got = data; {DATA}; assert got == data")
        assert not inodes(packs(store)) & inodes(a.packs() + b.packs())


def test_an_isolated_target_cannot_write_to_what_it_was_lent(folder, fabric_home):
    if problem := open_provider(Target("bubblewrap"), folder).why_unusable():
        needs.missing(problem)
    # An autosave might get part of the way, and so decide which packs can be lent.
    with Notebook(folder, "bubblewrap", env={"FABRIC_AUTOSAVE": "off"}) as notebook:
        notebook.run(
            "import os, glob; data = os.urandom(40 << 20); mark = hash(tuple(data[::9999]))\n"
            "%fabric handoff --new"
        )
        assert notebook.value("mark == hash(tuple(data[::9999]))") == "True"
        notebook.run("lent = glob.glob('/fabric/lent/*')")
        assert notebook.value("sum(map(os.path.getsize, lent)) > 40 << 20") == "True"
        assert notebook.value("any(os.access(path, os.W_OK) for path in ['/fabric/lent', *lent])") == "False"


def test_a_target_takes_over_the_packs_of_a_source_that_has_ended_but_not_of_one_that_is_kept(
    folder, fabric_home
):
    def large_packs():
        """By the index, since files come and go in the folder while an autosave arrives."""
        with contextlib.closing(sqlite3.connect(fabric_home / "snapshots" / "index.sqlite")) as index:
            return {name for (name,) in index.execute("SELECT name FROM packs WHERE size > ?", (MB,))}

    with Notebook(folder, "subprocess") as notebook:
        notebook.run("import os; data = os.urandom(40 << 20)\n%fabric handoff --new")
        shared = large_packs()
        notebook.run("%fabric snapshot")
        assert large_packs() == shared and all(".shared." in pack for pack in shared)
        source = json.loads(notebook.run("%fabric status --json").stdout)["sandbox_id"]
        notebook.run("%fabric handoff --new --keep")
        try:
            notebook.run("%fabric snapshot copied")
            assert any(".shared." not in pack for pack in large_packs())
            digest = notebook.value("__import__('zlib').crc32(data)")
            notebook.run("del data\n%fabric restore copied")
            assert notebook.value("__import__('zlib').crc32(data)") == digest
        finally:
            notebook.run(f"%fabric stop {source}")


def test_a_target_imports_ahead_only_what_it_would_import_alike(folder, fabric_home):
    order = "import sys; names = list(sys.modules); names.index('numpy') < names.index('colorsys')"
    with Notebook(folder, "subprocess") as notebook:
        notebook.run("import colorsys, numpy, os")
        notebook.run("%fabric handoff --new")
        assert notebook.value(order) == "True"
        notebook.run("os.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'")
        notebook.run("%fabric handoff --new")
        assert notebook.value("numpy._core.multiarray._get_madvise_hugepage()") == "False"
