"""Short names for images."""

from __future__ import annotations

import sys

_ALIASES = {
    "ubuntu": "ubuntu:latest",
    "alpine": "alpine:latest",
    "bare": "alpine:latest",
    "debian": "debian:latest",
    "fedora": "fedora:latest",
    "bun": "oven/bun:latest",
    "node": "node:22",
    "python": "python:3.12",
}


def resolve_image(name: str) -> str:
    """The image that an alias stands for. Any other name passes through."""
    alias = name.lower()
    if alias in ("arch", "omarchy"):
        import platform

        # The official image has no arm64 build.
        on_arm = platform.machine().lower() in ("arm64", "aarch64")
        return "lopsided/archlinux:latest" if on_arm else "archlinux:latest"
    return _ALIASES.get(alias, name)


def default_image() -> str:
    """The Python image of this computer's version, so that state moves in and out unchanged."""
    return f"python:{sys.version_info.major}.{sys.version_info.minor}"


def takes_oci_images(provider: str) -> bool:
    """False where there are no images, or where `--image` names one of the service's own templates."""
    return provider not in {
        "subprocess",
        "bubblewrap",
        "ssh",
        "slurm",
        "command",
        "e2b",
        "vercel",
        "boxd",
        "sbx",
        "azure-container-apps",
        "cloudflare",
        "firecracker",
    }
