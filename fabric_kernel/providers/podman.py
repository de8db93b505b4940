"""Podman, rootless or not."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fabric_kernel.errors import UnavailableError
from fabric_kernel.providers.containers import DockerLikeProvider
from fabric_kernel.providers.contract import Machine


class PodmanProvider(DockerLikeProvider):
    name = "podman"
    summary = "a Podman container on this computer"
    program = "podman"
    install_hint = "Install Podman."
    symptoms = (
        ("(cannot|unable to) connect to podman", UnavailableError, "Run `podman machine start`."),
        ("init binary|catatonit", UnavailableError, "Install the package `catatonit`."),
        (
            r"nvidia\.com/gpu",
            UnavailableError,
            "--gpu needs the NVIDIA Container Toolkit, and `nvidia-ctk cdi generate`.",
        ),
    )
    # Podman would pass on the host's proxy variables, passwords and all.
    run_flags = ("--http-proxy=false",)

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
