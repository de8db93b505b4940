"""What the stand-ins for cloud services share: a server on its own thread, sandboxes, expiry and faults."""

import asyncio
import contextlib
import os
import socket
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from subprocess import PIPE

from fabric_kernel.proxy.authority import Authority
from tests.support.network import loopback_only
from tests.support.standins.machines import FakeMachine

KEY = "standin-key-0123456789abcdef"
PAGE_SIZE = 2
UNKNOWN_IMAGE = "no-such-image"


class Refusal(Exception):
    """An error reply, as an HTTP status. Each protocol puts it in its own words."""

    def __init__(self, status, message, code=None):
        super().__init__(message)
        self.status, self.message, self.code = status, message, code


class Job:
    """A process whose output is a log of (channel, bytes)."""

    def __init__(self, child, keeps_log):
        self.child = child
        self.id = str(child.pid)
        self.log = []
        self.code = None
        self.written = 0
        self.printed = bytearray()
        self._keeps_log = keeps_log
        self._changed = asyncio.Event()
        self._running = asyncio.ensure_future(self._run())

    async def _run(self):
        async def collect(channel):
            while data := await getattr(self.child, channel).read(1 << 16):
                self.printed += data
                if self.log is not None:
                    self.log.append((channel, data))
                self._changed.set()

        await asyncio.gather(collect("stdout"), collect("stderr"))
        code = await self.child.wait()
        self.code = code if code >= 0 else 128 - code
        self._changed.set()

    async def follow(self):
        """The log from its start to the process's end. Without a log, output after this is dropped."""
        position = 0
        try:
            while position < len(self.log) or self.code is None:
                if position < len(self.log):
                    yield self.log[position]
                    position += 1
                else:
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            if not self._keeps_log:
                self.log = None

    async def wait(self):
        await asyncio.shield(self._running)
        return self.code

    async def write(self, data, *, offset=None, close=False):
        """Bytes before `offset` are a repeat, and are skipped."""
        if offset is not None:
            assert offset <= self.written, "a gap in stdin"
            data = data[self.written - offset :]
        self.written += len(data)
        if data:
            self.child.stdin.write(data)
            with contextlib.suppress(ConnectionError):
                await self.child.stdin.drain()
        if close:
            self.child.stdin.close()


class Box:
    """A sandbox: `running`, `paused`, `ended` (by itself) or `deleted`."""

    def __init__(self, sandbox_id, folder, request, tags):
        self.id, self.request, self.tags = sandbox_id, request, dict(tags)
        self.machine = FakeMachine(folder)
        self.state = "running"
        self.started = time.time()
        self.expires = None
        self.pauses_on_expiry = False
        self.keeps_disk = False
        self.wrapper = []
        """What each command is run through."""
        self.jobs = {}
        self.streams = set()
        self._timer = None

    @property
    def exists(self):
        return self.state in ("running", "paused")

    def expire_in(self, seconds):
        self._stop_timer()
        self.expires = time.time() + seconds
        self._timer = asyncio.get_running_loop().call_later(seconds, self.expire)

    def _stop_timer(self):
        if self._timer:
            self._timer.cancel()

    def expire(self):
        if self.pauses_on_expiry:
            self.pause()
        else:
            self.end("ended")

    def pause(self):
        self._stop_timer()
        self.state = "paused"
        self.cut_streams()
        self.machine.pause()

    def resume(self):
        self.state, self.started = "running", time.time()
        self.machine.resume()

    def end(self, state="deleted"):
        self._stop_timer()
        self.cut_streams()
        if self.keeps_disk and state == "ended":
            self.machine.end_processes()
        elif self.jobs and (self.exists or self.keeps_disk):
            self.machine.destroy()
        self.state = state

    def mount(self, folder, path):
        self.wrapper = [
            "bwrap",
            "--dev-bind",
            "/",
            "/",
            "--tmpfs",
            os.path.dirname(path),
            "--bind",
            folder,
            path,
        ]

    def cut_streams(self):
        for cut in list(self.streams):
            cut()

    @contextlib.contextmanager
    def stream(self, cut):
        self.streams.add(cut)
        try:
            yield
        finally:
            self.streams.discard(cut)

    async def start(self, argv, *, keeps_log):
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        place = {"env": self.machine.env, "cwd": self.machine.home, "start_new_session": True}
        job = Job(await asyncio.create_subprocess_exec(*self.wrapper, *argv, **pipes, **place), keeps_log)
        self.jobs[job.id] = job
        return job


