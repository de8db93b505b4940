"""All that runs in a new VM: it gives the host a shell on each vsock connection. It needs no other file."""

from __future__ import annotations

import os
import signal
import socket
import struct
from typing import NoReturn

PORT = 52

_SET_INTERFACE_FLAGS = 0x8914
_UP = 1


def serve(listener: socket.socket) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nothing waits for the shells.
    while True:
        connection, _ = listener.accept()
        with connection:
            os.posix_spawn(
                "/bin/sh",
                ["sh"],
                os.environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, connection.fileno(), standard) for standard in range(3)],
                setsigdef=[signal.SIGCHLD, signal.SIGPIPE],
                setsid=True,
            )


def main() -> NoReturn:
    import fcntl  # The host imports this module, on Windows too.

    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    listener = socket.socket(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, PORT))
    listener.listen()
    serve(listener)
