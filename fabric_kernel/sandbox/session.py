"""The host's side of one notebook or program, which outlasts its sandboxes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fabric_kernel.config.folders import find_root, is_home_or_above
from fabric_kernel.config.home import home_folder
from fabric_kernel.config.log import log
from fabric_kernel.config.options import Pair
from fabric_kernel.config.project import Project
from fabric_kernel.config.settings import Settings
from fabric_kernel.config.target import Target
from fabric_kernel.errors import ConfigError
from fabric_kernel.events import Event
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.clock import Clock
from fabric_kernel.sandbox.steps import SandboxStep
from fabric_kernel.sandbox.targets import check_provider_name, settle, why_unusable
from fabric_kernel.workspace import Workspace

if TYPE_CHECKING:
    from fabric_kernel.snapshots import Store


def _connection_mark() -> str:
    """From the key in the connection file that this process was started with. Empty if there is none."""
    for argument in sys.argv[1:]:
        if argument.endswith(".json"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # It is some other file.
                key = json.loads(Path(argument.rpartition("f=")[2]).read_bytes())["key"]
                return key and hashlib.sha256(f"{argument} {key}".encode()).hexdigest()[:16]
    return ""


class HostSession:
    def __init__(
        self, folder: Path, reporter: Reporter, *, workspace: Path | None = None, clock: Clock | None = None
    ) -> None:
        """With `workspace`, sandboxes get that folder in place of the one that `folder` belongs to."""
        self.folder = folder.resolve()
        self.root = find_root(self.folder)
        """Snapshot names, `.env` and package layers belong to this folder."""
        self.reporter = reporter
        self.clock = clock or Clock()
        self.on_step: Event[[SandboxStep]] = Event()
        """Emitted as a step begins, in any of this session's sandboxes."""
        self.notebook = str(self.folder)
        """Whose autosaves these are: the notebook's path, or its folder where the frontend can't tell."""
        self.is_interactive = False
        self.jupyter_environment: dict[str, str] = {}
        """What cells may know of the notebook and its kernel, in every sandbox."""
        """Whether a person's notebook or shell has it, and not a program."""
        self.connection = ""
        """Tells the kernel's connection to its frontend, which a restart keeps, from all others."""
        self._chosen = workspace
        self._workspaces: dict[Path, Workspace] = {}
        self._stand_in: Path | None = None
        self._told_of_isolation = False
        try:
            self.settings = self.project().settings
        except ConfigError:
            self.settings = Settings()  # Resolving a target says what is wrong.

    @classmethod
    def of_this_kernel(cls, reporter: Reporter) -> HostSession:
        """The current folder's, for the notebook that Jupyter named, if it named one."""
        session = cls(Path.cwd(), reporter)
        session.is_interactive = True
        if name := os.environ.get("JPY_SESSION_NAME"):
            session.notebook = str(session.folder / os.path.basename(name))
            session.jupyter_environment["JPY_SESSION_NAME"] = name
        session.connection = _connection_mark()
        return session

    @functools.cached_property
    def store(self) -> Store:
        from fabric_kernel.snapshots import Store

        return Store()

    @contextlib.contextmanager
    def step(self, step: SandboxStep) -> Iterator[None]:
        began = time.monotonic()
        self.on_step.emit(step)
        try:
            yield
        finally:
            log.debug("%s: %.1f ms", step, (time.monotonic() - began) * 1000)

    def project(self) -> Project:
        """As `.fabric` is now."""
        return Project.find(self.folder, check_provider_name)

    async def resolve(self, name: str, options: Iterable[Pair] = ()) -> Target:
        return await self._settle(self._reread().resolve(name, options))

    async def starting_target(self, options: Sequence[Pair] = ()) -> Target:
        """What `FABRIC_PROVIDER` or `.fabric` says, else the most isolated that needs no image."""
        return await self._settle(self._preferred_target(options))

    def _preferred_target(self, options: Sequence[Pair] = ()) -> Target:
        """The starting target, before any engine has been asked whether it can serve `local`."""
        project = self._reread()
        if target := project.starting_target(options):
            return target
        if (project.file or options) and (target := project.resolve("local", options)).image:
            return target
        if (problem := why_unusable("bubblewrap", self.root)) and not self._told_of_isolation:
            self._told_of_isolation = True
            self.reporter.notice(
                f"Cells are not isolated from this computer. {problem} Then run `%fabric handoff local`."
            )
        return project.resolve("subprocess" if problem else "bubblewrap", options)

    def workspace(self, *, on_host: bool) -> Workspace:
        """The folder that a sandbox gets. `on_host` is for cells that see all of this computer anyway."""
        if self._chosen:
            return self.workspace_at(self._chosen, self._chosen)
        if on_host or self.settings.allow_home or not is_home_or_above(self.root):
            return self.workspace_at(self.root, self.folder)
        if self._stand_in is None:
            self._stand_in = home_folder("workspaces", f"{time.strftime('%Y%m%d')}-{os.urandom(3).hex()}")
            self.reporter.notice(
                f"{self.root} is a home or root folder, so the sandbox gets a new empty workspace, "
                f"{self._stand_in}. Move the notebook into a project folder, `%fabric upload` what it "
                "needs, or put `allow_home: true` in a .fabric there."
            )
        return self.workspace_at(self._stand_in, self._stand_in)

    def workspace_at(self, root: Path, folder: Path) -> Workspace:
        if root not in self._workspaces:
            self._workspaces[root] = Workspace(root, folder, self.settings, self.reporter, self._named)
        return self._workspaces[root]

    def close(self) -> None:
        from fabric_kernel.sandbox.lifetime.record import all_records

        while self._workspaces:
            self._workspaces.popitem()[1].close()
        if self._stand_in and all(record.workspace != str(self._stand_in) for record in all_records()):
            with contextlib.suppress(OSError):
                self._stand_in.rmdir()  # Only if cells left nothing there.

    @property
    def _named(self) -> str:
        return "" if self.notebook == str(self.folder) else self.notebook

    def _reread(self) -> Project:
        project = self.project()
        self.settings = project.settings
        for workspace in self._workspaces.values():
            workspace.settings = self.settings
        return project

    async def _settle(self, target: Target) -> Target:
        check_provider_name(target.provider)
        return await settle(target, self.root)
