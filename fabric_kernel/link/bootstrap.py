"""Makes one connection: starts Python on the machine, sends the agent, and waits for its greeting."""

from __future__ import annotations

import asyncio
import binascii
import contextlib
import json
import os
from dataclasses import dataclass
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.wire.channel import decode_json
from fabric_kernel.common.wire.frames import ProtocolError
from fabric_kernel.common.wire.greeting import WIRE_VERSION
from fabric_kernel.errors import FabricError, NoPythonError, SandboxGoneError, TransientError, VersionError
from fabric_kernel.link import bundle
from fabric_kernel.link.failures import translate
from fabric_kernel.providers import Machine, Process, Provider
from fabric_kernel.providers.file_calls import FileCalls
from fabric_kernel.providers.find_python import NO_PYTHON

_MAX_BANNER = 1 << 20
_MAX_LINE = 1 << 20
_CLOSE_SECONDS = 3.0
_GREETING_SECONDS = (30.0, 60.0, 120.0)
"""How long each try at a first connection to a billed machine waits for the agent."""


@dataclass(frozen=True)
class Destination:
    """How the agent is found and where it keeps its files."""

    python: str = ""
    """An interpreter to try before those on PATH."""
    package: str | None = None
    """Where the sandbox sees the host's own copy of this package. Without one, the source is sent."""
    folders: dict[str, str] | None = None
    """On a local provider: `workspace`, `private`, `base` and `layer`, as the sandbox sees them."""
    layer: str = "default"
    """On a remote provider: the name of this workspace's package layer, or "" for one of its own."""
    project: str | None = None
    """On a remote provider: the project's folder, a path or a name among Fabric's. "" is a private one."""
    temporary_disk: bool = False
    """The machine's disk is deleted with it."""


