"""A smolvm micro-VM on this computer. Experimental."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence

from fabric_kernel.errors import SandboxGoneError, UnavailableError, UsageError
from fabric_kernel.providers.cli_base import CliProvider, mebibytes
from fabric_kernel.providers.contract import ID_TAG, OWNER_TAG, Listing, Machine, Request

_STATUSES = {"running": "running", "created": "starting", "frozen": "paused"}


class SmolvmProvider(CliProvider):
    name = "smolvm"
    summary = "a smolvm micro-VM on this computer (experimental)"
    options = frozenset({"image", "cpus", "memory", "network"})
    program = "smolvm"
    install_hint = "Install it from the smol-machines/smolvm project."
    symptoms = (
        ("kvm|hypervisor", UnavailableError, "smolvm needs hardware virtualization that you may use."),
    )

    def check_options(self) -> None:
        super().check_options()
        self.require_whole_cpus()
        if isinstance(self.target.network, tuple) and any("*" in host for host in self.target.network):
            raise UsageError("smolvm takes no wildcards in --network. Name each host.")

    def command(self, *arguments: str) -> Sequence[str]:
        return super().command("machine", *arguments)

    async def create(self, request: Request) -> Machine:
        name, target = f"--name={request.id}", self.target
        flags = [f"--label={tag}={value}" for tag, value in self.tags(request.id).items()]
        flags += [f"--cpus={target.cpus:g}"] if target.cpus else []
        flags += [f"--mem={mebibytes(target.memory)}"] if target.memory else []
        flags += [] if target.network is False else ["--net"]
        flags += map(_allow_flag, target.network if isinstance(target.network, tuple) else ())
        activity = f"Starting {self.image} in smolvm"
        await self.follow(activity, "create", name, f"--image={self.image}", *flags, failure=self.failure)
        await self.follow(activity, "start", name, failure=self.failure)
        return Machine(request.id)

    def exec_arguments(self, machine: Machine, *, terminal: bool) -> Sequence[str]:
        return ["exec", f"--name={machine.id}", "-it" if terminal else "-i", "--"]

    async def attach(self, machine: Machine) -> None:
        found = await self.find(machine)
        if found is None or found.status != "running":
            raise SandboxGoneError(f"The VM {machine.id} {'has stopped' if found else 'was deleted'}.")

    async def destroy(self, machine: Machine) -> None:
        await self.wait_for_creation("create", f"--name={machine.id}")
        await self.remove(machine, "delete", f"--name={machine.id}", "--force")

    async def list(self) -> Sequence[Listing]:
        return [
            Listing(Machine(entry["labels"][ID_TAG]), _STATUSES.get(entry["state"], "stopped"))
            for entry in await self.call_json("ls", "--json") or ()
            if entry.get("labels", {}).get(OWNER_TAG) == self.host.owner
        ]


def _allow_flag(destination: str) -> str:
    try:
        return f"--allow-cidr={ipaddress.ip_network(destination, strict=False)}"
    except ValueError:
        return f"--allow-host={destination}"
