"""Apple's `container`: each container is a small virtual machine."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fabric_kernel.config.target import Mount
from fabric_kernel.errors import ProviderError, SandboxGoneError, UnavailableError, UsageError
from fabric_kernel.providers.cli_base import mebibytes
from fabric_kernel.providers.containers import ContainerProvider
from fabric_kernel.providers.containers.base import HOME, INSTALLER_CAPABILITIES, ROOT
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
        return name if await self._describe_image(name) else None

    async def _describe_image(self, name: str) -> Any:
        try:
            return await self.call_json("image", "inspect", name)
        except UnavailableError:
            raise
        except ProviderError:
            return None

    async def prepared_name(self, image: str, recipe: Recipe) -> str:
        return recipe.image_name(json.dumps(await self._describe_image(image), sort_keys=True))

    async def prepare(self, name: str, image: str, recipe: Recipe) -> str | None:
        """This engine can't commit a container. Its builder has no mounts, and always has a network."""
        if recipe.workspace or recipe.forwarded_names or self.target.is_offline:
            return None
        prepared = await self.prepared_name(image, recipe)
        lines = [f"FROM {image}", f"USER {ROOT}", f"ENV HOME={HOME}", "RUN mkdir -p $HOME"]
        for _, script, _ in self.steps(recipe):
            lines.append("RUN " + json.dumps(["sh", "-c", recipe.exports({}) + script]))
        with tempfile.TemporaryDirectory(prefix="fabric-") as folder:
            Path(folder, "Dockerfile").write_text("\n".join(lines))
            arguments = ("build", "--progress=plain", f"--tag={prepared}", folder)
            try:
                await self.follow(f"Preparing {self.image}", *arguments, failure=self.failure)
            except ProviderError:
                return None  # Installing in the sandbox then either works, or says which step fails and why.
        return prepared

    async def start_sandbox(self, request: Request, image: str) -> None:
        flags = [f"--user={ROOT}", f"--memory={mebibytes(self.target.memory or _DEFAULT_MEMORY)}M"]
        flags += [f"--cpus={self.target.cpus:g}"] if self.target.cpus else []
        await self.start(request.id, image, request.mounts, flags, INSTALLER_CAPABILITIES)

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
