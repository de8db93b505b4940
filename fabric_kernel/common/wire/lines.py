"""A command's stdio as lines of text, for services that offer only a terminal or one-shot commands.

This is the sandbox's end, and the format that both ends use. The host sends this file's text, so it imports
no other. Lines are encrypted, because such services record what is typed and printed.
"""

from __future__ import annotations

import binascii
import contextlib
import hashlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from typing import IO, NoReturn

LINE_START = b"~"
HELLO = b"fabric-lines "
"""Starts the sandbox's first line. Its public key follows in hexadecimal, then the folder of its pipes."""
DATA, STDERR, TAKEN, END = b"d", b"e", b"t", b"x"
"""Stdin or stdout; stderr; how many more bytes the receiver has passed on; a hang-up or the exit code."""
PIECE = 12 << 10
WINDOW = 1 << 20
"""The bytes that may be under way in each direction. A terminal that is flooded may drop some."""
BATCH = 64 << 10
"""The most text in one command, and in one command's output."""

_TAG_SIZE = 8
_HOLD_SECONDS = 5
_PATIENCE_SECONDS = 120
"""How long to wait for a host that may have gone without a word."""


class Direction:
    """One direction's lines. Each is tied to its number, so one that is lost or changed is noticed."""

    def __init__(self, secret: bytes, *, from_host: bool) -> None:
        self._key, self._count = secret + bytes([from_host]), 0

    def seal(self, record: bytes) -> bytes:
        tag, stream = self._next(len(record))
        body = _xor(record, stream)
        return LINE_START + binascii.b2a_base64(tag(body) + body)

    def open(self, line: bytes) -> bytes:
        """Raises `ValueError` unless this is the next line, whole."""
        sealed = binascii.a2b_base64(line[1:])
        body = sealed[_TAG_SIZE:]
        tag, stream = self._next(len(body))
        if tag(body) != sealed[:_TAG_SIZE]:
            raise ValueError("a line was lost or damaged")
        return _xor(body, stream)

    def _next(self, size: int) -> tuple[Callable[[bytes], bytes], bytes]:
        stream = hashlib.shake_256(self._key + self._count.to_bytes(8, "big")).digest(32 + size)
        self._count += 1
        return lambda body: hashlib.blake2b(body, key=stream[:32], digest_size=_TAG_SIZE).digest(), stream[
            32:
        ]


def _xor(data: bytes, stream: bytes) -> bytes:
    return (int.from_bytes(data, "big") ^ int.from_bytes(stream, "big")).to_bytes(len(data), "big")


def x25519(private: bytes, public: bytes = b"\x09") -> bytes:
    """The key exchange of RFC 7748, which the standard library lacks. By default, `private`'s public key."""
    prime, base = 2**255 - 19, int.from_bytes(public, "little")
    scalar = int.from_bytes(private, "little") & (2**254 - 8) | 2**254
    points = [(1, 0), (base, 1)]
    for position in reversed(range(255)):
        bit = scalar >> position & 1
        (x, z), (other_x, other_z) = points[bit], points[1 - bit]
        plus, minus = (x + z) ** 2, (x - z) ** 2
        points[bit] = plus * minus % prime, (plus - minus) * (plus + 121665 * (plus - minus)) % prime
        added = (x * other_x - z * other_z) ** 2, base * (x * other_z - z * other_x) ** 2
        points[1 - bit] = added[0] % prime, added[1] % prime
    x, z = points[0]
    return (x * pow(z, prime - 2, prime) % prime).to_bytes(32, "little")


