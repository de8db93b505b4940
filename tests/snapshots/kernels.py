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

    async def run(self, code, step=None):
        """Run a cell, fail unless it succeeds, and return the text that was printed meanwhile."""
        header = {
            "msg_id": uuid.uuid4().hex,
            "msg_type": "execute_request",
            "session": "test",
            "version": "5.3",
        }
        metadata, content = {"fabric": {"step": step}}, {"code": code, "silent": False}
        parts = [json.dumps(part).encode() for part in (header, {}, metadata, content)]
        await self._channel.send(frames.pack([b"shell", *parts]))
        printed, awaited = "", {"execute_reply", "status"}
        while awaited:
            parts = frames.unpack(await self._channel.receive())
            if parts[0] != b"event":
                kind, content = json.loads(parts[1])["msg_type"], json.loads(parts[4])
                assert kind != "execute_reply" or content["status"] == "ok", content
                printed += content.get("text", "")
                awaited.discard(kind)
        return printed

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
