"""A real kernel behind a real agent, with a carrier."""

import contextlib
import json
import uuid

from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.common.wire import frames
from fabric_kernel.reporter import Reporter
from fabric_kernel.snapshots import StateCarrier
from tests.support.agents import linked_agent


class Kernel:
    def __init__(self, link, channel, carrier, private):
        self.link, self.carrier, self.private, self._channel = link, carrier, private, channel

    async def run(self, code):
        """Run a cell, and fail unless it succeeds."""
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": "execute_request",
            "session": "test",
            "version": "5.3",
        }
        parts = [json.dumps(part).encode() for part in (header, {}, {}, {"code": code, "silent": False})]
        await self._channel.send(frames.pack([b"shell", *parts]))
        async for message in self._channel:
            parts = frames.unpack(message)
            if parts[0] == b"shell":
                reply = json.loads(parts[4])
                assert reply["status"] == "ok", reply
                return

    def packs(self):
        return sorted((self.private / "chunks").glob("*.pack"))


@contextlib.asynccontextmanager
async def kernel(folder, store, *, local):
    (folder / "workspace").mkdir(parents=True, exist_ok=True)
    others = set(folder.glob("sandboxes/*"))
    async with linked_agent(folder, shared=folder / "workspace" if local else None) as link:
        private = folder / "private" if local else (set(folder.glob("sandboxes/*")) - others).pop()
        await link.call(kernel_requests.start)
        with link.channel(kernel_requests.attach) as channel:
            yield Kernel(
                link, channel, StateCarrier(link, store, private if local else None, Reporter()), private
            )
