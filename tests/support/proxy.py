"""A loopback TCP proxy that adds latency and breaks on request."""

import contextlib
import queue
import socket
import threading
import time

CHUNK, SLOW_CHUNK = 1 << 20, 1 << 16


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _shut(sock, how=socket.SHUT_RDWR):
    with contextlib.suppress(OSError):
        sock.shutdown(how)


class Proxy:
    """Listens on `port` and forwards to `upstream`, a port on this machine. Use it as a context manager.

    `delay` is the seconds added in each direction: 0.025 makes a 50 ms link. It may change at any time.
    So may `rate`, the most bytes a second in each direction.

    `bytes` counts both directions. `round_trips` counts the times that a client spoke after it had heard
    from the server, with nothing of its own still under way.
    """

    def __init__(self, upstream, delay=0.0):
        self.upstream = upstream
        self.delay = delay
        self.rate = None
        self.accepted = self.bytes = self.round_trips = 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._links = set()
        self._lock = threading.Lock()
        self._refusing = self._stalling_new = self._closed = False
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def cut(self):
        """End every open connection. New ones work."""
        with self._lock:
            for link in self._links:
                link.cut()

    def stall(self, *, new=True):
        """Pass no more bytes, and close nothing. With `new=False`, later connections work."""
        with self._lock:
            self._stalling_new = new
            for link in self._links:
                link.flowing.clear()

    def refuse(self):
        """End every open connection, and each new one as it arrives."""
        self._refusing = True
        self.cut()

    def mend(self):
        """Undo `stall` and `refuse`. Stalled connections go on where they stopped."""
        with self._lock:
            self._refusing = self._stalling_new = False
            for link in self._links:
                link.flowing.set()

    def close(self):
        self._closed = True
        self.refuse()
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()  # Wakes `accept`.

    def _accept(self):
        with self._listener:
            while not self._closed:
                _start(self._serve, self._listener.accept()[0])

    def _serve(self, client):
        with client, socket.socket() as server:
            link = _Link(self, client, server)
            if self._refusing or server.connect_ex(("127.0.0.1", self.upstream)):
                return
            with self._lock:
                if self._refusing:
                    return
                self.accepted += 1
                self._links.add(link)
                if not self._stalling_new:
                    link.flowing.set()
            link.run()
            with self._lock:
                self._links.discard(link)


class _Link:
    def __init__(self, proxy, client, server):
        self.flowing = threading.Event()
        self._proxy = proxy
        self._ends = (client, server)
        self._client_has_heard, self._last_spoke = True, 0.0

    def cut(self):
        for end in self._ends:
            _shut(end)
        self.flowing.set()

    def run(self):
        threads = []
        for source, sink in (self._ends, self._ends[::-1]):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Bytes wait in the queue side by side, so the delay does not throttle them.
            on_the_way = queue.Queue(1024)
            for work, end in ((self._receive, source), (self._deliver, sink)):
                threads.append(threading.Thread(target=work, args=(end, on_the_way), daemon=True))
                threads[-1].start()
        for thread in threads:
            thread.join()

    def _receive(self, source, on_the_way):
        buffer, free_at = memoryview(bytearray(CHUNK)), 0.0
        with contextlib.suppress(OSError):
            while count := source.recv_into(buffer, SLOW_CHUNK if self._proxy.rate else CHUNK):
                self._count(source, count)
                if rate := self._proxy.rate:
                    free_at = max(free_at, time.monotonic() - 0.01) + count / rate
                    time.sleep(max(0, free_at - time.monotonic()))
                on_the_way.put((time.monotonic() + self._proxy.delay, bytes(buffer[:count])))
                if source is self._ends[0]:
                    self._last_spoke = time.monotonic()
        on_the_way.put(None)

    def _count(self, source, count):
        proxy = self._proxy
        with proxy._lock:
            proxy.bytes += count
            if source is self._ends[0]:
                proxy.round_trips += (
                    self._client_has_heard and time.monotonic() - self._last_spoke > proxy.delay
                )
            self._client_has_heard = source is not self._ends[0]

    def _deliver(self, sink, on_the_way):
        while item := on_the_way.get():
            due, data = item
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            self.flowing.wait()
            try:
                sink.sendall(data)
            except OSError:
                self.cut()
        self.flowing.wait()
        _shut(sink, socket.SHUT_WR)
