import asyncio
import json
import mmap
import os
from pathlib import Path

import pytest

from fabric_kernel.agent.chunks import cache
from fabric_kernel.agent.chunks.memory import available_memory
from fabric_kernel.agent.chunks.shelf import Shelf
from fabric_kernel.common.chunks.addresses import address
from fabric_kernel.common.chunks.buffers import fill
from fabric_kernel.common.chunks.packs import MAX_SMALL_PACKS, PackReader, PackWriter
from fabric_kernel.common.chunks.progress import VARIABLE
from fabric_kernel.common.requests import chunks as chunks_requests
from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.errors import FabricError, KernelDiedError, SandboxTimeoutError, SnapshotError
from fabric_kernel.snapshots import Manifest, import_snapshot, staging
from tests.snapshots.kernels import kernel
from tests.snapshots.making import MB, contents, flip_byte, noise, snapshot

DATA = "import random; data = bytearray(random.Random(0).randbytes(8 << 20))"
either = pytest.mark.parametrize("local", [True, False], ids=["local", "remote"])


@either
async def test_state_moves_and_only_the_change_moves_back(store, tmp_path, local):
    async with (
        kernel(tmp_path / "a", store, local=local) as a,
        kernel(tmp_path / "b", store, local=local) as b,
    ):
        await a.run(f"{DATA}; stream = (n for n in data)")
        saved = json.loads(json.dumps(await a.carrier.save()))
        assert not store.has(saved["chunks"])
        missing = await a.carrier.fetch(saved)
        assert missing >= 8 * MB and await a.carrier.fetch(saved) == 0
        store.add(Manifest(variables=saved))
        await a.carrier.release(saved)
        assert await b.carrier.send(saved) == missing
        assert "data" in (await b.carrier.load(saved, timeout=60))["carried"]
        assert [loss["name"] for loss in saved["not_carried"]] == ["stream"]
        assert (max(a.link.bytes_received, b.link.bytes_sent) < MB) == local

        await b.run("data[5000:5003] = b'new'")
        changed = await b.carrier.save()
        assert await b.carrier.fetch(changed) < MB
        assert await a.carrier.send(changed) < MB
        await a.carrier.load(changed, timeout=60)
        await a.run(f"got = data; {DATA}; data[5000:5003] = b'new'; assert got == data")
        assert await a.carrier.room() > 0


def test_a_piece_is_filled_at_any_alignment_and_nothing_beside_it(tmp_path):
    data, tables = os.urandom(5000), []
    with PackWriter(str(tmp_path), tables.append) as writer:
        writer.add(address(data), bytes(16), data)
    with PackReader.of(str(tmp_path)) as packs:
        for shift in (0, 1, 16, 31, 32):
            memory = memoryview(mmap.mmap(-1, 8192))
            fill(memory[shift : shift + len(data)], packs, tables[0][address(data)])
            assert bytes(memory) == (bytes(shift) + data).ljust(8192, b"\0")


async def test_a_machine_keeps_chunks_for_its_next_sandbox(store, tmp_path):
    async with kernel(tmp_path, store, local=False) as first:
        await first.run(f"{DATA}; text = ' '.join(map(str, range(500_000)))")
        saved = await first.carrier.save()
        size = await first.carrier.fetch(saved)
        assert first.link.bytes_received < size - MB, "text is compressed"
    async with kernel(tmp_path, store, local=False) as second:
        assert await second.carrier.send(saved) == 0
        for pack in (tmp_path / "chunks").iterdir():
            pack.unlink()
        await second.carrier.load(saved, timeout=60)
        await second.carrier.fetch(saved)
    for pack in (tmp_path / "chunks").iterdir():
        flip_byte(pack)
    async with kernel(tmp_path, store, local=False) as third:
        assert await third.carrier.send(saved) == size
        await third.carrier.load(saved, timeout=60)
        await third.run("assert text.endswith('499999')")


async def test_an_insertion_that_shifts_every_chunk_crosses_as_little_either_way(store, tmp_path):
    async with kernel(tmp_path / "home", store, local=True) as home:
        await home.run(DATA)
        for turn in range(3):
            await home.carrier.fetch(saved := await home.carrier.save())
            async with kernel(tmp_path, store, local=False) as far:
                before = far.link.bytes_sent
                await far.carrier.send(saved)
                assert (far.link.bytes_sent - before < MB) == (turn > 0)
                await far.carrier.load(saved, timeout=60)
                await far.run("data[:0] = b'far'")
                saved = await far.carrier.save()
                assert await far.carrier.fetch(saved) > 8 * MB
                assert far.link.bytes_received < MB
            await home.carrier.send(saved)
            await home.carrier.load(saved, timeout=60)
            if turn == 0:
                await home.run("data[:0] = b'home'")
        await home.run(f"got = data; {DATA}; assert got == b'farfarhomefar' + data")


