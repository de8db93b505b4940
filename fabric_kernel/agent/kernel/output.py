"""Carries the kernel's messages to the attached host, in order, and keeps them while there is none."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from fabric_kernel.agent.kernel.spool import Spool
from fabric_kernel.common.wire import frames
from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.common.wire.jupyter import FLOODING

_DISPENSABLE = [f'"{kind}"'.encode() for kind in FLOODING]


class Output:
    def __init__(self, folder: str) -> None:
        self._spool = Spool(folder)
        self._channel: Channel | None = None
        self._waiting = asyncio.Event()
        self._released = asyncio.Event()
        self._dropping = False
        self._prompts: dict[str, bytes] = {}
        """The unanswered `input_request` of each cell. Every host that attaches gets them."""

    def add(self, parts: list[bytes]) -> None:
        message = frames.pack(parts)
        if len(message) > frames.MAX_MESSAGE:
            limit = frames.MAX_MESSAGE >> 20
            self.event(notice=f"An output of over {limit} MiB was left out. Write it to a file instead.")
            if parts[0] == b"iopub" and b'"error"' not in parts[1]:
                return
            message = frames.pack([*parts[:3], b"{}", _short_error(parts[4])])  # A request awaits it.
        elif parts[0] == b"stdin":
            self._prompts[json.loads(parts[2]).get("msg_id")] = message
        kept = self._add(message, essential=not any(kind in parts[1] for kind in _DISPENSABLE))
        if not kept and not self._dropping:
            self.event(notice="Some output was left out here: the sandbox had no room to hold it for you.")
        self._dropping = not kept or (self._dropping and bool(self._spool))

    def event(self, **what: Any) -> None:
        """Tell the host something of Fabric's own, in its place among the output."""
        self._add(frames.pack([b"event", json.dumps(what).encode()]), essential=True)

    def withdraw_prompt(self, cell: str | None = None) -> None:
        """That cell's, else the oldest, which the kernel gives any answer to."""
        if prompt := self._prompts.pop(cell or next(iter(self._prompts), ""), None):
            self._spool.discard(prompt)

    def skip_backlog(self) -> None:
        """After an interrupt, nobody wants to wait for the rest of a flood."""
        if dropped := self._spool.drop_spilled():
            self.event(notice=f"{dropped / 1e6:.0f} MB of output that had not been sent yet was skipped.")

    async def serve(self, channel: Channel) -> None:
        if self._channel:
            self._take_back(self._channel)
        self.release()
        for prompt in self._prompts.values():
            self._spool.discard(prompt)
            self._add(prompt, essential=True)
        self._channel, self._released = channel, asyncio.Event()
        jobs = (self._pump(channel), channel.receive(), self._released.wait())
        tasks = [asyncio.ensure_future(job) for job in jobs]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            if self._channel is channel:
                self._take_back(channel)
            raise
        finally:
            if self._channel is channel:
                self._channel = None
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def release(self) -> None:
        if self._channel and not self._channel.connected:
            self._take_back(self._channel)
        self._channel = None
        self._released.set()

    def _take_back(self, channel: Channel) -> None:
        """What a vanished host never confirmed goes to the next."""
        self._spool.put_back(channel.undelivered())
        self._channel = None

    def _add(self, message: bytes, *, essential: bool) -> bool:
        if self._channel and not self._spool and not self._channel.congested:
            self._channel.send_nowait(message)
            return True
        self._waiting.set()
        return self._spool.append(message, essential=essential)

    async def _pump(self, channel: Channel) -> None:
        while True:
            await channel.drain()
            if self._channel is not channel:
                return
            if self._spool:
                channel.send_nowait(self._spool.pop())
            else:
                self._waiting.clear()
                await self._waiting.wait()


def _short_error(content: bytes) -> bytes:
    """Stands in for the content of a reply or an error that is too large to send."""
    whole = json.loads(bytes(content))
    name, text = str(whole.get("ename", "OutputTooLarge"))[:200], str(whole.get("evalue", ""))[:1000]
    error = {"ename": name, "evalue": f"{text}...", "traceback": [f"{name}: {text}..."]}
    return json.dumps({"status": "error", **error}).encode()
