import asyncio
import types

import pytest

from fabric_kernel.common.chunks.records import Inlet, Outlet, Record
from fabric_kernel.common.chunks.route import Route
from fabric_kernel.common.wire import session as session_module
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.session import Session

BLOCK = b"".join(b"%d,some words\n" % pow(number, 3, 10**9 + 7) for number in range(45_000))


@pytest.mark.parametrize(("rate", "is_coded"), [(5e6, True), (1e9, False)])
async def test_only_a_link_that_proves_fast_gets_data_uncoded(monkeypatch, rate, is_coded):
    """The link's clock moves only as it carries bytes, so a busy machine changes nothing."""
    now, opened, received = [1.0], [], []
    clock = types.SimpleNamespace(monotonic=lambda: now[0])
    monkeypatch.setattr(session_module, "time", clock)
    monkeypatch.setattr("fabric_kernel.common.chunks.records.time", clock)
    host, agent = Session(), Session(lambda channel, _: opened.append(channel))
    host.route = Route(local=False)

    def carry(source, sink):
        while data := source.take(1 << 20):
            now[0] += len(data) / rate
            sink.feed(data)

    host.wake = lambda: asyncio.get_running_loop().call_soon(carry, host, agent)
    agent.wake = lambda: asyncio.get_running_loop().call_soon(carry, agent, host)
    channel, outlet = host.open("take", Channel), Outlet(host.route)
    carry(host, agent)

    async def send():
        await outlet.send(channel, (Record({}, BLOCK) for _ in range(40)))
        channel.finish()

    async def receive():
        inlet = Inlet(lambda name, wanted: [])
        async for message in opened[0]:
            await inlet.take(opened[0], message, received.extend)

    await asyncio.gather(send(), receive())
    assert [record.data == BLOCK for record in received] == [True] * 40
    assert ((now[0] - 1) * rate < 16 * len(BLOCK)) == is_coded
