"""Engines with Docker's command line, which can keep what was installed as an image."""

from __future__ import annotations

import csv
import dataclasses
import io
import os
import re
import sys
from abc import abstractmethod
from collections.abc import Sequence

from fabric_kernel.config.target import Mount
from fabric_kernel.errors import ProviderError, SandboxGoneError, UsageError
from fabric_kernel.providers.cli_base import DOWNLOAD_SECONDS
from fabric_kernel.providers.containers.base import HOME, INSTALLER_CAPABILITIES, ROOT, ContainerProvider
from fabric_kernel.providers.containers.recipe import Recipe
from fabric_kernel.providers.contract import ID_TAG, OWNER_TAG, Listing, Machine, Request
from fabric_kernel.reporter import format_bytes

_MISSING = re.compile("no such (image|container|object)|image not known|no container with", re.IGNORECASE)
_ROOT_IS_THE_USER = re.compile(r'name=rootless|"rootless": ?true|Docker Desktop')
# Older Podmans say "Up 2 minutes ago".
_STATUSES = {"running": "running", "up": "running", "paused": "paused", "created": "starting"}
_KILLED = 137
_CONFINEMENT = (
    "--pull=never",
    "--no-healthcheck",
    "--stop-signal=KILL",
    "--security-opt=no-new-privileges",
    # Under SELinux the other way to read a mount is to relabel the user's files.
    "--security-opt=label=disable",
)


def is_ordinary_linux_user() -> bool:
    """Whether file ownership needs care: elsewhere the engine maps it, and root may read anything."""
    return sys.platform == "linux" and os.getuid() != 0


class DockerLikeProvider(ContainerProvider):
    options = frozenset({"image", "cpus", "memory", "gpu", "network", "mount"})
    status_arguments = ("ps", "--quiet", "--last=1")
    run_flags: Sequence[str] = ()
    _facts: str | None = None

    def check_options(self) -> None:
        super().check_options()
        if self.target.gpu is not None and not re.fullmatch(r"all|[1-9][0-9]?", self.target.gpu):
            raise UsageError(f"{self.name} uses this computer's GPUs. Give --gpu all, or how many.")

    @abstractmethod
    def gpu_flags(self, wanted: str) -> Sequence[str]:
        """The flags of `run` that give a container `all` GPUs, or that many."""

    def mount_flag(self, mount: Mount) -> str:
        fields = ["type=bind", f"source={mount.source}", f"target={mount.destination}"]
        line = io.StringIO()
        csv.writer(line).writerow([*fields, "readonly=true"] if mount.read_only else fields)
        return "--mount=" + line.getvalue().removesuffix("\r\n")

    async def find_image(self, name: str) -> str | None:
        return (await self._call_if_there("image", "inspect", "--format={{.Id}}", name)).strip() or None

    async def prepared_name(self, image: str, recipe: Recipe) -> str:
        return recipe.image_name(image, await self._user())

    async def _user(self) -> str:
        """The ids in a container whose files belong to this computer's user."""
        if not is_ordinary_linux_user() or _ROOT_IS_THE_USER.search(await self.engine_facts()):
            return ROOT
        return f"{os.getuid()}:{os.getgid()}"

    async def engine_facts(self) -> str:
        """The engine's description of itself, as JSON."""
        if self._facts is None:
            self._facts = await self.call("info", "--format={{json .}}")
        return self._facts

    async def start_sandbox(self, request: Request, image: str) -> None:
        user = await self._user()
        # The default /dev/shm is too small for data loaders, and root's tar would try to give files away.
        flags = [*_CONFINEMENT, *self.run_flags, f"--user={user}", "--shm-size=1g"]
        flags += ["--env=TAR_OPTIONS=--no-same-owner", *self._resource_flags()]
        if user != ROOT:
            flags += [f"--group-add={group}" for group in os.getgroups()]
        capabilities = INSTALLER_CAPABILITIES if user == ROOT else ()
        await self.start(request.id, image, request.mounts, flags, capabilities)
        if user != ROOT:
            # Many programs fail for a user without a name.
            entry = f"fabric:x:{user}::{HOME}:/bin/sh"
            script = f"id -un {user.partition(':')[0]} || echo {entry} >> /etc/passwd || true"
            await self.call("exec", f"--user={ROOT}", request.id, "sh", "-c", script)

    def _resource_flags(self) -> Sequence[str]:
        target = self.target
        return [
            *([f"--cpus={target.cpus:g}"] if target.cpus else []),
            *([f"--memory={target.memory}", f"--memory-swap={target.memory}"] if target.memory else []),
            *(self.gpu_flags(target.gpu) if target.gpu else []),
        ]

    async def prepare(self, name: str, image: str, recipe: Recipe) -> str:
        """Run the recipe in a throwaway container, and keep the result as an image.

        The container takes the sandbox's name, so `destroy` removes it after a failure or a crash.
        """
        mounts, user = recipe.workspace, await self._user()
        if user != ROOT:
            # Setup runs as the host's own root here, which must not write among the user's files.
            mounts = tuple(dataclasses.replace(mount, read_only=True) for mount in mounts)
        flags = [*_CONFINEMENT, *self.run_flags, f"--user={ROOT}", *self._resource_flags()]
        await self.start(name, image, mounts, flags, INSTALLER_CAPABILITIES)
        await self.install(name, recipe)
        await self.call("exec", name, "sh", "-c", f'chown -R {user} "$HOME"')
        # Named only now, since the commands may have written files that the name depends on.
        prepared = await self.prepared_name(image, recipe)
        self.host.reporter.progress("Saving the image for next time")
        unlabelled = [f"--change=LABEL {tag}=none" for tag in self.tags(name)]
        # `commit` would pause a running container, which rootless engines on cgroup v1 can't do.
        await self.call("stop", name)
        await self.call("commit", *unlabelled, name, prepared, seconds=DOWNLOAD_SECONDS)
        await self.remove_container(name)
        return prepared

    async def attach(self, machine: Machine) -> None:
        facts = "{{.State.Status}} {{.State.OOMKilled}} {{.State.ExitCode}} {{.HostConfig.Memory}}"
        reply = await self._call_if_there("container", "inspect", f"--format={facts}", machine.id)
        if not reply:
            raise SandboxGoneError(f"The container {machine.id} was removed.")
        status, out_of_memory, code, limit = reply.split()
        if status == "paused":
            await self.call("unpause", machine.id)
        elif status != "running":
            if out_of_memory == "true":
                allowed = f" (its limit was {format_bytes(int(limit))})" if int(limit) else ""
                cause = f"ran out of memory{allowed}. Start another with more --memory"
            elif int(code) == _KILLED:
                cause = f"was killed: by `{self.program} stop`, or because it ran out of memory"
            else:
                cause = f"has stopped, with exit code {code}"
            raise SandboxGoneError(f"The container {machine.id} {cause}.")

    async def remove_container(self, name: str) -> None:
        await self._call_if_there("rm", "--force", "--volumes", name)

    async def list(self) -> Sequence[Listing]:
        filters = [f"--filter=label={OWNER_TAG}={self.host.owner}", f"--filter=label={ID_TAG}"]
        reply = await self.call("ps", "--all", *filters, "--format={{.Names}} {{.State}}")
        rows = [line.lower().split() for line in reply.splitlines()]
        return [Listing(Machine(name), _STATUSES.get(state, "stopped")) for name, state, *_ in rows]

    async def _call_if_there(self, *arguments: str) -> str:
        """The reply, or "" if the image or container does not exist."""
        try:
            return await self.call(*arguments)
        except ProviderError as error:
            if _MISSING.search(str(error)):
                return ""
            raise
