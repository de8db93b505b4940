"""The two ways in which the less capable services run something: in a terminal, or once without stdin."""

import asyncio
import contextlib
import os
from subprocess import DEVNULL, PIPE

from aiohttp import WSMsgType, web

from tests.support.standins.http import drop_connection
from tests.support.standins.service import Job, Refusal

MOST_OUTPUT = 100_000


def _place(box):
    return {"env": box.machine.env, "cwd": box.machine.home, "start_new_session": True}


async def start_once(box, argv):
    """The service keeps the command's text in `box.commands`, as an audit log would."""
    if box.state != "running":
        raise Refusal(409, f"The sandbox is {box.state}")
    vars(box).setdefault("commands", []).append(" ".join(argv))
    child = await asyncio.create_subprocess_exec(
        *box.wrapper, *argv, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, **_place(box)
    )
    job = box.jobs[f"job{len(box.jobs)}"] = Job(child, keeps_log=True)
    job.id = f"job{len(box.jobs) - 1}"
    return job


def text_of(job, channel):
    """Cut short and trimmed, and never bytes."""
    printed = b"".join(data for name, data in job.log if name == channel)
    return printed[:MOST_OUTPUT].decode(errors="replace").strip()


class Terminal:
    """A shell on a real pseudo-terminal, with its echo, prompt and line editing."""

    @classmethod
    async def start(cls, box, shell):
        self = cls()
        self._master, slave = os.openpty()
        os.set_blocking(self._master, False)
        place = _place(box) | {"start_new_session": False}
        self._child = await asyncio.create_subprocess_exec(
            "setsid", "--ctty", *box.wrapper, shell, stdin=slave, stdout=slave, stderr=slave, **place
        )
        os.close(slave)
        self.printed = bytearray()
        box.jobs[f"terminal{len(box.jobs)}"] = self
        return self

    async def wait(self):
        await self._child.wait()
        self.hang_up()

    def hang_up(self):
        master, self._master = self._master, None
        if master is not None:
            asyncio.get_running_loop().remove_reader(master)
            asyncio.get_running_loop().remove_writer(master)
            os.close(master)

    async def _when_ready(self, kind, call):
        loop = asyncio.get_running_loop()
        while self._master is not None:
            try:
                return call(self._master)
            except BlockingIOError:
                ready = asyncio.Event()
                getattr(loop, f"add_{kind}")(self._master, ready.set)
                try:
                    await ready.wait()
                finally:
                    if self._master is not None:
                        getattr(loop, f"remove_{kind}")(self._master)
        raise OSError("hung up")

    async def serve(self, request, box, socket: web.WebSocketResponse, *, binary):
        async def pass_output():
            with contextlib.suppress(OSError):
                while data := await self._when_ready("reader", lambda master: os.read(master, 1 << 16)):
                    self.printed += data
                    await (
                        socket.send_bytes(data) if binary else socket.send_str(data.decode(errors="replace"))
                    )
            if not binary:  # Cloudflare's socket stays open after the shell's end.
                await socket.close()

        passing = asyncio.ensure_future(pass_output())
        try:
            with box.stream(lambda: drop_connection(request)), contextlib.suppress(OSError):
                async for message in socket:
                    assert message.type == (WSMsgType.BINARY if binary else WSMsgType.TEXT)
                    typed = memoryview(message.data if binary else message.data.encode())
                    self.printed += typed
                    while typed:
                        typed = typed[
                            await self._when_ready("writer", lambda fd, rest=typed: os.write(fd, rest)) :
                        ]
        finally:
            passing.cancel()
        return socket