async def test_a_load_that_crashes_or_hangs_names_the_variable(store, tmp_path, monkeypatch):
    async def patient_until_the_trap(channel, timeout):
        lines.append(await next_line(channel, timeout if f"{VARIABLE}bad".encode() in lines else 60))
        return lines[-1]

    trap = "import os, time\nclass Trap:\n    def __reduce__(self): return {}\nbad = Trap()"
    async with kernel(tmp_path, store, local=False) as sandbox:
        await sandbox.run("x = 41")
        good = await sandbox.carrier.save()
        await sandbox.run(trap.format("time.sleep, (600,)"))
        lines, next_line = [], sandbox.carrier._next_line
        with monkeypatch.context() as patch, pytest.raises(SandboxTimeoutError, match="'bad' made no"):
            patch.setattr(sandbox.carrier, "_next_line", patient_until_the_trap)
            await sandbox.carrier.load(await sandbox.carrier.save(), timeout=0.5)
        await sandbox.run(trap.format("os._exit, (7,)"))
        with pytest.raises(KernelDiedError, match=r"'bad' failed.*code 7"):
            await sandbox.carrier.load(await sandbox.carrier.save(), timeout=60)
        await sandbox.link.call(kernel_requests.start)
        await sandbox.carrier.load(good, timeout=60)
        await sandbox.run("assert x == 41")


async def test_released_states_go_and_pinned_ones_stay(store, tmp_path):
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.run(DATA)
        pinned, twin = await sandbox.carrier.save(), await sandbox.carrier.save()
        await sandbox.carrier.release(twin)
        released = []
        for seed in range(1, 4):
            await sandbox.run(f"data = random.Random({seed}).randbytes(4 << 20)")
            released.append(await sandbox.carrier.save())
            await sandbox.carrier.release(released[-1])
        for number in range(MAX_SMALL_PACKS + 10):
            await sandbox.run(f"n = {number}")
            await sandbox.carrier.save(["n"])
        await sandbox.carrier.release(twin)
        await sandbox.carrier.load(pinned, timeout=60)
        await sandbox.run("assert len(data) == 8 << 20")
        assert sum(pack.stat().st_size for pack in sandbox.packs()) < 17 * MB  # With the last two.
        assert len(sandbox.packs()) < MAX_SMALL_PACKS
        await sandbox.carrier.release(twin)
        with pytest.raises(SnapshotError, match="no longer has"):
            await sandbox.carrier.load(released[0], timeout=60)


async def test_cancelled_and_failed_saves_damage_nothing(store, tmp_path):
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.run(f"{DATA}; import gc; gc.disable()")
        for step in range(25):
            await sandbox.run(f"data.append(0); data.pop(); data[::4096] = bytes([{step}]) * 2048")
            saving = asyncio.create_task(sandbox.carrier.save())
            await asyncio.wait([saving], timeout=step / 1000)
            saving.cancel()
        await sandbox.run("import resource as r; limit = r.RLIMIT_FSIZE; r.setrlimit(limit, (1 << 20, -1))")
        await sandbox.run("data[::4096] = b'x' * 2048")
        with pytest.raises(FabricError, match="too large"):
            await sandbox.carrier.save()
        await sandbox.run("r.setrlimit(limit, (-1, -1))")
        saved = await sandbox.carrier.save()
        await sandbox.carrier.fetch(saved)
        await sandbox.run("data.clear()")
        await sandbox.carrier.load(saved, timeout=60)
        await sandbox.run(f"got = data; {DATA}; data[::4096] = b'x' * 2048; assert got == data")


@either
async def test_chunks_that_changed_in_the_sandbox_are_refused(store, tmp_path, local):
    async with kernel(tmp_path, store, local=local) as sandbox:
        await sandbox.run(DATA)
        saved = await sandbox.carrier.save()
        flip_byte(sandbox.packs()[0], MB)
        with pytest.raises(SnapshotError, match="does not match its hash"):
            await sandbox.carrier.fetch(saved)
        with pytest.raises(SnapshotError, match="damaged on the sandbox's disk"):
            await sandbox.carrier.load(saved, timeout=60)
        await sandbox.run(DATA)
        await sandbox.carrier.fetch(await sandbox.carrier.save())


