"""Builds a base layer: what Fabric needs and the interpreter lacks."""

from __future__ import annotations

import asyncio
import contextlib
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from fabric_kernel.common.packages import placement
from fabric_kernel.common.packages.distribution import Distribution
from fabric_kernel.common.packages.installer import InstallError
from fabric_kernel.common.packages.interpreter import OLDEST_IPYKERNEL
from fabric_kernel.errors import SandboxError
from fabric_kernel.packages.entries import Entry
from fabric_kernel.packages.installation import Installation
from fabric_kernel.packages.platforms import Platform
from fabric_kernel.packages.sources import Deliver, HostCopies, HostIndex, SandboxIndex, Source

_ESSENTIAL = {"ipykernel": "ipykernel>={}.{},<8".format(*OLDEST_IPYKERNEL), "pyzmq": "pyzmq"}


async def build_there(installation: Installation, platform: Platform, needs: list[str], online: bool) -> None:
    await _gather(platform, needs, installation.send, [SandboxIndex(installation)] if online else [])
    await installation.commit_base(platform.base_name(needs))


async def build_here(bases: Path, platform: Platform, needs: list[str]) -> None:
    """For local sandboxes, which share their bases and so must have no part in making one."""
    scratch = placement.new_scratch(str(bases))
    draft = str(Path(scratch, "base"))

    async def deliver(distributions: Sequence[Distribution]) -> dict[str, Entry]:
        await asyncio.to_thread(placement.place_in_base, distributions, draft, copy=True)
        return {}

    try:
        Path(draft).mkdir()
        await _gather(platform, needs, deliver, [])
        if platform.minor == "{}.{}".format(*sys.version_info):
            await _compile(draft)
        placement.publish_base(draft, str(bases / platform.base_name(needs)))
    except OSError as error:
        raise SandboxError(f"Can't write Fabric's packages to {bases}: {error.strerror}.") from error
    finally:
        await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)


async def _gather(platform: Platform, needs: list[str], deliver: Deliver, in_sandbox: list[Source]) -> None:
    # The host's own copies are the quickest, and give cells the IPython that the user knows.
    own, downloads = await asyncio.to_thread(HostCopies, platform, deliver), HostIndex(platform, deliver)
    for need in needs:
        if need not in _ESSENTIAL:
            await _from_any([own, downloads, *in_sandbox], need)
        elif not await _from_any([own, *in_sandbox, downloads], _ESSENTIAL[need]):
            there = f"there, {in_sandbox[0].complaint}; " if in_sandbox else ""
            raise SandboxError(
                f"The sandbox's {platform.label} lacks {need}, and it can't be had ({there}"
                f"on this computer, {downloads.complaint}). Give either one a package index, "
                f"or use --python or --image to choose a Python that has {need}."
            )


async def _from_any(sources: list[Source], requirement: str) -> bool:
    for source in sources:
        if not source.unusable:
            with contextlib.suppress(InstallError):
                await source.fetch([requirement], dependencies=True)
                return True
    return False


async def _compile(folder: str) -> None:
    """The sandbox can't write bytecode there, and would compile IPython at every start."""
    command = [sys.executable, "-I", "-m", "compileall", "-qq", "-j0", "-x", r"_vendored|/tests?/", folder]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        await asyncio.to_thread(child.wait)
    finally:
        child.kill()
