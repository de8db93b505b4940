"""Tells one host what changes in the sandbox's workspace, once each file has come to rest."""

from __future__ import annotations

import asyncio
import contextlib
import time

from fabric_kernel.common.files.rules import NOTEBOOK, SECRET, Rules
from fabric_kernel.common.files.stamps import Stamp
from fabric_kernel.common.files.threads import in_thread
from fabric_kernel.common.files.tracker import Tracker
from fabric_kernel.common.wire.channel import Channel

_GATHER = 0.05
_REST, _LONGEST_REST = 0.25, 60.0
# A small file that never rests, such as a log, is still reported this often.
_LOG_INTERVAL, _LOG_SIZE = 10.0, 1 << 20
_PAGE = 2000


class Watch:
    """The host sends `{"scan": N}` to hear of everything now, and `{}` when a cell has ended."""

    def __init__(self, root: str, rules: Rules, channel: Channel) -> None:
        self._rules = rules
        self.lock = asyncio.Lock()
        """Held while a host's files are written: looking would slow that, and report them back to it."""
        self._tracker = Tracker(root, self._include, on_host=False)
        self._channel = channel
        self._wake = asyncio.Event()
        self._scan: int | None = None
        self._cell_ended = False
        self._restless: dict[str, tuple[Stamp | None, float, float]] = {}
        self._rests: dict[str, float] = {}
        self._said_busy = False

    async def run(self) -> None:
        listening = asyncio.ensure_future(self._listen())
        try:
            cost = 0.0
            while True:
                await self._wait(cost)
                started = time.monotonic()
                await self._look()
                cost = time.monotonic() - started
        finally:
            listening.cancel()
            self._tracker.close()

    def already_known(self, stamps: dict[str, Stamp]) -> None:
        """The host has written these itself."""
        self._tracker.known.update(stamps)
        for path in stamps:
            self._restless.pop(path, None)

    def _include(self, path: str, is_folder: bool) -> bool:
        # The host will not take a new notebook or secret, but it tells the user so.
        named = not is_folder and self._rules.why_not_sent(path) in (NOTEBOOK, SECRET)
        return named or self._rules.returns(path, is_folder)

    async def _listen(self) -> None:
        while (request := await self._channel.receive_json()) is not None:
            self._scan = request.get("scan", self._scan)
            self._cell_ended = True
            self._wake.set()

    async def _wait(self, cost: float) -> None:
        """Until there is reason to look, and long enough that looking takes little of the machine's time."""
        loop, descriptor = asyncio.get_running_loop(), self._tracker.descriptor
        if descriptor is None:
            await self._sleep(max(1.0, 20 * cost))
            return
        if not self._restless and not self._cell_ended:
            loop.add_reader(descriptor, self._wake.set)
            try:
                await self._sleep(None)
            finally:
                loop.remove_reader(descriptor)
        await self._sleep(min(max(_GATHER, 4 * cost), 2.0) if not self._restless else max(_REST, 4 * cost))

    async def _sleep(self, seconds: float | None) -> None:
        self._wake.clear()
        if not self._cell_ended:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), seconds)

    async def _look(self) -> None:
        scan, everything = self._scan, self._cell_ended
        self._scan, self._cell_ended = None, False
        async with self.lock:
            self._rules.forget_folders()
            if scan is not None:
                self._tracker.touch()
            changes = await in_thread(self._tracker.changes)
        now = time.monotonic()
        for path, (_, stamp) in changes.items():
            self._restless[path] = stamp, now, self._restless[path][2] if path in self._restless else now
        ready = [path for path in self._restless if everything or self._has_rested(path, now)]
        if everything:
            self._rests, self._said_busy = {}, False
        else:
            # A slow writer pauses often. Each false alarm doubles the rest that its file must take.
            self._rests.update({path: min(2 * self._rests.get(path, _REST), _LONGEST_REST) for path in ready})
        stamps = [(path, self._restless.pop(path)[0]) for path in ready]
        # A folder may have turned out to be a virtual environment while its first files were resting.
        report = [(path, s) for path, s in stamps if s is None or self._include(path, s.is_folder)]
        for at in range(0, len(report), _PAGE):
            await self._channel.send_json({"changes": report[at : at + _PAGE]})
        if scan is not None:
            await self._channel.send_json({"scanned": scan})
        if (self._restless or self._tracker.descriptor is None) and not self._said_busy:
            self._said_busy = True
            await self._channel.send_json({"busy": True})

    def _has_rested(self, path: str, now: float) -> bool:
        stamp, last_change, first_change = self._restless[path]
        is_log = stamp is not None and stamp.size < _LOG_SIZE and now - first_change > _LOG_INTERVAL
        return is_log or now - last_change >= self._rests.get(path, _REST)
