"""The first process of a local sandbox. It starts others on request, so they share its isolation.

Run as a script, with a listening socket's descriptor and the sandbox's id.
A request is three descriptors for stdin, stdout and stderr, with words joined by NUL up to the stream's
end. The reply is a space when they have arrived, and later the exit code.

Every start waits for it, so it uses `_signal` and `_socket`: their wrappers would treble its own start.
"""

import _signal
import _socket
import os
import sys

_PR_SET_CHILD_SUBREAPER = 36
_INT = 4


def _run(client: _socket.socket) -> None:
    words, attached, _, _ = client.recvmsg(1 << 16, _socket.CMSG_LEN(3 * _INT))
    if not attached:
        return
    descriptors = list(memoryview(attached[0][2]).cast("i"))
    while more := client.recv(1 << 16):
        words += more
    client.sendall(b" ")
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    if not (child := os.fork()):
        _become(words.split(b"\0"), descriptors)
    for descriptor in descriptors:
        os.close(descriptor)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    client.sendall(b"%d" % (code if code >= 0 else 128 - code))


def _become(argv: list[bytes], descriptors: list[int]) -> None:
    os.setsid()
    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    for number in (_signal.SIGINT, _signal.SIGQUIT, _signal.SIGPIPE):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        os.write(2, argv[0] + f": {error.strerror}\n".encode())
        os._exit(127)


def main() -> None:
    listener = _socket.socket(fileno=int(sys.argv[1]))
    os.set_inheritable(listener.fileno(), False)
    if sys.platform == "linux" and os.getpid() != 1:
        import ctypes

        # Daemons stay this process's descendants, so that ending the sandbox finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.write(1, b"ready\n")
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.close(null)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    while True:
        client = _socket.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]
        if not os.fork():
            try:
                listener.close()
                _run(client)
            finally:
                os._exit(0)
        client.close()


if __name__ == "__main__":
    main()
