"""Lying agents and full disks. The agent's side runs in this process, behind the link's real sessions."""

import asyncio
import errno
import json
import stat

import pytest

from fabric_kernel.common.chunks import coding
from fabric_kernel.common.chunks.records import BATCH
from fabric_kernel.common.files.draft import Draft
from fabric_kernel.common.wire import frames
from fabric_kernel.errors import FabricError, TransferError
from tests.workspace.inner_link import InnerLink

FILE, LINK = [stat.S_IFREG | 0o6755, 3, 1, 1], [stat.S_IFLNK, 1, 1, 1]


@pytest.fixture
async def service(bench, tmp_path):
    bench.machine, bench.shared = tmp_path, False
    bench.box = type(bench.host)(tmp_path / "box")
    bench.link = InnerLink(str(bench.box.path))
    yield bench.link.service
    await bench.copy.close()
    bench.link.client.dismiss()


def message(*headers, data=b"bad"):
    runs = [data if isinstance(header, dict) and header.get("stamp") == FILE else b"" for header in headers]
    rows = [(header, len(run), False) for header, run in zip(headers, runs, strict=True)]
    return frames.pack([BATCH, coding.plain(json.dumps(rows).encode()), coding.plain(b"".join(runs))])


def lies(outside):
    for path in (
        "../outside/x",
        f"{outside}/x",
        "d/../../outside/x",
        "d//x",
        "d/\0",
        "d/\ud800",
        "",
        7,
        "x/" * 999,
    ):
        yield message({"path": path, "stamp": FILE})
    for path in ("unasked", ".fabric", ".bashrc", "d/.git/config", "d/out/x", "d/out/secret"):
        yield message({"path": path, "stamp": FILE})
    yield message({"path": "d/out/secret", "stamp": None})
    for target in (str(outside), "../../outside", "up/../outside", "out/secret", "\0", None):
        yield message(
            {"path": "d/l", "stamp": LINK, "target": target}, {"path": "d/l/.x/../x", "stamp": FILE}
        )
    for stamp in ([stat.S_IFIFO, 0, 0, 0], [FILE[0], -1, 0, 0], [FILE[0], 9, 0, 0], [1 << 70] * 4, "x", [1]):
        yield message({"path": "d/x", "stamp": stamp})
    yield from (
        message({"path": "d/x", "stamp": FILE}, data=b"too long"),
        message({}),
        message(1),
        b"",
        b"\xff" * 9,
    )


async def test_no_answer_makes_the_host_write_what_it_did_not_ask_for(bench, service):
    bench.outside.write({"secret": "s"})
    bench.host.write(before := {"d/out": "-> ../../outside", "d/up": "-> ..", ".env": "k"})
    await bench.open().start()
    await bench.copy.sync()
    asked = ["d/x", "d/l", "d/out/x", "d/out/secret", "d/.git/config", ".fabric"]
    for turn, lie in enumerate(lies(bench.outside.path)):

        async def download(channel, lie=lie, **_):
            await channel.send_json({"inside": {"d": "d"}})
            await channel.send(lie)

        async def pull(channel, lie=lie, **_):
            await channel.send(lie)

        service.download, service.pull = download, pull
        with pytest.raises(TransferError):
            await bench.copy.download("d")
        [watch] = service._watches.by_name.values()
        await watch._channel.send_json({"changes": [[path, [*FILE[:3], turn], "cell"] for path in asked]})
        await asyncio.gather(bench.copy.sync(), return_exceptions=True)
        assert (bench.host.read(), bench.outside.read()) == (before, {"secret": "s"}), lie

    for name in (".bashrc", "run.sh", "", "../a.csv"):

        async def download(channel, name=name, **_):
            await channel.send_json({"inside": {name: None}, "glob": True})
            await channel.send(message({"path": name or "x", "stamp": FILE}))

        service.download = download
        with pytest.raises(TransferError, match="can't accept"):
            await bench.copy.download("*.csv", bench.outside.path)
    assert bench.outside.read() == {"secret": "s"}


async def test_no_answer_makes_the_host_send_a_secret(bench, service):
    bench.host.write({".env": "hunter2", "a": "1"})
    await bench.open().start()
    bench.box.write({"peek": "-> .env", ".fabricignore": "!.env", ".env": "guess", "suid": "x"})
    (bench.box / "suid").chmod(0o6755)
    await bench.copy.sync()
    assert (bench.host / "suid").stat().st_mode & 0o7777 == 0o755

    async def push(channel, **_):
        await channel.send_json([[".env", FILE, None, ".env"]])

    service.push = push
    bench.host.write({"a": "2"})
    with pytest.raises(TransferError, match="can't accept"):
        await bench.copy.sync()
    del service.push
    await bench.copy.sync()
    assert bench.box.read()["a"] == "2" and "hunter2" not in bench.box.read().values()


@pytest.mark.parametrize("full", ["host", "box"])
async def test_a_full_disk_fails_one_command_and_damages_nothing(bench, service, monkeypatch, full):
    bench.host.write({"a": "old"})
    await bench.open().start()
    receiver, sender = (bench.host, bench.box) if full == "host" else (bench.box, bench.host)
    write = Draft.write

    def write_half(draft, data):
        write(draft, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Draft, "write", write_half)
    sender.write({"a": "new" * 100_000})
    by_hand = bench.copy.download if full == "host" else bench.copy.upload
    for command in (bench.copy.sync, lambda: by_hand("a", "b")):
        with pytest.raises(FabricError, match="disk is full"):
            await command()
        assert receiver.read() == {"a": "old"}
    await bench.copy.before_cell()
    monkeypatch.setattr(Draft, "write", write)
    await bench.copy.sync()
    assert receiver.read() == sender.read() == {"a": "new" * 100_000}


async def test_an_interrupted_transfer_leaves_the_old_file_and_goes_on_later(bench, service):
    bench.host.write({"a": "old"})
    await bench.open().start()
    bench.host.write({"a": "n" * 20_000_000})
    sending = asyncio.ensure_future(bench.copy.before_cell())
    bench.user.progress = lambda *_: sending.cancel()
    await asyncio.wait([sending])
    await bench.until(lambda: bench.box.read() == {"a": "old"})
    await bench.copy.before_cell()
    assert sending.cancelled() and bench.box.read() == bench.host.read()


async def test_a_pull_that_is_cut_short_still_names_what_it_deleted(bench, service):
    bench.host.write({"a": "mine"})
    await bench.open().start()
    await bench.copy.sync()
    pull = service.pull

    async def pull_without_end(channel, **arguments):
        del service.pull
        await pull(channel, **arguments)
        await asyncio.Future()

    service.pull = pull_without_end
    await bench.copy.before_cell()
    await bench.copy.list_files()
    (bench.box / "a").unlink()
    await bench.until(lambda: not bench.host.read())
    await bench.copy.sync()
    assert bench.user.said("deleted or replaced a.", "%fabric restore") == 1
