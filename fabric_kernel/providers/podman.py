"""Podman, rootless or not."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from fabric_kernel.errors import UnavailableError, UsageError
from fabric_kernel.providers.containers import DockerLikeProvider
from fabric_kernel.providers.containers.docker_like import is_ordinary_linux_user
from fabric_kernel.providers.contract import Machine, Request


class PodmanProvider(DockerLikeProvider):
    name = "podman"
    summary = "a Podman container on this computer"
    program = "podman"
    install_hint = "Install Podman."
    symptoms = (
        ("(cannot|unable to) connect to podman", UnavailableError, "Run `podman machine start`."),
        ("newuidmap.*not found", UnavailableError, "Install the package `uidmap`."),
        (
            "insufficient UIDs or GIDs",
            UnavailableError,
            "Give your user a range in /etc/subuid and /etc/subgid, then run `podman system migrate`.",
        ),
        ("init binary|catatonit", UnavailableError, "Install the package `catatonit`."),
        (
            r"nvidia\.com/gpu",
            UnavailableError,
            "--gpu needs the NVIDIA Container Toolkit, and `nvidia-ctk cdi generate`.",
        ),
    )
    # Podman would pass on the host's proxy variables, passwords and all.
    run_flags: Sequence[str] = ("--http-proxy=false",)

    async def create(self, request: Request) -> Machine:
        host = json.loads(await self.engine_facts())["host"] if is_ordinary_linux_user() else None
        if host and host["security"]["rootless"]:
            self._refuse_ignored_limits(host["cgroupControllers"] or ())
            if not host["serviceIsRemote"]:
                # A user namespace can't name the user's other groups, but it can keep them.
                self.run_flags = (*PodmanProvider.run_flags, "--group-add=keep-groups")
        return await super().create(request)

    def _refuse_ignored_limits(self, controllers: Sequence[str]) -> None:
        """Rootless Podman on cgroup v1 accepts a limit, and then runs without it."""
        for option, controller in (("cpus", "cpu"), ("memory", "memory")):
            if getattr(self.target, option) and controller not in controllers:
                raise UsageError(
                    f"Rootless Podman can't enforce --{option} here: that needs cgroup v2, with the "
                    f"`{controller}` controller delegated to your user. Leave --{option} out, or set that up."
                )

    def gpu_flags(self, wanted: str) -> Sequence[str]:
        devices = [wanted] if wanted == "all" else map(str, range(int(wanted)))
        return [f"--device=nvidia.com/gpu={device}" for device in devices]

    def pull_name(self, image: str) -> str:
        """Podman has no default registry, so give short names Docker's meaning."""
        return image if re.match(r"(localhost|[^/]*[.:][^/]*)/", image) else f"docker.io/{image}"

    def exec_arguments(self, machine: Machine, *, terminal: bool) -> Sequence[str]:
        # Even without a terminal, the bytes of Ctrl-P Ctrl-Q would end the stream.
        verb, *rest = super().exec_arguments(machine, terminal=terminal)
        return [verb, "--detach-keys=", *rest]
