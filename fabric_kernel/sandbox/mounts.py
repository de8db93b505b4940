"""What a local sandbox sees of this computer, and where."""

from __future__ import annotations

import asyncio
import dataclasses
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from fabric_kernel.config.home import home_folder, private_folders
from fabric_kernel.config.mounts import OWN_FOLDER, existing_source, is_within
from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Mount, Target
from fabric_kernel.config.values import WORKSPACE
from fabric_kernel.errors import UsageError
from fabric_kernel.link import Destination
from fabric_kernel.link.bundle import PACKAGE, agent_sources
from fabric_kernel.packages import Layers
from fabric_kernel.proxy.placeholders import placeholders
from fabric_kernel.sandbox.scratch import is_scratch
from fabric_kernel.workspace import Workspace
from fabric_kernel.workspace.dotenv import COPY, DotenvView

_PACKAGE = f"{OWN_FOLDER}/code/fabric_kernel"


async def plan_local(
    target: Target, workspace: Workspace, layers: Layers, private: Path
) -> tuple[tuple[Mount, ...], Destination]:
    """The mounts, outer folders first, and how the agent finds its way among them."""
    private.mkdir(mode=0o700, exist_ok=True)
    # With a private workspace, what the sandbox installs is private too.
    layer = private.with_name("layer") if is_scratch(workspace.root) else layers.writable
    layer.mkdir(exist_ok=True)
    # The store's packs are linked here, so a sandbox must never be able to write to it.
    (lent := private.with_name("lent")).mkdir(exist_ok=True)
    own = {"private": private, "base": layers.base, "layer": layer}
    root = str(workspace.root)
    if target.provider == "subprocess":
        folders = {name: str(path) for name, path in own.items()} | {"workspace": root}
        return (), Destination((await layers.host_interpreter())[0], str(PACKAGE), folders)

    folders = {name: f"{OWN_FOLDER}/{name}" for name in own} | {"workspace": WORKSPACE}
    fabric = [Mount(str(path), folders[name], read_only=name == "base") for name, path in own.items()]
    fabric.append(Mount(str(lent), f"{OWN_FOLDER}/{lent.name}", read_only=True))
    code = PACKAGE
    if sys.platform == "darwin" and not code.is_relative_to(Path.home()):
        # An engine's virtual machine sees only the folders that are shared with it, and Homebrew's is not.
        await asyncio.to_thread(_copy_agent, code := private.with_name("code"))
    fabric.append(Mount(str(code), _PACKAGE, read_only=True))
    shared = _with_guards([Mount(root, WORKSPACE), *_checked(target.mount)], workspace)
    shared = DotenvView(workspace.root, private).cover(
        shared, placeholders(target, Secrets(layers.workspace))
    )
    if target.provider != "bubblewrap":
        # Only bubblewrap can cover a later `.env`, and engines on macOS may fail at a mount of one file.
        if not (workspace.root / ".env").is_file():
            shared = [mount for mount in shared if mount.destination != COPY]
        return (*shared, *fabric), Destination(target.python or "", _PACKAGE, folders)

    # With the workspace at its own path too, absolute paths and an environment inside it work.
    python, needed = await layers.host_interpreter()
    outside = [Mount(str(path), str(path), True) for path in needed if not path.is_relative_to(root)]
    twins = [_moved(mount, root) for mount in shared if is_within(mount.destination, WORKSPACE)]
    mounts = (*_with_guards(outside, workspace), *shared, *(twins if root != WORKSPACE else ()), *fabric)
    return mounts, Destination(python, _PACKAGE, folders | {"workspace": root})


def _copy_agent(folder: Path) -> None:
    for source in agent_sources():
        (copy := folder / source.relative_to(PACKAGE)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)


def _checked(mounts: Sequence[Mount]) -> list[Mount]:
    for mount in mounts:
        if is_within(mount.destination, OWN_FOLDER) or mount.destination == "/":
            raise UsageError(f"Fabric needs {mount.destination} for itself. Choose another destination.")
        existing_source(mount)
    return sorted(mounts, key=lambda mount: len(PurePosixPath(mount.destination).parts))


def _with_guards(mounts: Sequence[Mount], workspace: Workspace) -> list[Mount]:
    """Each mount, followed by what keeps the host's own files within it read-only or out of sight."""
    protected = {*workspace.protected_paths(), PACKAGE}
    guarded = []
    for mount in mounts:
        guarded.append(mount)
        source = Path(mount.source).resolve()
        for path in sorted(protected):
            if not mount.read_only and path.is_relative_to(source):
                guarded.append(Mount(str(path), _join(mount.destination, path.relative_to(source)), True))
        for path in private_folders(source):
            nothing = str(home_folder("empty"))
            path.mkdir(exist_ok=True)  # Or the sandbox could be the first to make it.
            guarded.append(Mount(nothing, _join(mount.destination, path.relative_to(source)), True))
    return guarded


def _join(folder: str, relative: Path) -> str:
    return str(PurePosixPath(folder, relative.as_posix()))


def _moved(mount: Mount, root: str) -> Mount:
    return dataclasses.replace(mount, destination=root + mount.destination.removeprefix(WORKSPACE))
