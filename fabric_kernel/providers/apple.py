"""Apple's `container`: each container is a small virtual machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fabric_kernel.config.target import Mount
from fabric_kernel.errors import ProviderError, SandboxGoneError, UnavailableError, UsageError
from fabric_kernel.providers.cli_base import mebibytes
from fabric_kernel.providers.containers import ContainerProvider
from fabric_kernel.providers.containers.base import INSTALLER_CAPABILITIES, ROOT
from fabric_kernel.providers.containers.recipe import Recipe
from fabric_kernel.providers.contract import OWNER_TAG, Listing, Machine, Request

# The engine's own default, 1 GiB, is too little for a notebook. Memory is taken only as it is used.
_DEFAULT_MEMORY = 4 << 30


class AppleContainerProvider(ContainerProvider):
    name = "container"
    summary = "an Apple container on this Mac"
    options = frozenset({"image", "cpus", "memory", "network", "mount"})
    program = "container"
    install_hint = "Install Apple's `container`, which needs macOS 26 and Apple silicon."
    symptoms = (
        ("XPC connection|not running and|system start", UnavailableError, "Run `container system start`."),
    )
    status_arguments = ("system", "status")

    def check_options(self) -> None:
        super().check_options()
        self.require_whole_cpus()

    def mount_flag(self, mount: Mount) -> str:
        for path in (mount.source, mount.destination):
            if ":" in path:
                raise UsageError(f"Apple's `container` can't mount {path}, as it has a colon. Rename it.")
        return f"--volume={mount.source}:{mount.destination}{':ro' if mount.read_only else ''}"

    async def find_image(self, name: str) -> str | None:
        try:
            return name if await self.call_json("image", "inspect", name) else None
        except UnavailableError:
            raise
        except ProviderError:
            return None

    async def start_prepared(self, request: Request, image: str, recipe: Recipe) -> None:
        """This engine can't commit a container, so the recipe runs in each sandbox."""
        flags = [f"--user={ROOT}", f"--memory={mebibytes(self.target.memory or _DEFAULT_MEMORY)}M"]
        flags += [f"--cpus={self.target.cpus:g}"] if self.target.cpus else []
        await self.start(request.id, image, request.mounts, flags, INSTALLER_CAPABILITIES)
        await self.install(request.id, recipe)

    async def attach(self, machine: Machine) -> None:
        found = await self.find(machine)
        if found is None or found.status != "running":
            raise SandboxGoneError(f"The container {machine.id} {'has stopped' if found else 'was removed'}.")

    async def remove_container(self, name: str) -> None:
        await self.remove(Machine(name), "rm", "--force", name)

    async def list(self) -> Sequence[Listing]:
        return [
            Listing(Machine(entry["configuration"]["id"]), _status(entry))
            for entry in await self.call_json("ls", "--all", "--format", "json") or ()
            if entry["configuration"].get("labels", {}).get(OWNER_TAG) == self.host.owner
        ]


def _status(entry: dict[str, Any]) -> str:
    # A string before version 1, an object since.
    state = entry["status"] if isinstance(entry["status"], str) else entry["status"]["state"]
    return "running" if state == "running" else "stopped"
