"""One `firecracker` process, and the folder that holds its disk and sockets."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import h11
import psutil

from fabric_kernel.errors import ProviderError
from fabric_kernel.providers.firecracker.guest import PORT

API_SOCKET, VSOCK = "api.sock", "vsock.sock"
_READ_SIZE = 1 << 20


class Vsock:
    """A `Terminal`: the guest starts a shell on each connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def send(self, text: bytes) -> None:
        self._writer.write(text)
        await self._writer.drain()

    async def receive(self) -> bytes:
        return await self._reader.read(_READ_SIZE)

    async def close(self) -> None:
        self._writer.close()


class Vm:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def launch(self, program: str) -> subprocess.Popen[bytes]:
        """Its stdout is the console. Close that after the boot: in a file, a guest could fill the disk."""
        command = [program, "--api-sock", API_SOCKET, "--id", self.folder.name]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = subprocess.Popen(command, cwd=self.folder, start_new_session=True, **streams)  # type: ignore[call-overload]
        (self.folder / "pid").write_text(str(child.pid))
        os.set_blocking(child.stdout.fileno(), False)
        return child

    def process(self) -> psutil.Process | None:
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            process = psutil.Process(int((self.folder / "pid").read_text()))
            if self.folder.name in process.cmdline():  # The number may be another's by now.
                return process
        return None

    async def _connect(self, name: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        folder = os.open(self.folder, os.O_RDONLY)  # A socket's path may have only 108 bytes.
        try:
            return await asyncio.open_unix_connection(f"/proc/self/fd/{folder}/{name}", limit=_READ_SIZE)
        finally:
            os.close(folder)

    async def put(self, path: str, body: dict[str, object]) -> None:
        """Call the API."""
        reader, writer = await self._connect(API_SOCKET)
        with contextlib.closing(writer):
            http, content, status, said = h11.Connection(h11.CLIENT), json.dumps(body).encode(), 0, b""
            headers = {
                "Host": "localhost",
                "Content-Type": "application/json",
                "Content-Length": str(len(content)),
            }
            writer.write(
                http.send(h11.Request(method="PUT", target=path, headers=[*headers.items()])) + content
            )
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Response):
                    status = event.status_code
                elif isinstance(event, h11.Data):
                    said += event.data
                elif data := await reader.read(_READ_SIZE):
                    http.receive_data(data)
                else:
                    raise ConnectionResetError
        if status >= 300:
            reason = str(json.loads(said).get("fault_message")).rstrip(".")
            raise ProviderError(
                f"Firecracker refused {path}: {reason}. Check --kernel, --rootfs and the size."
            )

    async def shell(self) -> Vsock:
        """Raises `OSError` while nothing listens in the guest."""
        reader, writer = await self._connect(VSOCK)
        try:
            writer.write(b"CONNECT %d\n" % PORT)
            if not (await reader.readline()).startswith(b"OK "):
                raise ConnectionRefusedError
        except BaseException:
            writer.close()
            raise
        return Vsock(reader, writer)

    async def remove(self) -> None:
        """The API has no call that ends a VM whose guest does not agree."""
        if process := self.process():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            while self.process():
                await asyncio.sleep(0.02)
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)
