"""The agent's end of one connection: moves bytes between a session and two file descriptors."""

from __future__ import annotations

import asyncio
import binascii
import socket
import sys
import time

from fabric_kernel.agent import descriptors
from fabric_kernel.common.wire.frames import ProtocolError
from fabric_kernel.common.wire.session import Session

_PIECE = 1 << 20
# A whole number of base64 groups. Services that pass text often cut very long lines.
_LINE = 48 << 10


class Connection:
    def __init__(
        self, session: Session, carrier: socket.socket, stdin: int, stdout: int, greeting: bytes, text: bool
    ) -> None:
        """`carrier` leads to the process that owns the descriptors; when either goes, so does the other."""
        self.heard = time.monotonic()
        self.open = session.connected = True
        self._session, self._carrier, self._stdin, self._stdout = session, carrier, stdin, stdout
        self._text = text
        self._unwritten = memoryview(greeting)
        self._flushing = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(stdin, self._read)
        if sys.platform != "win32":  # There the descriptors are the carrier itself.
            self._loop.add_reader(carrier, self.close)
        session.wake = self._wake
        self._wake()

    def close(self) -> None:
        if not self.open:
            return
        self.open = self._session.connected = False
        self._loop.remove_reader(self._stdin)
        self._loop.remove_reader(self._carrier)
        self._loop.remove_writer(self._stdout)
        descriptors.close(self._stdin)
        descriptors.close(self._stdout)
        self._carrier.close()

    def _read(self) -> None:
        try:
            data = descriptors.read(self._stdin, _PIECE)
            self._session.feed(data)
        except BlockingIOError:
            return
        except (OSError, ProtocolError):
            data = b""
        if data:
            self.heard = time.monotonic()
        else:
            self.close()

    def _wake(self) -> None:
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush)

    def _flush(self, waited: bool = False) -> None:
        if not self.open:
            return
        data = self._unwritten or memoryview(self._encode(self._session.take(_PIECE)))
        try:
            self._unwritten = data[descriptors.write(self._stdout, data) if data else 0 :]
        except BlockingIOError:
            self._unwritten = data
        except OSError:
            self.close()
            return
        if data and not self._unwritten:
            self._unwritten = memoryview(self._encode(self._session.take(_PIECE)))
        self._flushing = bool(self._unwritten)
        if self._flushing and not waited:
            self._loop.add_writer(self._stdout, self._flush, True)
        elif waited and not self._flushing:
            self._loop.remove_writer(self._stdout)

    def _encode(self, data: bytes) -> bytes:
        if not self._text:
            return data
        return b"".join(binascii.b2a_base64(data[at : at + _LINE]) for at in range(0, len(data), _LINE))