async def test_a_local_sandbox_reaches_nothing_through_its_staging_folder(store, tmp_path, monkeypatch):
    async def fetch_planted(chunk, data):
        await sandbox.carrier.load(saved, timeout=60)  # Waits for a collection that would take the pack.
        with PackWriter(str(sandbox.private / "chunks")) as packs:
            packs.add(chunk, bytes(16), data)
        await sandbox.carrier.fetch(saved | {"chunks": [chunk]})

    secret = snapshot(store, tmp_path, "other", {"a": b"secret"}).chunks()[0]
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.run("x = 1")
        saved = await sandbox.carrier.save()
        (pack,) = sandbox.packs()
        with sandbox.link.channel(chunks_requests.give, pin=saved["pin"], chunks=saved["chunks"]) as channel:
            await channel.receive_json()  # The agent has read the pack's table, and will not again.
            channel.finish()
            await channel.result()
        outside = pack.rename(tmp_path / "outside")
        for trap in (lambda: pack.symlink_to(outside), lambda: os.mkfifo(pack)):
            trap()
            with pytest.raises(SnapshotError, match="The sandbox gave"):
                await sandbox.carrier.fetch(saved)
            pack.unlink()
        outside.rename(pack)
        await sandbox.carrier.fetch(saved)
        flip_byte(pack)
        store.check(Manifest(variables=saved))
        flip_byte(pack)

        with pytest.raises(SnapshotError, match="does not match its hash"):
            await fetch_planted(secret, b"guess!")

        monkeypatch.setattr(staging, "VERIFY_AT_ONCE", 0)
        for data in (b"honest", b"sought", b"loaded"):
            await fetch_planted(address(data), b"forged")
        assert contents(store, snapshot(store, tmp_path, "later", {"a": b"honest"})) == {"a": b"honest"}
        assert not store.has([address(b"sought")])
        with pytest.raises(SnapshotError, match="damaged"):
            list(store.read([address(b"loaded")]))

        await sandbox.run(
            "import fabric_kernel.common.state as state; state.save = lambda *_: {'chunks': ['../x']}"
        )
        with pytest.raises(SnapshotError, match="not valid"):
            await sandbox.carrier.save()


async def test_a_snapshot_of_the_first_release_still_loads(store, tmp_path):
    manifest = import_snapshot(store, Path(__file__).with_name("format-1.fabric-snapshot"), tmp_path)
    assert contents(store, manifest) == {"data/prices.csv": b"day,price\n1,9.5\n"}
    async with kernel(tmp_path, store, local=True) as sandbox:
        await sandbox.carrier.send(manifest.variables)
        assert (await sandbox.carrier.load(manifest.variables, timeout=60))["not_carried"] == []
        await sandbox.run(
            "assert alias is prices and prices == {'día': [9.5, 2]} and math.pi > 3\n"
            "assert isinstance(point, Point) and point.norm() == 5 and grid[1].tolist() == [3, 4, 5]\n"
            "rate = 10; assert scale(2) == 20"
        )


def test_the_cache_evicts_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2.5 * 1000)
    own, other, shared = Shelf(str(tmp_path / "a")), Shelf(str(tmp_path / "b")), cache.Cache(str(tmp_path))
    own.refresh()
    other.refresh()
    chunks = [address(noise(1000, seed)) for seed in range(3)]
    for seed, chunk in enumerate(chunks):
        with PackWriter(own.folder) as packs:
            packs.add(chunk, bytes(16), noise(1000, seed))
        own.refresh()
        shared.keep([chunk], own)
        path = own.path(own.locations[chunk].pack)
        os.utime(path, (0, os.stat(path).st_mtime - 10 + seed))
    shared.lend(chunks, other)
    other.refresh()
    assert other.locations.keys() == set(chunks[1:])


def test_memory_is_the_least_that_any_control_group_leaves(tmp_path):
    assert available_memory(tmp_path) is None
    files = {"proc/meminfo": "MemAvailable: 1000 kB", "proc/self/cgroup": "0::/job/step"}
    for folder, limit in (("job", "5000"), ("job/step", "max")):
        values = {"max": limit, "current": "4000", "stat": "anon 1\ninactive_file 500"}
        files |= {f"sys/fs/cgroup/{folder}/memory.{name}": value for name, value in values.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 1500
