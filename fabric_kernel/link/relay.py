"""The host's end of a relayed connection, whose bulk data crosses in a service's file calls.

`common/wire/relay.py` is the other end, and describes the records.
"""

from __future__ import annotations

import asyncio
import binascii
import os
import time
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.common.wire import relay
from fabric_kernel.common.wire.frames import ProtocolError
from fabric_kernel.config.log import log
from fabric_kernel.errors import FabricError
from fabric_kernel.providers import Machine, Process, Provider
from fabric_kernel.providers.file_calls import FileCalls
from fabric_kernel.providers.find_python import FIND_PYTHON
from fabric_kernel.providers.sdk import Output, SdkProcess

_FIRST_FILE = 256 << 10
_SECONDS_PER_FILE = 1.5
"""Heartbeats and interrupts wait behind a file, so its size follows the line's speed."""
_MAX_LINE = 1 << 20
_MAX_FAILED_DOWNLOADS = 3


async def spawn_relayed(provider: Provider, machine: Machine, argv: Sequence[str], python: str) -> Process:
    """Like `provider.spawn`, for a provider with `FileCalls`. The process's stdout may hold any bytes."""
    assert isinstance(provider, FileCalls)
    source = f"{Path(relay.__file__).read_text(encoding='utf-8')}\nmain({list(argv)!a})"
    program = f"import sys\nif sys.version_info < (3, 10): sys.exit(97)\nexec({source!a})"
    process = await provider.spawn(machine, ["sh", "-c", FIND_PYTHON, "sh", program, python])
    return RelayedProcess(_HostEnd(process, provider, machine), process)


class RelayedProcess(SdkProcess):
    def __init__(self, end: _HostEnd, relay_process: Process) -> None:
        super().__init__(receive=end.run, send=end.send, hang_up=relay_process.close)
        self._host_end = end

    @property
    def bytes_outside_log(self) -> int:
        return self._host_end.bytes_fetched


def _next_size(size: int, moved: int, seconds: float) -> int:
    """The size for the next file, after one of `moved` bytes took that long."""
    wanted = int(moved / max(seconds, 0.001) * _SECONDS_PER_FILE)
    return max(_FIRST_FILE, min(wanted, 2 * size, relay.LARGEST_FILE))


class _HostEnd:
    def __init__(self, process: Process, files: FileCalls, machine: Machine) -> None:
        self._process, self._files, self._machine = process, files, machine
        self._key = os.urandom(relay.KEY_SIZE)
        self.bytes_fetched = 0
        self._folder = ""
        self._lines = self._uploaded = self._fetched = 0
        self._upload_size = _FIRST_FILE
        self._download_size = _FIRST_FILE if files.failed_downloads < _MAX_FAILED_DOWNLOADS else 0
        self._unsent = bytearray()
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._ended = False

    async def send(self, data: bytes) -> None:
        while len(self._unsent) >= self._upload_size and not self._ended:
            self._has_room.clear()
            await self._has_room.wait()
        self._unsent += data
        self._has_news.set()

    async def run(self, output: Output) -> int:
        try:
            async with asyncio.TaskGroup() as group:
                sending = group.create_task(self._pass_input())
                group.create_task(self._pass_stderr(output))
                await self._pass_output(output)
                sending.cancel()
            return await self._process.wait()
        except Exception as fault:
            log.debug("The relay to sandbox %s ended: %r", self._machine.id, fault)
            raise
        finally:
            self._ended = True
            self._has_room.set()

    async def _pass_input(self) -> None:
        message, receipt = self._key, b""
        while True:
            self._has_news.clear()
            if self._unsent:
                message += await self._next_record()
            if receipt != (receipt := relay.COUNTS.pack(self._fetched, self._download_size)):
                message += _record(relay.RECEIPT, receipt)
            if message:
                try:
                    await self._process.write(message)
                except FabricError:
                    return  # The output ends too, once it has said why.
            message = b""
            if not self._unsent:
                await self._has_news.wait()

    async def _next_record(self) -> bytes:
        data = bytes(self._unsent[: self._upload_size])
        del self._unsent[: len(data)]
        self._has_room.set()
        if len(data) >= relay.SMALLEST_FILE and self._folder:
            began = time.monotonic()
            try:
                await self._files.write_file(self._machine, f"{self._folder}/up-{self._uploaded}", data)
            except FabricError as error:
                log.debug("An upload to sandbox %s goes through stdin: %s", self._machine.id, error)
            else:
                self._uploaded += 1
                self._upload_size = _next_size(self._upload_size, len(data), time.monotonic() - began)
                return _record(relay.FILE, b"")
        return _record(relay.DATA, data)

    async def _pass_stderr(self, output: Output) -> None:
        while data := await self._process.read_stderr():
            await output.stderr.put(data)

    async def _pass_output(self, output: Output) -> None:
        unfinished = b""
        while data := await self._process.read():
            *lines, unfinished = (unfinished + data).split(b"\n")
            if len(unfinished) > _MAX_LINE:
                raise ProtocolError("a line without an end")
            for line in lines:
                if line.startswith(relay.LINE_START):  # An image's own start-up code may print too.
                    await self._take(binascii.a2b_base64(line[1:]), output)

    async def _take(self, encrypted: bytes, output: Output) -> None:
        record = relay.cipher(self._key, self._lines, encrypted)
        self._lines += 1
        kind, payload = record[:1], record[1:]
        if kind == relay.FOLDER:
            self._folder = payload.decode()
        else:
            await output.stdout.put(await self._fetch() if kind == relay.FILE else payload)

    async def _fetch(self) -> bytes:
        began, path = time.monotonic(), f"{self._folder}/down-{self._fetched}"
        try:
            data = await self._files.read_file(self._machine, path, relay.LARGEST_FILE)
        except FabricError:
            self._files.failed_downloads += 1
            raise
        if len(data) > relay.LARGEST_FILE:
            raise ProtocolError("an oversized file")
        self._files.failed_downloads = 0
        self._fetched += 1
        self.bytes_fetched += len(data)
        self._download_size = _next_size(self._download_size, len(data), time.monotonic() - began)
        self._has_news.set()
        return data


def _record(kind: bytes, payload: bytes) -> bytes:
    return relay.HEADER.pack(kind, len(payload)) + payload
