"""An asyncssh server in its own thread, for logins and commands that a real sshd can't be given."""

import asyncio
import contextlib
import shutil
import tempfile
import threading
from pathlib import Path

import asyncssh

from tests.support.sshd import make_key


async def run_on(machine, channel):
    """Run the channel's command as sshd would: a dropped connection only closes the pipes."""
    pipe = asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_shell(
        channel.command, stdin=pipe, stdout=pipe, stderr=pipe, env=machine.env, cwd=machine.home
    )

    async def copy(source, sink):
        with contextlib.suppress(OSError, asyncssh.Error):
            while data := await source.read(1 << 18):
                sink.write(data)
                await sink.drain()

    async def feed():
        await copy(channel.stdin, child.stdin)
        child.stdin.close()

    feeding = asyncio.create_task(feed())
    try:
        await asyncio.gather(copy(child.stdout, channel.stdout), copy(child.stderr, channel.stderr))
        for descriptor in (1, 2):
            child._transport.get_pipe_transport(descriptor).close()
        return await child.wait() & 0xFF
    finally:
        feeding.cancel()
        child._transport.close()


class Login(asyncssh.SSHServer):
    """Decides who gets in, for one connection."""

    def __init__(self, host):
        self.host = host

    def connection_made(self, connection):
        self.connection = connection
        self.host.connections.append(connection)

    def public_key_auth_supported(self):
        return True


class SshServer:
    """A context manager. Subclasses give `login`, a subclass of `Login`, and `serve(channel)`."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ssh-server-")).resolve()
        self.host_key = make_key(self.folder / "host_key")
        self.connections = []
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._listen(started)), daemon=True)
        self._thread.start()
        assert started.wait(60)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        shutil.rmtree(self.folder, ignore_errors=True)

    def cut(self):
        """End every open connection."""
        for connection in self.connections:
            self._loop.call_soon_threadsafe(connection.abort)

    async def _listen(self, started):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncssh.listen(
            "127.0.0.1",
            port=0,
            server_factory=lambda: self.login(self),
            server_host_keys=[self.folder / "host_key"],
            process_factory=self._answer,
            encoding=None,
            gss_host=None,
        )
        self.port = listener.get_port()
        started.set()
        await self._stopping.wait()
        listener.close()
        for connection in self.connections:
            connection.abort()
            await connection.wait_closed()

    async def _answer(self, channel):
        channel.exit(await self.serve(channel))
