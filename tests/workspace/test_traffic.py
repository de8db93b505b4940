"""How many bytes a sync sends."""

import asyncio
import json
import random
import shutil
import struct

import pytest

from fabric_kernel.common.chunks.pieces import cut, digest_of
from fabric_kernel.common.chunks.records import LACKING, OFFER
from fabric_kernel.common.chunks.route import Route
from fabric_kernel.common.wire import frames
from fabric_kernel.errors import TransferError
from fabric_kernel.workspace import forecast
from tests.workspace.inner_link import InnerLink

MB = 1 << 20
NOISE = random.Random(0).randbytes(6 * MB)


async def traffic(bench):
    """The bytes that a sync moves, both ways."""
    before = bench.link.bytes_sent + bench.link.bytes_received
    await bench.copy.sync()
    return bench.link.bytes_sent + bench.link.bytes_received - before


async def test_only_what_the_other_side_lacks_crosses(bench):
    await bench.start()
    here, there = bench.host / "data", bench.box / "data"
    here.write_bytes(NOISE)
    assert await traffic(bench) > len(NOISE)
    for side, edit in (
        (here, lambda data: data + b"more"),
        (here, lambda data: b"first" + data),
        (there, lambda data: data[:MB] + data[MB + 99 :]),
        (there, lambda data: data[3 * MB :] + data[: 3 * MB]),
    ):
        async with bench.cell():
            side.write_bytes(content := edit(side.read_bytes()))
        assert await traffic(bench) < MB and here.read_bytes() == there.read_bytes() == content
    shutil.copy(here, bench.host / "copy")
    assert await traffic(bench) < MB / 10 and (bench.box / "copy").read_bytes() == content

    # Neither side knows where the pieces of this name are.
    here.rename(here := bench.host / "moved")
    (bench.host / "copy").unlink()
    await bench.copy.sync()
    here.write_bytes(b"x" + content)
    assert await traffic(bench) < MB and (bench.box / "moved").read_bytes() == b"x" + content


@pytest.mark.parametrize("has_zstd", [True, False])
async def test_text_crosses_compressed(bench, has_zstd):
    await bench.start()
    assert bench.link.route.compressor
    if not has_zstd:
        bench.link.route.compressor = None
    files = {f"{name}.csv": "".join(f"{row},{name},ok\n" for row in range(9000)) for name in range(30)}
    bench.host.write(files)
    assert await traffic(bench) < sum(map(len, files.values())) / 3 and bench.box.read() == files


async def test_an_interrupt_keeps_what_has_arrived(bench):
    await bench.start()
    data = random.Random(1).randbytes(40 * MB)
    bench.host.write({"a": "whole"})
    (bench.host / "b").write_bytes(data)
    sending = asyncio.ensure_future(bench.copy.before_cell())
    bench.user.progress = lambda _, done, total: done > 0.8 * total and sending.cancel()
    await asyncio.wait([sending])
    bench.user.progress = lambda *_: None
    await bench.until(lambda: bench.box.read() == {"a": "whole"})
    before = bench.link.bytes_sent
    assert (await bench.copy.sync()).sent == ["b"]
    assert bench.link.bytes_sent - before < 22 * MB and (bench.box / "b").read_bytes() == data
    assert not list(bench.machine.glob("**/partial/*"))


async def test_a_long_first_transfer_is_announced_before_it_begins(bench, monkeypatch):
    monkeypatch.setattr(forecast, "_HOME_RATE", 100)
    told = []
    bench.user.progress = lambda *_: told.append(bench.user.notices.copy())
    await bench.start({"data/a": "x" * 30_000, "b": "y" * 6000})
    words = ("36 kB in 2 files", "about 6 min", "data/ (30 kB), b (6.0 kB)", ".fabricignore", "--link")
    assert bench.user.said(*words) == 1 and told[0] == bench.user.notices
    bench.host.write({"data/a": "z" * 30_000})
    await bench.copy.sync()
    assert bench.user.said("takes about") == 1


async def test_what_cells_wrote_goes_to_the_next_machine_whatever_its_size(bench):
    bench.limit(max_workspace_size=1000)
    await bench.start({"a": "1"})
    async with bench.cell() as box:
        box.write({"epoch.pt": "w" * 5000})
    await bench.copy.sync()
    await bench.copy.close()
    bench.new_kernel()
    bench.limit(max_workspace_size=1000)
    await bench.workspace.check_sendable()
    await bench.start()
    assert bench.box.read() == bench.host.read() == {"a": "1", "epoch.pt": "w" * 5000}


async def test_an_offer_tells_a_sandbox_nothing_about_files_that_it_never_had(bench, tmp_path):
    bench.machine, bench.shared = tmp_path, False
    (tmp_path / "box").mkdir()
    bench.link = InnerLink(str(tmp_path / "box"))
    bench.link._session.route = Route(local=False)
    bench.host.write({".fabricignore": "private"})
    (bench.host / "private").write_bytes(NOISE[:MB])
    await bench.open().start()
    guesses = [struct.pack("!16sI", digest_of(piece), len(piece)) for piece in cut([NOISE[:MB]])]
    answers = []

    async def pull(channel, **_):
        await channel.send(frames.pack([OFFER, json.dumps("private").encode(), b"".join(guesses)]))
        answers.append(await channel.receive())
        await channel.send(frames.pack([OFFER, b'"private"', guesses[0] * 1000]))

    bench.link.service.pull = pull
    (tmp_path / "box/private").write_text("mine")
    with pytest.raises(TransferError, match="can't accept"):
        await bench.copy.sync()
    assert answers[-1] == LACKING + b"\1" * len(guesses)
    await bench.copy.close()
    bench.link.client.dismiss()