class _Command:
    """Runs the command. Its output appears on `lines`, and `leave` is called once the host has gone."""

    def __init__(
        self, argv: list[str], secret: bytes, source: Iterable[bytes], leave: Callable[[], object]
    ) -> None:
        self.lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._leave = leave
        self._outgoing, self._incoming = Direction(secret, from_host=False), Direction(secret, from_host=True)
        self._input: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._room, self._turn = WINDOW, threading.Condition()
        pipe = subprocess.PIPE
        # Through `sh`, a missing program is an exit code and a message, as on any other provider.
        self._child = subprocess.Popen(
            ["sh", "-c", 'exec "$@"', "sh", *argv],
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        for work in (lambda: self._read(source), self._feed, self._report):
            threading.Thread(target=work, daemon=True).start()

    def _say(self, record: bytes) -> None:
        with self._turn:
            self.lines.put(self._outgoing.seal(record))

    def _read(self, source: Iterable[bytes]) -> None:
        try:
            for record in (self._incoming.open(line) for line in source if line.startswith(LINE_START)):
                if record[:1] == END:
                    break
                if record[:1] == DATA:
                    self._input.put(record[1:])
                    continue
                with self._turn:
                    self._room += int(record[1:])
                    self._turn.notify_all()
        except (OSError, ValueError) as error:
            self._say(STDERR + f"The way in broke: {error}".encode())
            self._end(1)
        else:
            self._input.put(None)

    def _feed(self) -> None:
        assert self._child.stdin
        taken = 0
        while data := self._input.get():
            with contextlib.suppress(BrokenPipeError):  # Its exit code tells the rest.
                self._child.stdin.write(data)
                self._child.stdin.flush()
            if (taken := taken + len(data)) >= WINDOW // 4:
                self._say(TAKEN + b"%d" % taken)
                taken = 0
        self._leave()

    def _report(self) -> None:
        errors = threading.Thread(target=self._copy, args=(self._child.stderr, STDERR), daemon=True)
        errors.start()
        self._copy(self._child.stdout, DATA)
        errors.join()
        code = self._child.wait()
        self._end(code if code >= 0 else 128 - code)

    def _end(self, code: int) -> None:
        self._say(END + b"%d" % code)
        # Not at once: a terminal that closes may drop what it has not passed on yet.
        threading.Timer(_PATIENCE_SECONDS, self._leave).start()

    def _copy(self, stream: IO[bytes] | None, kind: bytes) -> None:
        assert stream
        while data := os.read(stream.fileno(), PIECE):
            with self._turn:
                if not self._turn.wait_for(lambda: self._room > 0, _PATIENCE_SECONDS):
                    self._leave()
                self._room -= len(data)
                self._say(kind + data)


def _greet(host_key: str, folder: str = "") -> bytes:
    """Returns the secret that both ends then share."""
    private = os.urandom(32)
    os.write(1, b"\n%s%s %s\n" % (HELLO, x25519(private).hex().encode(), os.fsencode(folder)))
    return x25519(private, bytes.fromhex(host_key))


def serve_terminal(argv: list[str], host_key: str) -> NoReturn:
    """The lines are this process's stdin and stdout."""
    # An ordinary exit would wait for the thread that holds stdin.
    command = _Command(argv, _greet(host_key), sys.stdin.buffer, lambda: os._exit(0))
    try:
        while True:
            sys.stdout.buffer.write(command.lines.get())
            sys.stdout.buffer.flush()
    finally:
        os._exit(0)


def serve_pipes(argv: list[str], host_key: str) -> NoReturn:
    """Go into the background. Later commands write lines to the named pipe `in`, and read them from `out`."""
    # In memory, so that files can still come home from a full disk.
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    folder = tempfile.mkdtemp(prefix="fabric-lines-", dir=os.environ.get("TMPDIR") or in_memory)
    for name in ("in", "out"):
        os.mkfifo(f"{folder}/{name}")
    # Open for writing too, so that it does not end with each command.
    source = os.fdopen(os.open(f"{folder}/in", os.O_RDWR), "rb")
    secret = _greet(host_key, folder)
    # The service may end this command's process group, so the parent stays until the child has left it.
    wait, go_on = os.pipe()
    if os.fork():
        os.close(go_on)
        os.read(wait, 1)
        os._exit(0)
    os.setsid()
    os.close(go_on)
    for standard in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), standard)

    def leave(*_: object) -> NoReturn:
        with contextlib.suppress(OSError):
            os.open(f"{folder}/out", os.O_RDWR)  # Releases a reader that waits for this process.
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGALRM, leave)
    try:
        _answer_readers(_Command(argv, secret, source, leave).lines, f"{folder}/out")
    finally:
        leave()


def _answer_readers(lines: queue.SimpleQueue[bytes], path: str) -> NoReturn:
    while True:
        signal.alarm(_PATIENCE_SECONDS)
        with open(path, "wb") as reader:
            # A new pipe for the next reader, or this one might miss its end.
            os.unlink(path)
            os.mkfifo(path)
            size = 0
            with contextlib.suppress(queue.Empty):
                while size + 2 * PIECE < BATCH:
                    size += reader.write(lines.get(not size, _HOLD_SECONDS))
