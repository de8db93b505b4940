import os
import signal
import socket

from fabric_kernel.config.target import Target
from fabric_kernel.testing.machines import new_request, open_provider


async def test_descriptors_stay_open_until_the_keeper_has_them(folder, monkeypatch):
    sent, send = [], socket.send_fds

    def send_fds(connection, buffers, descriptors):
        sent.extend((each, os.fstat(each)) for each in descriptors)
        return send(connection, buffers, descriptors)

    monkeypatch.setattr(socket, "send_fds", send_fds)
    provider = open_provider(Target("subprocess"), folder)
    machine = await provider.create(new_request())
    try:
        os.kill(keeper := provider._keeper(machine.id), signal.SIGSTOP)
        process = await provider.spawn(machine, ["sh", "-c", "exit 3"])
        assert [os.path.samestat(os.fstat(each), status) for each, status in sent] == [True] * 3
        os.kill(keeper, signal.SIGCONT)
        assert await process.wait() == 3
        assert await process.read() == b""  # So they have been closed.
        await process.close()
    finally:
        await provider.destroy(machine)