class StandIn:
    """Subclasses speak a service's protocol. Tests steer it with the attributes and the last methods."""

    quota_refusal: Refusal
    scheme = "http"

    def __init__(self):
        self.boxes = {}
        self.calls = Counter()
        self.faults = []
        """Statuses with which the next calls fail, one each."""
        self.lost_create_replies = 0
        self.quota = 100
        self.seconds_between_creates = 0
        """A rate limit. The refusal's `Retry-After` names this many seconds."""
        self._last_create = 0
        self.file_bytes = Counter()
        """What the file calls carried, `up` and `down`."""
        self.refuses_files = False
        self.on_create = lambda: None
        self.bugs = []
        """Requests that broke the SDK's own models, and faults of the stand-in itself."""

    def environment(self):
        """The variables that point the SDK here."""
        raise NotImplementedError

    def serve(self, listener):
        """An async context manager that answers on the socket."""
        raise NotImplementedError

    @contextlib.contextmanager
    def running(self, monkeypatch):
        with (
            tempfile.TemporaryDirectory(prefix="standin-") as folder,
            socket.create_server(("127.0.0.1", 0)) as listener,
            loopback_only(monkeypatch),
        ):
            self.folder = Path(folder)
            self.url = f"{self.scheme}://127.0.0.1:{listener.getsockname()[1]}"
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Clients trust this alone. Some SDKs would load all the system's certificates many times over.
            self.authority = Authority(self.folder / "authority.pem")
            (trusted := self.folder / "trusted.pem").write_text(self.authority.certificate)
            monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
            for name, value in self.environment().items():
                monkeypatch.setenv(name, value)

            ready = threading.Event()
            thread = threading.Thread(target=lambda: asyncio.run(self._main(listener, ready)), daemon=True)
            thread.start()
            assert ready.wait(60)
            try:
                yield self
            finally:
                self._loop.call_soon_threadsafe(self._stopping.set)
                thread.join(60)
        assert not self.bugs

    async def _main(self, listener, ready):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        async with self.serve(listener):
            ready.set()
            await self._stopping.wait()
            for box in self.boxes.values():
                box.end()
                await asyncio.gather(*(job.wait() for job in box.jobs.values()))

    def admit(self, call, key):
        """The start of every call to the control plane."""
        self.calls[call] += 1
        if key != KEY:
            raise Refusal(401, f"Invalid API key {key}")
        if self.faults:
            status = self.faults.pop(0)
            raise Refusal(status, "Rate limit exceeded" if status == 429 else "Something went wrong")

    def new_box(self, request, tags, sandbox_id=None):
        if len(self.live) >= self.quota:
            raise self.quota_refusal
        if time.time() - self._last_create < self.seconds_between_creates:
            self.calls["too soon"] += 1
            raise Refusal(429, "Rate limit exceeded")
        self._last_create = time.time()
        sandbox_id = sandbox_id or f"sbx{os.urandom(6).hex()}"
        box = self.boxes[sandbox_id] = Box(sandbox_id, self.folder / sandbox_id, request, tags)
        self.on_create()
        return box

    def file(self, box, path):
        if self.refuses_files:
            raise Refusal(403, "permission denied")
        assert Path(path).is_relative_to(box.machine.home)
        return Path(path)

    def write_file(self, box, path, data):
        self.file_bytes["up"] += self.file(box, path).write_bytes(data)

    def read_file(self, box, path):
        if not self.file(box, path).exists():
            raise Refusal(404, f"{path} does not exist")
        data = Path(path).read_bytes()
        self.file_bytes["down"] += len(data)
        return data

    def loses_reply(self):
        lost = self.lost_create_replies > 0
        self.lost_create_replies -= lost
        return lost

    def box(self, sandbox_id, *states):
        """The sandbox, if it is in one of these states, by default any but `deleted`."""
        box = self.boxes.get(sandbox_id)
        if box is None or box.state not in (states or ("running", "paused", "ended")):
            raise Refusal(404, f"Sandbox {sandbox_id} not found")
        return box

    def page(self, boxes, tags, cursor):
        """One page of the sandboxes that bear the tags, and the cursor of the next."""
        matches = [box for box in boxes if tags.items() <= box.tags.items()]
        end = int(cursor or 0) + PAGE_SIZE
        return matches[end - PAGE_SIZE : end], str(end) if end < len(matches) else None

    @property
    def live(self):
        return [box for box in list(self.boxes.values()) if box.exists]

    def cut_streams(self):
        """Break every open stream, as a network would. Processes live on."""
        self._on_each_box(Box.cut_streams)

    def hang_up(self):
        """Close the stdin of every process, as a host does that leaves in good order."""
        self._on_each_box(lambda box: [job.child.stdin.close() for job in box.jobs.values()])

    def expire(self):
        """Let every lease run out now."""
        self._on_each_box(Box.expire)

    def delete(self):
        """Delete every sandbox, as its owner might in the service's dashboard."""
        self._on_each_box(Box.end)

    def _on_each_box(self, action):
        async def act():
            for box in self.live:
                action(box)

        asyncio.run_coroutine_threadsafe(act(), self._loop).result(60)
