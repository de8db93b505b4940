"""Docker Engine and Docker Desktop."""

from __future__ import annotations

from collections.abc import Sequence

from fabric_kernel.errors import ProviderError, TransientError, UnavailableError
from fabric_kernel.providers.containers import DockerLikeProvider


class DockerProvider(DockerLikeProvider):
    name = "docker"
    summary = "a Docker container on this computer"
    program = "docker"
    install_hint = "Install Docker Engine or Docker Desktop."
    symptoms = (
        (
            "permission denied while trying to connect",
            UnavailableError,
            "Join the `docker` group and log in again, or use rootless Docker.",
        ),
        (
            "cannot connect to the docker|error during connect|failed to connect to the docker",
            UnavailableError,
            "Start Docker Desktop, or run `sudo systemctl start docker`.",
        ),
        ("removal of container .* in progress", TransientError, "Try again."),
        ("could not select device driver", UnavailableError, "--gpu needs the NVIDIA Container Toolkit."),
        (
            "bind source path does not exist|mounts denied",
            ProviderError,
            "The engine must run on this computer, and be allowed to share that folder.",
        ),
    )

    def gpu_flags(self, wanted: str) -> Sequence[str]:
        return [f"--gpus={wanted}"]
