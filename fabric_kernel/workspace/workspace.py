"""One notebook's workspace on the host. It lives across that notebook's sandboxes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fabric_kernel.common.files.patterns import Patterns
from fabric_kernel.common.files.rules import IGNORE_FILE, IGNORED, NOTEBOOK, Rules, is_notebook
from fabric_kernel.common.files.stamps import Stamp, parents, walk
from fabric_kernel.config.home import private_folders
from fabric_kernel.config.settings import Settings
from fabric_kernel.config.target import DataLink
from fabric_kernel.config.text import read_text
from fabric_kernel.errors import ConfigError
from fabric_kernel.reporter import Reporter
from fabric_kernel.workspace import memory, protection
from fabric_kernel.workspace.authorship import Authorship, look
from fabric_kernel.workspace.notices import Notices

if TYPE_CHECKING:
    pass

_DOUBTS = "an ignore file that a cell wrote"
_compiled = functools.lru_cache(4)(Patterns)


class Workspace:
    def __init__(
        self, root: Path, folder: Path, settings: Settings, reporter: Reporter, notebook: str = ""
    ) -> None:
        """`notebook` names the notebook across its kernels, so that a restore knows their writes too."""
        self.root, self.folder, self.settings, self.reporter = root, folder, settings, reporter
        self.relative_folder = folder.relative_to(root).as_posix()
        self.notebook = notebook
        self.notices = Notices(reporter)
        self.authorship = Authorship(root, notebook)
        self.carried: set[str] = set()
        """What travels against the rules: ignored paths that cells or uploads wrote, and named notebooks."""
        self.forced: dict[str, Stamp | None] = {}
        """Versions and deletions that the user asked for, as by a restore. No open file holds them back."""
        self._ignore_file = os.path.join(root, IGNORE_FILE)

    @property
    def written(self) -> set[str]:
        """The files that this notebook's cells wrote or deleted, and that nobody has changed since."""
        writes = self.authorship.current()
        return {path for path, write in writes.items() if not (write.stamp and write.stamp.is_folder)}

    def protected_paths(self) -> list[Path]:
        """What exists in the workspace that a local sandbox may only read."""
        return protection.protected(self.root, self.folder)

    def hidden_paths(self) -> list[Path]:
        """What in the workspace a local sandbox must not see."""
        return private_folders(self.root)

    def rules(self, links: Iterable[DataLink] = (), *, with_ignore_file: bool = True) -> Rules:
        """As `.fabricignore` stands now. Raises `ConfigError` if it can't be read."""
        version = self.rules_version()
        lines = self._ignore_lines() if version and with_ignore_file else []
        return Rules(
            str(self.root),
            lines,
            apart=[*self._relative(self.hidden_paths()), *(link.destination for link in links)],
            protected=self._relative(protection.host_code(self.root)),
            trusted=not lines or memory.recall(self.root, _DOUBTS).get("version") != list(version),
        )

    def rules_version(self) -> tuple[int, ...]:
        try:
            status = os.stat(self._ignore_file)
        except OSError:
            return ()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def version(self) -> tuple[int, ...]:
        """Changes when `.fabricignore` does, or when another folder takes the workspace's place."""
        try:
            return os.stat(self.root).st_ino, *self.rules_version()
        except OSError:
            return (0,)

    def stays(self, path: str, is_folder: bool) -> bool:
        """Whether `stay` in `.fabric` keeps what cells write at `path` on their machine."""
        if not self.settings.stay:
            return False
        patterns = _compiled(self.settings.stay)
        verdicts = (patterns.ignores(each, each != path or is_folder) for each in (path, *parents(path)))
        return next((verdict for verdict in verdicts if verdict is not None), False)

    def deleted_here(self, path: str) -> bool:
        """Whether the path is missing because a local cell or a command of the user's deleted it."""
        return self.forced.get(path, False) is None or self.authorship.wrote(path, None)

    async def carry_notebooks(self, code: str) -> None:
        """From now on, send the notebooks that `code` names."""
        if ".ipynb" in code:
            from fabric_kernel.workspace.notebooks import named_notebooks

            own = self.inside(self.notebook) or ""
            with contextlib.suppress(ConfigError, OSError):  # Sync reports a broken ignore file or folder.
                self.carried |= await asyncio.to_thread(
                    named_notebooks, str(self.root), self.rules(), code, own
                )

    def doubt_rules(self) -> None:
        """A cell wrote `.fabricignore`. Until the user saves it, it can't bring back a secret."""
        memory.remember(self.root, _DOUBTS, {"version": self.rules_version()})
        with contextlib.suppress(ConfigError):  # The next sync or snapshot reports it.
            if self.rules().negates:
                self.reporter.notice(
                    f"A cell wrote {IGNORE_FILE}, so its `!` lines bring back no secrets. "
                    "Read it, then save it from an editor to confirm it."
                )

    def record(self, rules: Rules, path: str, before: Stamp | None, after: Stamp | None) -> None:
        """Note that a cell changed `path`."""
        self.authorship.record(path, before, after)
        if after:
            self.carry(rules, path, after.is_folder)

    def carry(self, rules: Rules, path: str, is_folder: bool = False) -> None:
        reason = rules.why_not_sent(path, is_folder)
        if reason == IGNORED or (reason == NOTEBOOK and is_notebook(path)):
            self.carried.update((path, *parents(path)))

    def carried_stamps(self, rules: Rules) -> dict[str, Stamp]:
        found = {path: stamp for path in self.carried.copy() if (stamp := look(self.root, path))}
        return {path: s for path, s in found.items() if rules.why_not_sent(path, s.is_folder) == IGNORED}

    def scan(self, rules: Rules) -> tuple[dict[str, Stamp], bool]:
        """What is sent, and whether that is all: far past the limit the scan gives up. Blocks."""
        from fabric_kernel.workspace.limits import gather

        return gather(walk(str(self.root), rules.sends), self.settings)

    async def check_sendable(self, links: Iterable[DataLink] = ()) -> None:
        """Raise `TransferError` if the workspace, less what `links` stand in for, is over a limit."""
        rules = self.rules(links)
        await asyncio.to_thread(lambda: self.check_limits(*self.scan(rules)))

    def check_limits(self, stamps: dict[str, Stamp], complete: bool = True) -> None:
        """What cells wrote does not count: a run's checkpoints must not stop a move. Blocks."""
        from fabric_kernel.workspace import limits

        if not limits.fit(stamps, self.settings):
            outputs = self.authorship.inherited() | self.authorship.current()
            own = {path: stamp for path, stamp in stamps.items() if path not in outputs}
            limits.check(own, self.settings, complete)

    async def measure(self, links: Iterable[DataLink] = ()) -> tuple[int, int]:
        """The number of files and bytes that a new copy would be sent."""
        from fabric_kernel.workspace.limits import totals

        rules = self.rules(links)
        return await asyncio.to_thread(lambda: totals(self.scan(rules)[0] | self.carried_stamps(rules)))

    def inside(self, path: str) -> str | None:
        """The absolute `path` relative to the root, going by its text alone. None if it is elsewhere."""
        if not Path(path).is_relative_to(self.root):
            return None
        return "/".join(Path(path).relative_to(self.root).parts)

    def close(self) -> None:
        self.authorship.save()

    def _ignore_lines(self) -> list[str]:
        # A local sandbox can make the link, and a remote one is sent the lines.
        real = os.path.realpath(self._ignore_file)
        if "ignore" not in os.path.basename(real).lower():
            raise ConfigError(
                f"{self._ignore_file} is a link to a file that is not named like an ignore file. "
                "Remove the link, or link to one such as .gitignore."
            )
        return read_text(Path(self._ignore_file)).split("\n")

    def _relative(self, paths: list[Path]) -> list[str]:
        return [path.relative_to(self.root).as_posix() for path in paths]
