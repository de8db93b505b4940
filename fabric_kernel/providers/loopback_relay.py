"""Shows chosen ports of this computer's loopback on a sandbox's own, such as that of a package index.

Run as a script, with four descriptors (one to report readiness on, the sandbox's user and network namespaces,
and one that hangs up when the sandbox ends), then each HOST:PORT.
"""

import contextlib
import ctypes
import os
import select
import socket
import sys
import threading

_MAX_CONNECTIONS = 128


def _listen_inside(user: int, network: int, addresses: list[tuple[str, int]]) -> list[socket.socket]:
    """A socket stays in the namespace where it was made, so a child makes them there and hands them out."""
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        libc = ctypes.CDLL(None)
        if libc.setns(user, 0) or libc.setns(network, 0):
            sys.exit("can't enter the sandbox's network")
        made = [
            socket.create_server(each, family=socket.AF_INET6 if ":" in each[0] else socket.AF_INET)
            for each in addresses
        ]
        socket.send_fds(theirs, [b"."], [each.fileno() for each in made])
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        sys.exit(1)
    return [socket.socket(fileno=each) for each in socket.recv_fds(ours, 1, len(addresses))[1]]


def _copy(source: socket.socket, destination: socket.socket) -> None:
    with contextlib.suppress(ConnectionError):
        while data := source.recv(1 << 18):
            destination.sendall(data)
    with contextlib.suppress(OSError):  # The other end may have closed already.
        destination.shutdown(socket.SHUT_WR)


def _relay(client: socket.socket, address: tuple[str, int], room: threading.Semaphore) -> None:
    with client, contextlib.suppress(ConnectionError), socket.create_connection(address) as server:
        (outward := threading.Thread(target=_copy, args=(client, server), daemon=True)).start()
        _copy(server, client)
        outward.join()
    room.release()


def main() -> None:
    ready, user, network, lifeline = map(int, sys.argv[1:5])
    named = [(host, int(port)) for host, _, port in (each.rpartition(":") for each in sys.argv[5:])]
    # Out here, a server on `localhost` may have taken either address.
    outside = {("127.0.0.1" if host == "localhost" else host, port): (host, port) for host, port in named}
    listeners = dict(zip(_listen_inside(user, network, list(outside)), outside.values(), strict=True))
    os.write(ready, b".")
    room = threading.Semaphore(_MAX_CONNECTIONS)
    hangs_up = socket.socket(fileno=lifeline)
    while hangs_up not in (readable := select.select([hangs_up, *listeners], [], [])[0]):
        for listener in readable:
            client = listener.accept()[0]
            if room.acquire(blocking=False):
                threading.Thread(target=_relay, args=(client, listeners[listener], room), daemon=True).start()
            else:
                client.close()


if __name__ == "__main__":
    main()
