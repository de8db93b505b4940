"""exe.dev's API: the commands that `ssh exe.dev` takes, and their JSON replies."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import shlex
from dataclasses import dataclass
from typing import Any

from fabric_kernel.errors import (
    AuthError,
    ConflictError,
    FabricError,
    ProviderError,
    QuotaError,
    TransientError,
    UsageError,
)
from fabric_kernel.providers.processes import run_to_end
from fabric_kernel.providers.retry import with_retries
from fabric_kernel.providers.ssh import Address, Remote, Route
from fabric_kernel.providers.ssh.shell import CONNECTION_LOST, printable
from fabric_kernel.reporter import Reporter

HOST = "exe.dev"

_LIST_SECONDS = 20
# A change may have to pull an image, or write a VM's memory to disk.
_CHANGE_SECONDS = 300

# Errors carry no code, only a sentence. The first row that fits wins.
_FAULTS: list[tuple[str, type[FabricError], str]] = [
    (
        r"complete registration",
        AuthError,
        "Run `ssh exe.dev` in a terminal to register your key, or name a registered one with --identity.",
    ),
    (r"rate.?limit|too many requests|internal|temporar", TransientError, "Try again in a moment."),
    (r"\bimage\b|manifest", ProviderError, "Check --image."),
    (
        r"\b(maximum|quota|limit|plan|exceeds)\b",
        QuotaError,
        "`ssh exe.dev ls` shows your VMs, and `ssh exe.dev billing plan` your limits.",
    ),
    (r"already (exists|taken|in use)|name.* not available", ConflictError, "Choose another --name."),
    (r"try again|timed out|unavailable", TransientError, "Try again in a moment."),
]


@dataclass(frozen=True)
class Vm:
    name: str
    address: Address
    status: str
    tags: frozenset[str]

    @classmethod
    def from_json(cls, record: Any) -> Vm:
        try:
            # The destination is not always NAME.exe.xyz: it may be vm+NAME@vm.exe.xyz.
            address = Address.parse(record["ssh_dest"])
            status = record.get("status", "starting")
            return cls(str(record["vm_name"]), address, str(status), frozenset(record.get("tags") or ()))
        except (KeyError, TypeError, AttributeError, UsageError) as error:
            raise _not_understood(json.dumps(record)) from error


class Lobby:
    """All commands share one connection: exe.dev blocks a burst of new ones."""

    def __init__(self, route: Route, reporter: Reporter) -> None:
        self.remote = Remote(route, reporter, has_shell=False)

    async def vms(self) -> list[Vm]:
        reply = await with_retries(lambda: self._run(["ls"], _LIST_SECONDS))
        if not isinstance(records := reply.get("vms", ()), list | None):
            raise _not_understood(json.dumps(reply))
        return [Vm.from_json(record) for record in records or ()]

    async def find(self, name: str) -> Vm | None:
        return next((vm for vm in await self.vms() if vm.name == name), None)

    async def change(self, *words: str) -> dict[str, Any]:
        """Run a command once. After a `TransientError` it may have taken effect."""
        return await self._run(list(words), _CHANGE_SECONDS)

    async def _run(self, words: list[str], seconds: float) -> dict[str, Any]:
        await self.remote.connect()  # Outside the time limit: it may wait for a passphrase.
        try:
            async with asyncio.timeout(seconds):
                process = await self.remote.execute(shlex.join([words[0], "--json", *words[1:]]))
                code, stdout, stderr = await run_to_end(process)
        except TimeoutError:
            await self.remote.close()
            raise TransientError("exe.dev does not answer. Check the network, and try again.") from None
        documents = _documents(stdout)
        for document in documents:
            if document.keys() == {"error"}:
                raise refusal(str(document["error"]))
        if code == CONNECTION_LOST:
            raise TransientError("The connection to exe.dev closed. Check the network, and try again.")
        if code:
            raise refusal((stdout + stderr).decode(errors="replace"))
        if not documents:
            raise _not_understood(stdout + stderr)
        return documents[-1]


def refusal(said: str) -> FabricError:
    said = printable(said, limit=300).rstrip(".") or "no reason given"
    for pattern, kind, fix in _FAULTS:
        # What is in quotes is the user's own text, such as a VM's name.
        if re.search(pattern, re.sub(r'"[^"]*"', "", said), re.IGNORECASE):
            return kind(f"exe.dev refused: {said}. {fix}")
    return ProviderError(f"exe.dev refused: {said}. `ssh exe.dev help` says what it takes.")


def _documents(reply: bytes) -> list[dict[str, Any]]:
    """A reply is one JSON value, or one on each line."""
    values = []
    for text in (reply, *reply.splitlines()):
        with contextlib.suppress(ValueError):
            values.append(json.loads(text))
            if text is reply:
                break
    return [value for value in values if isinstance(value, dict)]


def _not_understood(reply: str | bytes) -> ProviderError:
    return ProviderError(
        f"exe.dev sent a reply that Fabric can't read ({printable(reply)}). Upgrade fabric-kernel."
    )
