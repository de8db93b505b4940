"""The first process of a local sandbox. It starts others on request, so they share its isolation.

Run as a script, with a listening socket's descriptor as its argument. A request is a JSON `argv`
with three descriptors for stdin, stdout and stderr; the reply is the exit code.
"""

import contextlib
import json
import os
import signal
import socket
import sys

_PR_SET_CHILD_SUBREAPER = 36


def _run(client: socket.socket) -> None:
    line, descriptors, _, _ = socket.recv_fds(client, 1 << 16, 3)
    while line and not line.endswith(b"\n") and (more := client.recv(1 << 16)):
        line += more
    if not descriptors:
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        _become(json.loads(line), descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    client.sendall(b"%d" % (code if code >= 0 else 128 - code))


def _become(argv: list[str], descriptors: list[int]) -> None:
    os.setsid()
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        os.write(2, f"{argv[0]}: {error.strerror}\n".encode())
        os._exit(127)


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.set_inheritable(False)
    if sys.platform == "linux" and os.getpid() != 1:
        import ctypes

        # Daemons stay this process's descendants, so that ending the sandbox finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.write(1, b"ready\n")
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    while True:
        with listener.accept()[0] as client:
            if not os.fork():
                listener.close()
                with contextlib.suppress(OSError):
                    _run(client)
                os._exit(0)


if __name__ == "__main__":
    main()