class Connection:
    """A process that carries the link."""

    def __init__(self, process: Process, text: bool) -> None:
        self.process = process
        self.bytes_read = 0
        self._text = text
        self._unread = b""
        self._partial_line = b""
        self._stderr = b""
        self._draining = asyncio.create_task(self._drain_stderr())

    async def read(self) -> bytes:
        """The next bytes of frames, or b"" when the connection has ended."""
        while data := self._unread or await self.process.read():
            self._unread = b""
            self.bytes_read += len(data)
            if data := self._decode(data) if self._text else data:
                return data
        return b""

    async def close(self) -> None:
        self._draining.cancel()
        # Closing may ask a service that can't be reached, and must hold up nothing.
        with contextlib.suppress(FabricError, OSError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self.process.close()

    async def greeting(self, marker: str, label: str) -> dict[str, Any]:
        seen = b""
        while True:
            line, newline, self._unread = seen.partition(f"{marker} ".encode())[2].partition(b"\n")
            if newline:
                hello = decode_json(line)
                if not isinstance(hello, dict):
                    raise ProtocolError("a greeting that is not an object")
                return hello
            if len(seen) > _MAX_BANNER:
                raise ProtocolError("a megabyte of text in place of a greeting")
            if not (data := await self.process.read()):
                raise await self._why_it_ended(label)
            seen += data

    async def _why_it_ended(self, label: str) -> FabricError:
        code = await self.process.wait()
        await asyncio.wait([self._draining], timeout=1)
        said = self._stderr.decode(errors="replace").strip()
        if NO_PYTHON in said:
            return NoPythonError(
                f"{label} has no Python 3.10 or newer on its PATH. "
                "Install one there, or name it with --python PATH."
            )
        if code == bundle.CODE_MISSING:
            return SandboxGoneError("Fabric's files there have been removed.")
        last_line = said.rpartition("\n")[2][-300:] or "no message"
        return TransientError(f"The connection to {label} ended with code {code}: {last_line}")

    async def _drain_stderr(self) -> None:
        try:
            while data := await self.process.read_stderr():
                self._stderr = (self._stderr + data)[-4096:]
        except FabricError:
            return  # Reading stdout meets the same fault, and reports it.

    def _decode(self, data: bytes) -> bytes:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > _MAX_LINE:
            raise ProtocolError("a line without an end")
        try:
            return b"".join(map(binascii.a2b_base64, lines))
        except binascii.Error as error:
            raise ProtocolError("text that is not base64") from error


def made_by_older_release(sandbox_id: str) -> VersionError:
    return VersionError(
        f"Sandbox {sandbox_id} was started by fabric-kernel 0.1.0, which this release can't talk to, so it "
        "is left as it is. To get its variables and files, install 0.1.0 (commit ebcba3f) in another "
        f"environment, and in a notebook there run `%fabric attach {sandbox_id}`, `%fabric snapshot NAME` "
        "and `%fabric stop`. `%fabric restore NAME` then works here."
    )


def _check_version(hello: dict[str, Any], sandbox_id: str) -> None:
    if "version" not in hello:
        raise made_by_older_release(sandbox_id)
    if hello["version"] != WIRE_VERSION:
        raise VersionError(
            f"Sandbox {sandbox_id} was started by another release of fabric-kernel, so it is left as it is. "
            "Attach to it with that release, take a snapshot, and stop it."
        )


async def connect(
    provider: Provider, machine: Machine, destination: Destination, *, first: bool, **request: Any
) -> tuple[Connection, dict[str, Any]]:
    """A connection and the agent's greeting. The source goes only with a link's `first` connection."""
    # A service can lose stdin without a word, and the bill would run for as long as this waited.
    for seconds in _GREETING_SECONDS if first and provider.billed else (None,):
        with contextlib.suppress(_NoGreetingError):
            return await _connect(provider, machine, destination, first, seconds, request)
    raise TransientError(f"The sandbox on {provider.target.label} does not answer. Try again in a moment.")


class _NoGreetingError(Exception):
    """The agent did not greet in time."""


async def _connect(
    provider: Provider,
    machine: Machine,
    destination: Destination,
    first: bool,
    seconds: float | None,
    request: dict[str, Any],
) -> tuple[Connection, dict[str, Any]]:
    relayed = isinstance(provider, FileCalls)
    text = provider.text_only and not relayed
    marker = f"fabric-link-{os.urandom(6).hex()}"
    request |= {"id": machine.id, "home": machine.home, "marker": marker, "text": text}
    request |= {"package": destination.package, "folders": destination.folders, "layer": destination.layer}
    request |= {"project": destination.project, "temporary_disk": destination.temporary_disk}
    # A folder that a provider falls back on, such as /tmp, is for caches: the system clears it.
    request["data"] = machine.home if provider.target.home or destination.temporary_disk else None
    if not destination.package:
        request["digest"], code = bundle.bundle()
        if first:
            # A billed machine is nearly always new. Any other asks, which costs less than half a megabyte.
            request["code"] = code if provider.billed else ""
    # One line, so that every login shell passes it on whole.
    receiver = f"exec({bundle.RECEIVER!r})"
    argv = provider.python_command(receiver, destination.python)
    if relayed:
        from fabric_kernel.link.relay import spawn_relayed

        process = await spawn_relayed(provider, machine, argv, destination.python)
    else:
        process = await provider.spawn(machine, argv)
    connection = Connection(process, text)
    # A process that ends early never reads this, and then its output says why.
    writing = asyncio.create_task(process.write(json.dumps(request).encode() + b"\n"))
    try:
        try:
            async with asyncio.timeout(seconds):
                hello = await connection.greeting(marker, provider.target.label)
                if hello.get("lacks_code"):
                    await writing
                    await process.write(bundle.bundle()[1].encode() + b"\n")
                    hello = await connection.greeting(marker, provider.target.label)
        except TimeoutError:
            raise _NoGreetingError from None
        _check_version(hello, machine.id)
        if "error" in hello:
            raise translate(AgentError(str(hello["error"]), str(hello.get("kind"))))
        await writing
    except BaseException:
        writing.cancel()
        await asyncio.gather(writing, connection.close(), return_exceptions=True)
        raise
    return connection, hello
