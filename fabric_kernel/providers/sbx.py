"""Docker Sandboxes, on this computer or in Docker's cloud. Experimental."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence

from fabric_kernel.config.target import Target
from fabric_kernel.errors import AuthError, ProviderError, QuotaError, SandboxGoneError, TransientError
from fabric_kernel.providers.cli_base import CliProvider, mebibytes
from fabric_kernel.providers.contract import Host, Listing, Machine, Request
from fabric_kernel.providers.retry import with_retries


class SbxProvider(CliProvider):
    """sbx has no labels, so a sandbox is named `ID-OWNER`."""

    name = "sbx"
    summary = "a Docker Sandbox, here or with --cloud (experimental)"
    options = frozenset({"image", "cpus", "memory", "network", "cloud"})
    program = "sbx"
    install_hint = "Install Docker Sandboxes, then run `sbx login`."
    symptoms = (
        ("sbx login|not (signed|logged) in|not authenticated|unauthorized", AuthError, "Run `sbx login`."),
        ("quota|limit (reached|exceeded)", QuotaError, "Stop another sandbox, or raise the limit."),
        ("too many requests|service unavailable|bad gateway|timed out", TransientError, "Try again later."),
        ("template|image", ProviderError, "Check --image, which names an sbx template."),
    )

    def __init__(self, target: Target, host: Host) -> None:
        super().__init__(target, host)
        self.billed = self.leased = bool(target.cloud)  # type: ignore[misc]

    def check_options(self) -> None:
        super().check_options()
        self.require_whole_cpus()

    def command(self, *arguments: str) -> Sequence[str]:
        return super().command(*(["--cloud"] if self.target.cloud else []), *arguments)

    def _name(self, machine: Machine) -> str:
        return f"{machine.id}-{self.host.owner}"

    def holds_network_limit(self) -> bool:
        """sbx adds a list to what its own policy allows."""
        return self.target.network is False

    async def create(self, request: Request) -> Machine:
        machine, target = Machine(request.id), self.target
        name = self._name(machine)
        allowed = target.network if isinstance(target.network, tuple) else ()
        flags = [f"--template={self.image}"] if target.image else []
        flags += [f"--cpus={target.cpus:g}"] if target.cpus else []
        flags += [f"--memory={mebibytes(target.memory)}m"] if target.memory else []
        flags += ["--deny-network=**"] if target.network is False else []
        if target.cloud:
            flags += [f"--ttl={math.ceil(request.lease)}s", *(f"--allow-network={host}" for host in allowed)]
        else:
            flags.append("--skills=off")  # Or it would share a folder of the host's.

        async def create_once(*more: str) -> None:
            if await self.find(machine) is None:
                arguments = ("create", f"--name={name}", *flags, *more, "shell")
                await self.follow("Creating a Docker Sandbox", *arguments, failure=self.failure)

        if target.cloud and request.is_job:
            with contextlib.suppress(ProviderError):  # Some accounts can't resume a sandbox.
                await with_retries(lambda: create_once("--on-timeout=stop"))
                machine.handle["is_kept"] = True
        if not machine.handle:
            await with_retries(create_once)
        if target.cloud:
            await self.renew(machine, request.lease)  # It also learns the deadline.
        else:
            if allowed:
                await self.call("policy", "allow", "network", f"--sandbox={name}", "--", ",".join(allowed))
            # Otherwise it stops half a minute after its last session.
            await self.call("run", "-d", f"--name={name}")
        if allowed:
            self.host.reporter.notice(
                "sbx adds your --network list to what its own policy allows. "
                "The list is the only way out only under a deny-all policy: see `sbx policy ls`."
            )
        return machine

    def keeps_results(self, machine: Machine) -> bool:
        return super().keeps_results(machine) or "is_kept" in machine.handle

    def exec_arguments(self, machine: Machine, *, terminal: bool) -> Sequence[str]:
        return ["exec", "-it" if terminal else "-i", self._name(machine)]

    async def attach(self, machine: Machine) -> None:
        found = await self.find(machine)
        if found is None:
            raise SandboxGoneError(f"The Docker Sandbox {self._name(machine)} expired or was removed.")
        if found.status != "running":
            await self.call("exec", self._name(machine), "true")  # Any command wakes it.

    async def renew(self, machine: Machine, seconds: float) -> None:
        if not self.target.cloud:
            return
        try:
            ttl = await self.call_json("ttl", "--json", self._name(machine))
        except ProviderError:
            await self.attach(machine)
            raise
        left = float(ttl.get("expires_in_seconds") or 0)
        if (most := ttl.get("max_remaining_seconds")) is not None:
            machine.deadline = time.time() + float(most)
            seconds = min(seconds, float(most))
        # sbx adds to what is left.
        if (more := math.floor(seconds - left)) > 0:
            await self.call("ttl", f"+{more}s", self._name(machine))

    async def destroy(self, machine: Machine) -> None:
        await self.wait_for_creation("create", f"--name={self._name(machine)}")
        await self.remove(machine, "rm", "--force", self._name(machine))

    async def list(self) -> Sequence[Listing]:
        reply = await self.call_json("ls", "--json")
        # An object before version 0.48, a list since.
        entries = reply.get("sandboxes") if isinstance(reply, dict) else reply
        suffix, asleep = f"-{self.host.owner}", "paused" if self.target.cloud else "stopped"
        return [
            Listing(
                Machine(entry["name"].removesuffix(suffix)),
                "running" if entry["status"].lower() == "running" else asleep,
            )
            for entry in entries or ()
            if entry.get("name", "").endswith(suffix)
        ]
