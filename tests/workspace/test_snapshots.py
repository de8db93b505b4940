import shutil

import pytest

from fabric_kernel.errors import NotFoundError, SnapshotError
from fabric_kernel.snapshots import ChunkWriter, FileEntry, Store
from fabric_kernel.workspace.capture import capture_files
from fabric_kernel.workspace.restore import restore_files

BEFORE = {"result": "1", "edited": "1", "both": "1", "lost": "1", "dropped": "1", "l": "-> result", "e/": ""}


@pytest.mark.parametrize("shared", [False, True])
async def test_a_restore_rewinds_what_cells_wrote_and_keeps_what_people_did(bench, shared):
    await bench.start(BEFORE | {".fabricignore": "data/", "data/raw": "r", "n.ipynb": "1"}, shared=shared)
    async with bench.cell() as box:
        box.write({"data/out": "1"})
    await bench.copy.sync()
    captured = await capture_files(bench.workspace, Store())
    assert {entry.path for entry in captured.entries} == {*BEFORE, "e", "data", "data/out"} - {"e/"}

    async with bench.cell() as box:
        box.write({"result": "2", "both": "2", "data/out": "2", "plots/p": "2"})
        (box / "dropped").unlink()
    await bench.copy.sync()
    bench.host.write({"edited": "3", "both": "3", "notes": "3", "n.ipynb": "3"})
    (bench.host / "lost").unlink()
    assert bench.workspace.written == {"result", "data/out", "plots/p", "dropped"}

    report = await restore_files(bench.workspace, Store(), captured.entries, {"both", "data/out"})
    assert (report.restored, report.added) == (["data/out", "result"], ["dropped", "lost"])
    assert (report.removed, report.kept) == (["plots/p"], ["both", "edited", "notes"])
    expected = BEFORE | {"edited": "3", "both": "3", "notes": "3", "data/out": "1"}
    await bench.copy.sync()
    assert bench.box.read().items() >= expected.items() and not (bench.box / "plots").exists()
    assert all("2" in bench.recoverable(path) for path in ("result", "data/out", "plots/p"))

    assert (await restore_files(bench.workspace, Store(), captured.entries, (), ["edited"])).restored == [
        "edited"
    ]
    assert not (await restore_files(bench.workspace, Store(), captured.entries, (), "none")).restored
    with pytest.raises(NotFoundError, match="Did you mean 'result'"):
        await restore_files(bench.workspace, Store(), captured.entries, (), ["reslut"])
    await bench.copy.upload("data/raw", "data/raw")
    await restore_files(bench.workspace, Store(), captured.entries, (), "all")
    untouched = {".fabricignore": "data/", "data/raw": "r", "n.ipynb": "3", "data/out": "1"}
    assert bench.host.read() == BEFORE | untouched
    safety = Store().find(bench.host.path, Store().list(bench.host.path)[-1].id)
    await restore_files(bench.workspace, Store(), safety.files, (), "all", partial=safety.note["partial"])
    assert bench.host.read() == BEFORE | untouched | {"notes": "3", "both": "3"}


async def test_a_later_kernel_knows_its_own_notebooks_writes_and_reads_no_file_again(bench, monkeypatch):
    bench.new_kernel(notebook="mine")
    await bench.start({"result": "1"}, shared=True)
    first = await capture_files(bench.workspace, Store())
    with monkeypatch.context() as patch:
        patch.delattr(ChunkWriter, "put_file")
        again = await capture_files(bench.new_kernel(), Store())
    assert first.bytes_new and (again.entries, again.bytes_new) == (first.entries, 0)
    await bench.copy.write_file("result", b"2")
    await bench.copy.close()
    assert (await restore_files(bench.new_kernel(notebook="other"), Store(), first.entries)).kept == [
        "result"
    ]
    assert (await restore_files(bench.new_kernel(notebook="mine"), Store(), first.entries)).restored == [
        "result"
    ]

    other_store = Store(bench.outside / "store")
    [entry] = (await capture_files(bench.workspace, other_store)).entries
    assert list(other_store.read(entry.chunks)) == [b"1"]


async def test_a_snapshot_skips_and_names_what_it_cannot_hold_and_a_restore_leaves_those(bench):
    bench.limit(max_workspace_size=100)
    files = {"small": "s", "huge": "x" * 200, "out": "-> /etc", "k": "-----BEGIN RSA PRIVATE KEY-----"}
    bench.host.write(files)
    captured = await capture_files(bench.workspace, Store())
    assert [entry.path for entry in captured.entries] == ["small"]
    assert [entry["name"] for entry in captured.skipped] == ["huge", "k", "out"]
    await restore_files(bench.workspace, Store(), captured.entries, (), "all")
    assert bench.host.read() == files


@pytest.mark.parametrize("count", [1, 300])
async def test_a_brief_snapshot_skips_large_files_and_its_restore_leaves_them(bench, monkeypatch, count):
    monkeypatch.setattr("fabric_kernel.workspace.capture._BRIEF_SIZE", 10)
    bench.host.write(files := {"small": "s"} | {f"data/{number}": "x" * 20 for number in range(count)})
    captured = await capture_files(bench.workspace, Store(), brief=True)
    assert [entry.path for entry in captured.entries] == ["data", "small"]
    bench.host.write({"small": "edited", "later": "l"})
    await restore_files(bench.workspace, Store(), captured.entries, (), "all", left_out=captured.skipped)
    assert bench.host.read() == files


async def test_an_imported_snapshot_writes_nothing_outside_or_protected(bench):
    bench.host.write({"x": "bad"})
    [file] = (await capture_files(bench.workspace, Store())).entries
    bench.host.write(before := {"x": "mine", "out": "-> ../outside", "n.ipynb": "n"})

    def named(path):
        return FileEntry(path, size=file.size, chunks=file.chunks)

    entries = [*map(named, ("out/x", ".git/hooks/h", ".fabric", ".fabricignore", ".env", "n.ipynb", "l/x"))]
    entries += [FileEntry("l", "link", target="../outside"), FileEntry("m", "link", target="out/y")]
    report = await restore_files(bench.workspace, Store(), entries)
    assert report.added == ["l/x"] and len(report.skipped) == 7
    shutil.rmtree(bench.host / "l")
    for entries in (
        [named("../outside/x")],
        [named("new"), FileEntry("x", size=3, chunks=["0" * len(file.chunks[0])])],
    ):
        with pytest.raises(SnapshotError):
            await restore_files(bench.workspace, Store(), entries, (), "all")
    assert (bench.host.read(), bench.outside.read()) == (before, {})
