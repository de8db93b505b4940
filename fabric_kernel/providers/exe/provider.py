"""The `exe` provider. Its VMs never expire, so tags say which ones are Fabric's to delete."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import hashlib
import math
import re
import time
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.errors import (
    AuthError,
    ConflictError,
    ProviderError,
    SandboxGoneError,
    TransientError,
    UsageError,
)
from fabric_kernel.providers.contract import ID_TAG, OWNER_TAG, Listing, Machine, Process, Provider, Request
from fabric_kernel.providers.exe.lobby import HOST, Lobby, Vm, refusal
from fabric_kernel.providers.processes import run_to_end
from fabric_kernel.providers.retry import with_retries
from fabric_kernel.providers.ssh import Address, Remote, Route, known_hosts

_BOOT_SECONDS = 60
_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,62}")
_WAKING_COMMANDS = {"paused": "resume", "stopped": "restart"}


def _throwaway_name(sandbox_id: str) -> str:
    return f"{sandbox_id}-vm"  # exe.dev refuses a name that ends in a dash and digits.


def _digest_tag(kind: str, *words: str) -> str:
    return f"fabric-{kind}-{hashlib.sha256(' '.join(words).encode()).hexdigest()[:8]}"


def _machine(sandbox_id: str, vm: Vm) -> Machine:
    handle = {"name": vm.name, "address": str(vm.address)}
    return Machine(sandbox_id, handle, persistent=vm.name != _throwaway_name(sandbox_id))


class ExeProvider(Provider):
    name = "exe"
    summary = "exe.dev's VMs; --name NAME keeps one, or goes back to it"
    options = frozenset({"image", "cpus", "memory", "network", "identity", "ssh_config"})
    billed = pausable = True

    _creating: asyncio.Future[Vm] | None = None

    def _route(self) -> Route:
        return Route.checked(HOST, self.target.identity, self.target.ssh_config)

    @functools.cached_property
    def _lobby(self) -> Lobby:
        return Lobby(self._route(), self.host.reporter)

    @functools.cached_property
    def _remotes(self) -> dict[str, Remote]:
        return {}

    def why_unusable(self) -> str | None:
        if self.target.identity or self.target.ssh_config:
            return None
        config = self._route().config_file
        if config and HOST.encode() in config.read_bytes():
            return None
        for name in (*known_hosts.USER_FILES, *known_hosts.GLOBAL_FILES):
            if any(known_hosts.entries(Path(name).expanduser(), HOST)):
                return None
        return "This computer has not logged in to exe.dev. Run `ssh exe.dev` once in a terminal."

    def check_options(self) -> None:
        super().check_options()
        self._route()
        if isinstance(self.target.network, tuple):
            raise UsageError("exe can't honour a --network list. Use --network true or --network false.")
        if self.target.name is not None and not _NAME.fullmatch(self.target.name):
            raise UsageError(
                "On exe, --name is a host name. Use up to 63 lower-case letters, digits and dashes."
            )

    async def create(self, request: Request) -> Machine:
        if reason := self.why_unusable():
            raise AuthError(reason)
        self.host.reporter.progress("Starting a VM on exe.dev")
        vm = await self._lobby.find(self._vm_name(Machine(request.id)))
        if vm is None:
            # An interrupt must not lose sight of a VM that is being made: `destroy` waits for this.
            self._creating = asyncio.ensure_future(self._make(request.id))
            vm = await asyncio.shield(self._creating)
        elif self._shape and _digest_tag("shape", *self._shape) not in vm.tags:
            raise UsageError(
                f"The VM {vm.name} exists, so its image, CPUs, memory and network are settled. "
                "Leave those options out, or choose another --name."
            )
        if self.target.network is False:
            self.host.reporter.notice("The VM has no internet, but still reaches your exe.dev integrations.")
        machine = _machine(request.id, vm)
        await self._wake(machine, vm)
        return machine

    async def attach(self, machine: Machine) -> None:
        await self.close()  # The connections may be stalled.
        await self._wake(machine, await self._existing(machine))

    async def spawn(self, machine: Machine, argv: Sequence[str]) -> Process:
        if not machine.handle:
            await self.attach(machine)
        try:
            return await self._remote(machine).spawn(argv)
        except ProviderError:
            await self._existing(machine)
            raise

    async def list(self) -> Sequence[Listing]:
        made = [(self._made_as(vm), vm) for vm in await self._lobby.vms()]
        return [Listing(_machine(sandbox_id, vm), vm.status) for sandbox_id, vm in made if sandbox_id]

    async def pause(self, machine: Machine) -> None:
        """A persistent VM runs on, since it may be doing other work."""

        async def attempt() -> None:
            vm = await self._existing(machine)
            if vm.status != "paused":
                await self._lobby.change("pause", vm.name)

        if not machine.persistent:
            await with_retries(attempt)

    async def destroy(self, machine: Machine) -> None:
        """Deletes only a VM that was made for this sandbox."""
        if self._creating:
            await asyncio.gather(self._creating, return_exceptions=True)
        elif not machine.handle and self.why_unusable():
            return
        await self._hang_up(machine)
        await with_retries(lambda: self._delete(machine))

    def terminal_command(self, machine: Machine, argv: Sequence[str]) -> Sequence[str]:
        return self._remote(machine).terminal_command(argv)

    async def close(self) -> None:
        for remote in self._remotes.values():
            await remote.close()
        if "_lobby" in vars(self):
            await self._lobby.remote.close()

    @property
    def _shape(self) -> Sequence[str]:
        """The flags of `new` that the target asks for."""
        target = self.target
        flags = {
            "image": target.image,
            "cpu": target.cpus and math.ceil(target.cpus),
            "memory": target.memory and f"{math.ceil(target.memory / 2**30)}GB",
            "egress": target.network is False and "integrations",
        }
        return [f"--{flag}={value}" for flag, value in flags.items() if value]

    def _vm_name(self, machine: Machine) -> str:
        return machine.handle.get("name") or self.target.name or _throwaway_name(machine.id)

    def _made_as(self, vm: Vm) -> str | None:
        """The id of the sandbox for which this host made the VM. A copy has its tags, but not its name."""
        if not {f"{OWNER_TAG}-{self.host.owner}", _digest_tag("name", vm.name)} <= vm.tags:
            return None
        prefix = f"{ID_TAG}-"
        return next((tag.removeprefix(prefix) for tag in vm.tags if tag.startswith(prefix)), None)

    async def _make(self, sandbox_id: str) -> Vm:
        name = self._vm_name(Machine(sandbox_id))
        tags = [f"{key}-{value}" for key, value in self.tags(sandbox_id).items()]
        tags += [_digest_tag("name", name), _digest_tag("shape", *self._shape)]
        command = ["new", f"--name={name}", "--no-email", *(f"--tag={tag}" for tag in tags), *self._shape]

        async def attempt() -> Vm:
            try:
                return Vm.from_json(await self._lobby.change(*command))
            except (TransientError, ConflictError):
                # Names are unique, so a request whose reply was lost can't be carried out twice.
                vm = await self._lobby.find(name)
                if vm and self._made_as(vm) == sandbox_id:
                    return vm
                raise

        return await with_retries(attempt)

    async def _delete(self, machine: Machine) -> None:
        vm = await self._lobby.find(self._vm_name(machine))
        if vm and self._made_as(vm) == machine.id:
            reply = await self._lobby.change("rm", vm.name)
            if reply.get("failed") and not reply.get("not_found"):
                raise refusal(str(reply.get("errors") or f"{vm.name} was not deleted"))
        elif vm and machine.handle:
            self.host.reporter.notice(
                f"The VM {vm.name} was there before this sandbox, and keeps running. "
                f"To delete it, run: ssh exe.dev rm {vm.name}"
            )

    async def _existing(self, machine: Machine) -> Vm:
        name = self._vm_name(machine)
        if vm := await self._lobby.find(name):
            return vm
        raise SandboxGoneError(f"The VM {name} is no longer on exe.dev: it was deleted or renamed.")

    async def _wake(self, machine: Machine, vm: Vm) -> None:
        """Returns once the VM runs commands."""
        machine.handle = _machine(machine.id, vm).handle
        if command := _WAKING_COMMANDS.get(vm.status):
            self.host.reporter.progress(f"Waking the VM {vm.name}")
            await self._lobby.change(command, vm.name)
        deadline, delay = time.monotonic() + _BOOT_SECONDS, 0.25
        while True:
            try:
                await run_to_end(await self._remote(machine).spawn(["true"]))
                return
            except ProviderError as error:
                if isinstance(error, AuthError) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(delay)
            await self._existing(machine)
            delay = min(delay * 2, 4)

    def _remote(self, machine: Machine) -> Remote:
        address = machine.handle["address"]
        if address not in self._remotes:
            lobby = self._lobby.remote.route
            route = dataclasses.replace(lobby, address=Address.parse(address), shares_key_with=lobby.address)
            self._remotes[address] = Remote(route, self.host.reporter)
        return self._remotes[address]

    async def _hang_up(self, machine: Machine) -> None:
        if remote := self._remotes.pop(machine.handle.get("address", ""), None):
            await remote.close()
