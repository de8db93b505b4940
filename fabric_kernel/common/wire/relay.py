"""The sandbox's end of a relayed connection, and the records that both ends of one use.

The relay runs a command, and stands between its stdio and the service's. Large pieces of either stream
cross as numbered files, through the service's file calls. Small ones stay on stdio, and those on stdout are
encrypted, because services keep stdout in a log. The host sends this file's text: it imports no other.
"""

from __future__ import annotations

import binascii
import hashlib
import os
import select
import shutil
import struct
import subprocess
import sys
import tempfile
import threading

KEY_SIZE = 32
"""Stdin begins with a key of this many bytes. Records follow, each a `HEADER` and its payload."""
HEADER = struct.Struct("!cI")
"""A record's kind, and the length of its payload."""
LINE_START = b"~"
"""On stdout a record is a line: this, then its kind and payload, encrypted and in base64."""

DATA, FILE, FOLDER, RECEIPT = b"d", b"f", b"w", b"r"
"""Bytes of the stream; word that its next bytes are in the next file; where the files are; see `COUNTS`."""
COUNTS = struct.Struct("!II")
"""A receipt: how many files the host has fetched, and how large it wants the next. Zero asks for no files."""

SMALLEST_FILE = 128 << 10
"""Less than this is quicker on stdio than in a call of its own."""
LARGEST_FILE = 4 << 20

_LINE = 48 << 10
_FILES_AHEAD = 3
_LINGER_SECONDS = 0.02
_LAST_FETCH_SECONDS = 30.0


def cipher(key: bytes, number: int, data: bytes) -> bytes:
    """Encrypt or decrypt the line with this number, with SHAKE-256 as the key stream. A key is used once."""
    stream = hashlib.shake_256(key + number.to_bytes(8, "big")).digest(len(data))
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


class _Relay:
    def __init__(self, argv: list[str], folder: str) -> None:
        self._folder = folder
        self._key = sys.stdin.buffer.read(KEY_SIZE)
        self._child = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._lines = self._offered = self._fetched = self._file_size = 0
        self._receipt = threading.Condition()

    def run(self) -> int:
        self._say(FOLDER + os.fsencode(self._folder))
        threading.Thread(target=self._pass_input, daemon=True).start()
        self._pass_output()
        self._await_fetches(self._offered, _LAST_FETCH_SECONDS)
        return self._child.wait()

    def _pass_input(self) -> None:
        source, command, uploads = sys.stdin.buffer, self._child.stdin, 0
        assert command
        try:
            while len(header := source.read(HEADER.size)) == HEADER.size:
                kind, length = HEADER.unpack(header)
                payload = source.read(length)
                if kind == RECEIPT:
                    self._take_receipt(*COUNTS.unpack(payload))
                    continue
                if kind == FILE:
                    path, uploads = os.path.join(self._folder, f"up-{uploads}"), uploads + 1
                    with open(path, "rb") as file:
                        payload = file.read()
                    os.unlink(path)
                command.write(payload)
                command.flush()
        except BrokenPipeError:
            return  # The command has ended, and `run` still passes on its output and exit code.
        except Exception as error:
            print(f"Fabric's relay failed: {error}", file=sys.stderr, flush=True)
        _leave(self._folder, 1)

    def _take_receipt(self, fetched: int, file_size: int) -> None:
        for number in range(self._fetched, fetched):
            os.unlink(os.path.join(self._folder, f"down-{number}"))
        with self._receipt:
            self._fetched, self._file_size = fetched, file_size
            self._receipt.notify()

    def _await_fetches(self, count: int, seconds: float) -> bool:
        with self._receipt:
            return self._receipt.wait_for(lambda: self._fetched >= count, seconds)

    def _pass_output(self) -> None:
        while data := self._gather():
            if len(data) < SMALLEST_FILE or not self._offer_file(data):
                for start in range(0, len(data), _LINE):
                    self._say(DATA + data[start : start + _LINE])
            # Unread output stays with the agent, where an urgent message can still overtake it.
            while not self._await_fetches(self._offered - _FILES_AHEAD + 1, _LAST_FETCH_SECONDS):
                if self._child.poll() is not None:
                    return  # A new connection has replaced this one.

    def _gather(self) -> bytes:
        """The command's next output. A short message returns at once; a flood fills one file."""
        assert self._child.stdout
        output, limit = self._child.stdout.fileno(), self._file_size or SMALLEST_FILE
        data = bytearray(os.read(output, limit))
        while _LINE <= len(data) < limit and select.select([output], [], [], _LINGER_SECONDS)[0]:
            if not (more := os.read(output, limit - len(data))):
                break
            data += more
        return bytes(data)

    def _offer_file(self, data: bytes) -> bool:
        if not self._file_size:
            return False
        path = os.path.join(self._folder, f"down-{self._offered}")
        try:
            with open(path, "wb") as file:
                file.write(data)
        except OSError:
            return False  # A full disk is when the user most needs the files to come home.
        self._offered += 1
        self._say(FILE)
        return True

    def _say(self, record: bytes) -> None:
        sys.stdout.buffer.write(LINE_START + binascii.b2a_base64(cipher(self._key, self._lines, record)))
        sys.stdout.buffer.flush()
        self._lines += 1


def _leave(folder: str, code: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(code)  # An ordinary exit would wait for the thread that holds stdin.


def main(argv: list[str]) -> None:
    try:
        folder = tempfile.mkdtemp(prefix=".fabric-relay-", dir=os.path.expanduser("~"))
    except OSError:
        # With a full or read-only disk every file fails, and its bytes go through stdio instead.
        folder = os.path.join(os.devnull, "none")
    code = 1
    try:
        code = _Relay(argv, folder).run()
    except OSError as error:
        print(f"Fabric's relay failed: {error}", file=sys.stderr, flush=True)
    finally:
        _leave(folder, code)
