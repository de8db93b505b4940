"""The cases of the table in docs/workspace.md, and their errors."""

import pytest

from fabric_kernel.errors import NotFoundError, TransferError, TrustError, UsageError

SOURCES = {
    "a.csv": "a",
    "b.csv": "b",
    ".h.csv": "h",
    "it's 名 [1].txt": "n",
    "d/x": "x",
    "d/e/": "",
    "d/l": "-> x",
}
SOURCES |= {"d/sub/a.csv": "deep"}
THERE = {"dir/keep": "k", "file": "old"}


def folder_d(prefix):
    return {prefix + name[2:]: text for name, text in SOURCES.items() if name.startswith("d/")}


ROWS = [
    (1, "d/x", None, {"x": "x"}),
    (1, "it's 名 [1].txt", None, {"it's 名 [1].txt": "n"}),
    (2, "a.csv", "new/näme 1", {"new/näme 1": "a"}),
    (3, "a.csv", "file", {"file": "a"}),
    (4, "a.csv", "dir", {"dir/a.csv": "a"}),
    (5, "a.csv", "new/", {"new/a.csv": "a"}),
    (6, "d", None, folder_d("d/")),
    (6, "d/", None, folder_d("d/")),
    (7, "d", "new", folder_d("new/")),
    (8, "d", "dir", folder_d("dir/d/")),
    (8, "d/", "new/", folder_d("new/d/")),
    (9, "d/.", "dir", folder_d("dir/")),
    (10, "*.csv", "new", {"new/a.csv": "a", "new/b.csv": "b"}),
    (10, "d/**/*.csv", "new", {"new/a.csv": "deep"}),
    (10, "d/s*", None, {"sub/a.csv": "deep"}),
    (11, "*.csv", "file", (UsageError, "is a file")),
    (11, "d", "file", (UsageError, "is a file")),
    (12, "**/a.csv", "new", (UsageError, "the same name")),
    (13, "a.cvs", None, (NotFoundError, "Did you mean 'a.csv'")),
    (13, "*.png", None, (NotFoundError, "Nothing matches")),
    (13, "", None, (UsageError, "not a path")),
]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("verb", ["upload", "download"])
async def test_every_row_of_the_table(bench, verb, shared):
    copy = await bench.start(shared=shared)
    folder = type(bench.host)
    for turn, (row, source, destination, expected) in enumerate(ROWS):
        here, there = folder(bench.host / f"{turn}"), folder(bench.outside / f"{turn}")
        bench.workspace.folder = here.path
        sender, receiver = (here, there) if verb == "upload" else (there, here)
        sender.write(SOURCES)
        receiver.write(THERE)
        transfer = getattr(copy, verb)(source, destination, cwd=str(there.path))
        if isinstance(expected, tuple):
            with pytest.raises(expected[0], match=expected[1]):
                await transfer
            expected = {}
        else:
            report = await transfer
            assert report.paths == sorted(name for name in expected if not name.endswith("/")), row
            assert report.bytes == sum(len(text) for text in expected.values() if "->" not in text), row
        assert receiver.read() == THERE | expected, row
        assert sender.read() == SOURCES, row
    assert bench.recoverable("3/file") == ["old"] * (verb == "download")


async def test_an_upload_sends_ignored_files_and_nothing_crosses_twice(bench):
    big = "x" * 3_000_000
    bench.outside.write({"far.bin": big})
    copy = await bench.start({".fabricignore": "data/", "data/big": big, "data/.env": "s", ".env": "named"})
    report = await copy.upload("data")
    assert [entry["name"] for entry in report.skipped] == ["data/.env"]
    await copy.upload(".env")
    await copy.upload(bench.outside / "far.bin")
    await copy.write_file("sub/small", b"s")
    assert bench.box.read() == {"data/big": big, ".env": "named", "far.bin": big, "sub/small": "s"}
    await bench.until((bench.host / "sub/small").exists)
    assert (await copy.sync()).received == ["far.bin"]
    assert bench.host.read()["far.bin"] == big and bench.link.bytes_received < 100_000
    assert not bench.user.said("only in the sandbox")

    bench.limit(large_file=1000)
    bench.box.write({"model": big})
    await copy.download("model")
    assert (await copy.sync()).bytes == 0


async def test_single_files_are_read_written_and_listed(bench):
    copy = await bench.start({"a": "1"})
    data = bytes(range(256)) * 5000
    await copy.write_file("new/é b", data)
    bench.host.write({"a": "2"})
    assert (await copy.read_file("a"), await copy.read_file("new/é b")) == (b"2", data)
    assert (await copy.list_files(), await copy.list_files("new")) == (["a", "new"], ["é b"])
    for attempt, error in [
        (copy.read_file("b"), NotFoundError),
        (copy.list_files("b"), NotFoundError),
        (copy.read_file("new"), UsageError),
        (copy.write_file("new", b""), UsageError),
        (copy.write_file("a/b", b""), TransferError),
        (copy.list_files("a"), TransferError),
    ]:
        with pytest.raises(error):
            await attempt


async def test_links_that_a_sandbox_planted_lead_no_transfer_out_of_the_workspace(bench):
    bench.outside.write({"secret": "s"})
    files = {
        "leak": "-> ../outside/secret",
        "out": "-> ../outside",
        "d/leak": "-> ../../outside",
        "d/ok": "1",
    }
    files |= {".env": "k", "key.csv": "-> .env", ".git/hooks/": "", "plots": "-> .git/hooks"}
    copy = await bench.start(files, shared=True)
    far = type(bench.host)(bench.outside.path.parent / "far")
    far.write({"out/planted": "p", "leak": "new", "repo/.git/hooks/x": "h", "repo/code": "c"})
    for source in ("leak", "out/secret", "l*", "*.csv"):
        with pytest.raises(TrustError, match="through a link"):
            await copy.upload(source, far.path)
    for destination in ("out/", "plots"):
        with pytest.raises(TrustError):
            await copy.download(far / "leak", destination)
    assert (await copy.upload("d", far.path)).skipped[0]["name"] == "d/leak"
    report = await copy.download(f"{far.path}/.")
    assert {"out/planted", "repo/.git/hooks/x"} <= {entry["name"] for entry in report.skipped}
    assert bench.outside.read() == {"secret": "s"} and not (bench.host / "repo/.git").exists()
