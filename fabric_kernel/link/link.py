"""The link to one sandbox's agent. It mends itself, so requests only see faults that last."""

from __future__ import annotations

import asyncio
import json
import os
import time
from typing import Any

from fabric_kernel.common.chunks.route import Route
from fabric_kernel.common.requests import agent as agent_requests
from fabric_kernel.common.requests import kernel as kernel_requests
from fabric_kernel.common.requests.declarations import Answer, Operation, P, Request
from fabric_kernel.common.wire.frames import ProtocolError
from fabric_kernel.common.wire.greeting import Start
from fabric_kernel.common.wire.session import Session
from fabric_kernel.config.log import log
from fabric_kernel.errors import (
    AuthError,
    FabricError,
    LinkBrokenError,
    LinkClosedError,
    SandboxError,
    SandboxGoneError,
    TransientError,
    VersionError,
)
from fabric_kernel.events import Event
from fabric_kernel.link.answers import Exchange
from fabric_kernel.link.bootstrap import Connection, Destination, connect
from fabric_kernel.link.failures import translate
from fabric_kernel.providers import Machine, Provider

_WRITE_SIZE = 512 << 10
_MAX_BACKOFF = 10.0
_MIN_CONNECT_TIMEOUT = 30.0


class Link:
    def __init__(
        self, provider: Provider, machine: Machine, destination: Destination, timeout: float = 15.0
    ) -> None:
        """`timeout` is the silence after which a connection counts as dropped."""
        self.workspace = ""
        """The workspace's path in the sandbox."""
        self.disk = ""
        """Names the disk that holds it, whichever target leads there."""
        self.temporary_disk = False
        """That disk goes when the sandbox ends."""
        self.revived = False
        """The sandbox's first agent has died, and whatever killed it may have taken files too."""
        self.bytes_sent = 0
        self.bytes_received = 0
        self.trouble: FabricError | None = None
        """Why the link is down, while it is being mended."""
        self.failure: FabricError | None = None
        """Why the link has ended for good."""
        self.on_change: Event[[]] = Event()
        """Emitted when `trouble` or `failure` changes."""
        self.on_reconnect: Event[[]] = Event()
        self._provider, self._machine, self._destination = provider, machine, destination
        self._timeout = timeout
        self._name = os.urandom(8).hex()
        self._session = Session(translate=translate)
        self._writable = asyncio.Event()
        self._session.wake = self._writable.set
        self._retry_now = asyncio.Event()
        self._mended = asyncio.Event()
        self._heard = 0.0
        self._task: asyncio.Task[None] | None = None

    async def open(self, start: Start = "new") -> None:
        """Connect, and start the agent unless it runs. With "never", its absence is an error.

        "for a kernel" says that one on the agent's own Python follows, so it may be started ahead.
        """
        try:
            connection, hello = await self._connect(start, first=True)
        except ProtocolError as error:
            raise self._garbage(error) from error
        self.workspace, self.revived = str(hello.get("workspace")), bool(hello.get("revived"))
        self.disk, self.temporary_disk = str(hello.get("disk", "")), bool(hello.get("temporary_disk"))
        self._session.route = Route(local=bool(self._destination.folders), has_zstd=bool(hello.get("zstd")))
        self._task = asyncio.create_task(self._run(connection))

    @property
    def route(self) -> Route:
        return self._session.route

    def channel(self, request: Request[P, Answer], /, *_: P.args, **params: P.kwargs) -> Exchange[Answer]:
        """Start a request that exchanges messages. Use it in a `with` block."""
        channel: Exchange[Answer] = self._session.open(request.name, Exchange)
        channel.name, channel.answer_type, channel.began = request.name, request.answer_type, time.monotonic()
        channel.send_nowait(json.dumps(params).encode())
        return channel

    async def call(self, request: Request[P, Answer], /, *_: P.args, **params: P.kwargs) -> Answer:
        """Run a request to its answer. Cancelling the call cancels it in the sandbox."""
        with self.channel(request, *_, **params) as channel:
            return await channel.result()

    async def operate(self, operation: Operation[P, Answer], /, *_: P.args, **params: P.kwargs) -> Answer:
        """Run an operation in the sandbox's kernel. Cancelling the call interrupts it.

        Raises `KernelDiedError` if the kernel dies meanwhile.
        """
        with self.channel(kernel_requests.operate, function=operation.name, params=params) as channel:
            channel.name, channel.answer_type = operation.name, operation.answer_type
            return await channel.result()

    def retry_now(self) -> None:
        """Cut short the wait before the next attempt to reconnect, because the user is waiting."""
        self._retry_now.set()

    async def until_up(self) -> None:
        """Wait while the link is being mended. Raises if it ends instead."""
        while self.trouble:
            self.retry_now()
            await self._mended.wait()
        if self.failure:
            raise self.failure

    async def stop_agent(self) -> None:
        """End every process of the sandbox, remove its private folder on a remote machine, and hang up."""
        with self.channel(agent_requests.stop) as channel:
            await channel.receive()
        self._fail(SandboxGoneError(f"Sandbox {self._machine.id} is stopped. Start another."))
        await self.close()

    async def close(self) -> None:
        """Hang up. The agent lives on."""
        self._fail(LinkClosedError(f"The link to sandbox {self._machine.id} is closed."))
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _connect(self, start: Start, *, first: bool) -> tuple[Connection, dict[str, Any]]:
        return await connect(
            self._provider,
            self._machine,
            self._destination,
            first=first,
            start=start,
            session=self._name,
            received=self._session.received,
        )

    async def _run(self, connection: Connection) -> None:
        try:
            while True:
                try:
                    cause = await self._carry(connection)
                finally:
                    await connection.close()
                connection = await self._reconnect(cause)
        except ProtocolError as error:
            self._fail(self._garbage(error))
        except SandboxGoneError as error:
            where = f"Sandbox {self._machine.id} on {self._provider.target.label}"
            self._fail(SandboxGoneError(f"{where} is gone. {error}"))
        except VersionError as error:
            self._fail(error)
        except Exception as error:
            log.exception("The link to sandbox %s failed", self._machine.id)
            self._fail(SandboxError(f"The link to the sandbox failed: {type(error).__name__}: {error}"))

    async def _carry(self, connection: Connection) -> FabricError | None:
        """Move frames until the connection drops, and return why; None if it was only retired."""
        self._heard = time.monotonic()
        self._writable.set()
        jobs = (self._read(connection), self._write(connection), self._watch())
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except (FabricError, OSError) as error:
            return TransientError(str(error))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return None

    async def _read(self, connection: Connection) -> None:
        limit = self._provider.recycle_after
        while limit is None or connection.bytes_read - connection.process.bytes_outside_log < limit:
            if not (data := await connection.read()):
                raise TransientError("The connection closed.")
            self._heard = time.monotonic()
            self.bytes_received += len(data)
            self._session.feed(data)
            if len(data) > 1 << 16:
                await asyncio.sleep(0)  # A full buffer never waits, and an interrupt must get its turn.

    async def _write(self, connection: Connection) -> None:
        while True:
            await self._writable.wait()
            self._writable.clear()
            while data := self._session.take(_WRITE_SIZE):
                self.bytes_sent += len(data)
                await connection.process.write(data)

    async def _watch(self) -> None:
        # Missed beats are counted, not timed: a host that was busy or asleep has missed none.
        missed = 0
        while missed < 3:
            heard = self._heard
            self._session.ping()
            await asyncio.sleep(self._timeout / 3)
            missed = missed + 1 if self._heard == heard else 0
        raise TransientError(f"The sandbox has not answered for {self._timeout:.0f} s.")

    async def _reconnect(self, cause: FabricError | None) -> Connection:
        backoff = 0.1
        while True:
            self._set_trouble(cause)
            self._retry_now.clear()
            try:
                async with asyncio.timeout(None if isinstance(cause, AuthError) else self._connect_timeout):
                    await self._provider.attach(self._machine)
                    connection, hello = await self._connect("never", first=False)
            except (SandboxGoneError, VersionError):
                raise
            except (FabricError, OSError) as error:
                cause = (
                    error
                    if isinstance(error, FabricError)
                    else TransientError("The sandbox does not answer.")
                )
            else:
                return await self._resume(connection, hello)
            self._set_trouble(cause)
            # A refused login is never tried again unattended: that could lock the account.
            wait = None if isinstance(cause, AuthError) else backoff
            backoff = min(backoff * 2, _MAX_BACKOFF)
            try:
                async with asyncio.timeout(wait):
                    await self._retry_now.wait()
            except TimeoutError:
                continue

    @property
    def _connect_timeout(self) -> float:
        return max(_MIN_CONNECT_TIMEOUT, 2 * self._timeout)

    async def _resume(self, connection: Connection, hello: dict[str, Any]) -> Connection:
        try:
            if not hello.get("resumed"):
                raise SandboxGoneError("It was restarted, and its processes have ended.")
            if not isinstance(hello.get("received"), int):
                raise ProtocolError("a greeting without a frame count")
            self._session.resume(hello["received"])
        except BaseException:
            await connection.close()
            raise
        self.on_reconnect.emit()
        self._set_trouble(None)
        return connection

    def _set_trouble(self, trouble: FabricError | None) -> None:
        if trouble is not self.trouble:
            self.trouble = trouble
            (self._mended.clear if trouble else self._mended.set)()
            self.on_change.emit()

    def _fail(self, failure: FabricError) -> None:
        if self.failure is None:
            self.failure, self.trouble = failure, None
            self._session.fail(failure)
            self._mended.set()
            self.on_change.emit()

    def _garbage(self, error: ProtocolError) -> FabricError:
        return LinkBrokenError(f"Fabric ended the link, because sandbox {self._machine.id} sent {error}.")
