"""Profiles: an image and read-only mounts for a kind of project, and the file that `fabric init` writes."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.config.images import resolve_image, takes_oci_images
from fabric_kernel.config.options import Pair
from fabric_kernel.config.quantities import quoted
from fabric_kernel.config.target import LOCAL_ISOLATED
from fabric_kernel.errors import UsageError, did_you_mean


class Profile(NamedTuple):
    name: str
    image: str
    mounts: tuple[str, ...]

    def options(self, provider: str, root: Path) -> list[Pair]:
        """The part of the profile that this provider and this workspace have a use for."""
        options = [("image", self.image)] if takes_oci_images(provider) else []
        if provider in LOCAL_ISOLATED:
            options += [("mount", f"{path}:ro") for path in self.mounts if os.path.exists(root / path)]
        return options


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("minimal", resolve_image("alpine"), (".",)),
        Profile("node", resolve_image("node"), ("src", "package.json")),
        Profile("python", resolve_image("python"), ("src", "requirements.txt")),
        Profile("bun", resolve_image("bun"), ("src", "package.json")),
    )
}

_EXAMPLES = """
# image: python:3.12
# mount: ./data:/workspace/data:ro
# setup: pip install -r requirements.txt
# env: MODE=development
# network: false

# These reach outside the workspace, so they need `fabric allow`.
# env: HF_TOKEN
# target: gpu ssh://lab --python 3.12
"""


def find_profile(name: str) -> Profile:
    if profile := PROFILES.get(name.lower()):
        return profile
    fix = did_you_mean(name, PROFILES) or f" Choose one of {', '.join(PROFILES)}."
    raise UsageError(f"There is no profile {quoted(name)}.{fix}")


def template(profile: str | None = None) -> str:
    """The text of a new `.fabric`."""
    choice = f"profile: {find_profile(profile).name}" if profile else "# profile: python"
    heading = "# Fabric's settings. The folder that holds this file is the workspace."
    return f"{heading}\n{choice}\n# provider: local\n{_EXAMPLES}"
