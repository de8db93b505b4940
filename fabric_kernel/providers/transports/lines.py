"""The host's end of a command whose stdio is lines of text. `common/wire/lines.py` is the other end."""

from __future__ import annotations

import asyncio
import base64
import os
import re
import zlib
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from fabric_kernel.common.wire import lines
from fabric_kernel.config.target import Target
from fabric_kernel.errors import ProviderError, TransientError
from fabric_kernel.providers.find_python import FIND_PYTHON, NO_PYTHON
from fabric_kernel.providers.sdk import Output, SdkProcess

HELLO = re.compile(re.escape(lines.HELLO) + rb"(?P<key>[0-9a-f]{64}) (?P<folder>[^\r\n]*)\r*\n")


def python_command(program: str, target: Target) -> list[str]:
    """`program` must be one line."""
    checked = f"import sys; sys.version_info < (3, 10) and sys.exit(97); {program}"
    return ["sh", "-c", FIND_PYTHON, "sh", checked, target.python or ""]


def check_for_python(said: bytes, target: Target) -> None:
    if re.search(rf"{NO_PYTHON}\r*(\n|\Z)".encode(), said):
        raise ProviderError(
            f"{target.label} needs Python 3.10 or newer in its image. Choose an image that has it, "
            "or name the interpreter with --python PATH."
        )


def failed_start(said: bytes, target: Target) -> TransientError:
    check_for_python(said, target)
    last_line = said.decode(errors="replace").strip().rpartition("\n")[2][-300:] or "no message"
    return TransientError(f"A process on {target.label} did not start: {last_line}")


class Lines:
    """Send `program` to the sandbox's Python, and pass its greeting to `start`."""

    def __init__(self, serve: Callable[[list[str], str], object], argv: Sequence[str]) -> None:
        self._private = os.urandom(32)
        call = f"{serve.__name__}({list(argv)!a}, {lines.x25519(self._private).hex()!r})"
        source = f"{Path(lines.__file__).read_text(encoding='utf-8')}\n{call}"
        packed = base64.b64encode(zlib.compress(source.encode())).decode()
        self.program = f'import base64, zlib; exec(zlib.decompress(base64.b64decode("{packed}")))'

    def start(
        self,
        hello: re.Match[bytes],
        send: Callable[[bytes], Awaitable[object]],
        receive: Callable[[], Awaitable[bytes]],
        close: Callable[[], Awaitable[object]] | None = None,
    ) -> SdkProcess:
        """`receive` gives the next text, and b"" at its end. `close` is called once, after the hang-up."""
        end = _HostEnd(lines.x25519(self._private, bytes.fromhex(hello["key"].decode())), send, receive)

        async def hang_up() -> None:
            try:
                await end.say([lines.END])
            finally:
                if close:
                    await close()

        return SdkProcess(receive=end.run, send=end.write, hang_up=hang_up)


class _HostEnd:
    def __init__(
        self,
        secret: bytes,
        send: Callable[[bytes], Awaitable[object]],
        receive: Callable[[], Awaitable[bytes]],
    ) -> None:
        self._outgoing = lines.Direction(secret, from_host=True)
        self._incoming = lines.Direction(secret, from_host=False)
        self._send, self._receive = send, receive
        self._turn = asyncio.Lock()
        self._room, self._has_room, self._ended = lines.WINDOW, asyncio.Event(), False

    async def say(self, records: Sequence[bytes]) -> None:
        async with self._turn:
            await self._send(b"".join(map(self._outgoing.seal, records)))

    async def write(self, data: bytes) -> None:
        pieces = [data[at : at + lines.PIECE] for at in range(0, len(data), lines.PIECE)]
        at_once = lines.BATCH // (lines.PIECE * 3 // 2)
        for start in range(0, len(pieces), at_once):
            while self._room <= 0 and not self._ended:
                self._has_room.clear()
                await self._has_room.wait()
            if self._ended:
                raise BrokenPipeError
            batch = pieces[start : start + at_once]
            self._room -= sum(map(len, batch))
            await self.say([lines.DATA + piece for piece in batch])

    async def run(self, output: Output) -> int:
        unfinished, taken = b"", 0
        try:
            while len(unfinished) < lines.BATCH and (text := await self._receive()):
                *whole, unfinished = (unfinished + text).split(b"\n")
                # Other programs may write to a terminal too.
                for record in (self._incoming.open(line) for line in whole if line[:1] == lines.LINE_START):
                    kind, payload = record[:1], record[1:]
                    if kind == lines.END:
                        return int(payload)
                    if kind == lines.TAKEN:
                        self._room += int(payload)
                        self._has_room.set()
                    else:
                        await output.put(payload, stderr=kind == lines.STDERR)
                        taken += len(payload)
                if taken >= lines.WINDOW // 4:
                    await self.say([lines.TAKEN + b"%d" % taken])
                    taken = 0
            raise ConnectionResetError
        finally:
            self._ended = True
            self._has_room.set()
