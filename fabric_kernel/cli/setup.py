"""`setup`: kernelspecs, a local engine and the default image."""

from __future__ import annotations

import asyncio
import os
import platform
import shlex
import shutil
import sys

from fabric_kernel.cli import kernelspecs
from fabric_kernel.cli.doctor import provider_problems
from fabric_kernel.commands.cards import Card, facts
from fabric_kernel.commands.spec import Call, Command, Flag, Result
from fabric_kernel.config.images import default_image
from fabric_kernel.config.target import Target
from fabric_kernel.errors import FabricError, UnavailableError
from fabric_kernel.sandbox.targets import ENGINES, open_provider, why_unusable

_INSTALLERS = {
    "apt-get": ("install", "-y"),
    "dnf": ("install", "-y"),
    "zypper": ("install", "-y"),
    "pacman": ("-S", "--needed", "--noconfirm"),
    "apk": ("add",),
}
_BY_HAND = "To run images, install Docker (https://docs.docker.com/get-docker) or Podman (https://podman.io)."


def _install_command() -> list[str] | None:
    """What installs the engines that this computer lacks, if Fabric knows a way."""
    wanted = [] if any(map(shutil.which, ENGINES)) else ["podman"]
    if sys.platform == "darwin":
        is_recent = platform.machine() == "arm64" and int(platform.mac_ver()[0].partition(".")[0]) >= 26
        command = ["brew", "install", "container" if is_recent else "podman"]
        return command if wanted and shutil.which("brew") else None
    wanted += [] if shutil.which("bwrap") else ["bubblewrap"]
    manager = next(filter(shutil.which, _INSTALLERS), None)
    if not (wanted and manager):
        return None
    return [*(["sudo"] if os.geteuid() else []), manager, *_INSTALLERS[manager], *wanted]


async def _agrees(call: Call, command: str) -> bool:
    reporter = call.session.reporter
    if call.has("yes") or not reporter.can_ask:
        return call.has("yes")
    return (await reporter.ask(f"Install a local engine with `{command}`? [y/N] ")).lower() in ("y", "yes")


async def _offer_engine(call: Call) -> list[str]:
    """Returns what is left to say."""
    if (command := _install_command()) is None:
        return []
    line = shlex.join(command)
    if not await _agrees(call, line):
        return [f"To get a local engine, run `{line}`, or `fabric setup --yes`."]
    call.supervisor.frontend.end_progress()
    if await (await asyncio.create_subprocess_exec(*command, stdout=2)).wait():
        raise UnavailableError(f"`{line}` failed. Mend that, then run `fabric setup` again.")
    return [f"Ran `{line}`."]


async def _pull(call: Call, engine: str) -> str:
    from fabric_kernel.providers.containers.base import ContainerProvider

    provider, image = open_provider(Target(engine), call.session.root, call.session.reporter), default_image()
    assert isinstance(provider, ContainerProvider)
    if await provider.find_image(image) is None:
        await provider.pull(image)
    return image


async def _setup(call: Call) -> Result:
    root = call.session.root
    prefix = sys.prefix if call.has("sys-prefix") else call.get("prefix")
    skipped = {name: why for name in kernelspecs.PROVIDERS if (why := why_unusable(name, root))}
    usable = [None, *(name for name in kernelspecs.PROVIDERS if name not in skipped)]
    installed = {kernelspecs.name_for(name): kernelspecs.install(name, prefix) for name in usable}
    notes = [f"{kernelspecs.name_for(name)} was left out: {why}" for name, why in skipped.items()]
    notes += await _offer_engine(call)
    call.session.reporter.progress("Looking for an engine")
    problems = await provider_problems(["bubblewrap", *ENGINES], root)
    engines = [name for name, why in problems.items() if not why]
    image = None
    if not (engine := next((name for name in engines if name in ENGINES), None)):
        notes += [str(problems[name]) for name in ENGINES if shutil.which(name)] or [_BY_HAND]
    elif not call.has("no-pull"):
        try:
            image = await _pull(call, engine)
        except FabricError as error:
            notes.append(f"{error} Fabric tries again when the image is first used.")
    summary = facts(
        kernels=", ".join(installed),
        installed_in=os.path.dirname(installed["fabric"]),
        engines=", ".join(engines) or "none, so local cells are not isolated",
        image=image,
    )
    data = {"kernelspecs": installed, "skipped": skipped, "engines": engines, "image": image, "notes": notes}
    return Result(data, Card("Fabric is set up: choose its kernel in Jupyter", [summary], notes))


COMMANDS = (
    Command(
        "setup",
        "install the kernelspecs, get a local engine and pull the default image",
        _setup,
        flags=(
            Flag("user", "install the kernelspecs for this user, which is the default"),
            Flag("sys-prefix", "install them in this Python environment"),
            Flag("prefix", "install them under this folder", "FOLDER"),
            Flag("yes", "install a missing engine without asking", aliases=("-y",)),
            Flag("no-pull", "leave out the image"),
        ),
    ),
)
