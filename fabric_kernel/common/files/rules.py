"""Which paths of a workspace are sent, and which come home."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from fabric_kernel.common.files.credentials import has_secret_name, holds_credentials
from fabric_kernel.common.files.patterns import Patterns

IGNORE_FILE = ".fabricignore"
DRAFT_PREFIX = ".fabric-part-"

# Why a path is not sent. Each reads well after "it is".
IGNORED = f"listed in {IGNORE_FILE}"
SECRET = "a secret"
NOTEBOOK = "a notebook"
ENVIRONMENT = "an environment or a cache"
CONTROL = "a settings file of git or Fabric"
APART = "outside sync"

CONTROL_NAMES = frozenset({".git", ".hg", ".svn", ".fabric", IGNORE_FILE})
_BY_NAME = {
    **dict.fromkeys(CONTROL_NAMES, CONTROL),
    **dict.fromkeys((".venv", "node_modules", "site-packages", ".tox", ".nox", ".pixi"), ENVIRONMENT),
    **dict.fromkeys(("__pycache__", ".cache", ".ipynb_checkpoints", ".virtual_documents"), ENVIRONMENT),
    **dict.fromkeys((".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", ".ds_store"), ENVIRONMENT),
}
_BY_SUFFIX = {"ipynb": NOTEBOOK, "pyc": ENVIRONMENT}
_MAX_NAMED = 40
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_WILDCARD = re.compile(r"\\.|(\*+|\?|\[.+?\])")
# macOS drops these from names, so with one of them in it another spelling is `.git` too.
_INVISIBLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


def _fold(path: str) -> str:
    return (path if path.isascii() else _INVISIBLE.sub("", path)).casefold()


def is_control(path: str) -> bool:
    """Whether programs on the host take orders from this path, so that no sandbox may write it."""
    return not CONTROL_NAMES.isdisjoint(_fold(path).split("/"))


def is_notebook(path: str) -> bool:
    return _fold(path).endswith(".ipynb")


def _within(path: str, folders: tuple[str, ...]) -> bool:
    return bool(folders) and (_fold(path) + "/").startswith(folders)


def line_that_sends(path: str) -> str:
    """The line of `.fabricignore` that lifts a default for `path`."""
    return "!" + re.sub(r"[*?\[\\]| $", r"\\\g<0>", path)


def how_to_send(paths: Sequence[str]) -> str:
    """Names credentials that were held back, each by the line that sends it."""
    lines = ", ".join(f"`{line_that_sends(path)}`" for path in sorted(paths)[:_MAX_NAMED])
    more = f" and {len(paths) - _MAX_NAMED:,} more" if len(paths) > _MAX_NAMED else ""
    text = f"Files that look like credentials stay here. To send one, add its line to {IGNORE_FILE}: "
    return "".join(each if each.isprintable() else "?" for each in f"{text}{lines}{more}.")


def _reason_by_name(name: str, is_folder: bool) -> str | None:
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.startswith(".jupyter_ystore.db"):  # JupyterLab's record of every edit to the notebooks.
        return NOTEBOOK
    if has_secret_name(name, is_folder):
        return SECRET
    _, dot, suffix = name.rpartition(".")
    return _BY_SUFFIX.get(suffix) if dot and not is_folder else None


def _names_default(line: str, reason: str) -> bool:
    """Whether a `!` line names what is left out for `reason`: `!.env` and `!*.pem` do, `!*.json` does not."""
    name = line.strip()[1:].removesuffix("/").rpartition("/")[2]
    example = _WILDCARD.sub(lambda match: "x" if match[1] else match[0], name)
    return example == name or _reason_by_name(_fold(example), False) == reason


class Rules:
    """Paths are relative to `root`, with forward slashes."""

    def __init__(
        self,
        root: str,
        lines: Sequence[str] = (),
        apart: Sequence[str] = (),
        protected: Sequence[str] = (),
        trusted: bool = True,
    ) -> None:
        """Nothing in `apart` moves either way, and nothing in `protected` comes home, whatever `lines` say.

        Unless they are `trusted`, the lines can't bring back a secret or a settings file.
        """
        self.arguments = {"lines": lines, "apart": apart, "protected": protected, "trusted": trusted}
        self.negates = any(line.lstrip().startswith("!") for line in lines)
        self._held_back: set[str] = set()
        self._root, self._trusted, self._lines = root, trusted, lines
        self._lifting: dict[str, Patterns] = {}
        self._patterns = Patterns(lines)
        self._apart = tuple(_fold(path) + "/" for path in apart)
        self._protected = tuple(_fold(path) + "/" for path in protected)
        self._folders: dict[str, str | None] = {"": None}

    def why_not_sent(self, path: str, is_folder: bool = False) -> str | None:
        folders = self._folders  # Another thread may replace it.
        if is_folder and path in folders:
            return folders[path]
        parent, _, name = path.rpartition("/")
        reason = self.why_not_sent(parent, True)
        if reason is None or reason == IGNORED:
            reason = self._own_reason(path, _fold(name), is_folder) or reason
        if is_folder:
            folders[path] = reason
        return reason

    def sends(self, path: str, is_folder: bool = False) -> bool:
        return self.why_not_sent(path, is_folder) is None

    def returns(self, path: str, is_folder: bool = False) -> bool:
        """Whether the path comes home when a cell writes it."""
        return self.why_not_sent(path, is_folder) in (None, IGNORED) and not self.guards(path)

    def guards(self, path: str) -> bool:
        """Whether neither a sync nor a restore may ever write the path on the host."""
        # The workspace's `.env` gives the host its providers' keys and addresses.
        return is_control(path) or is_notebook(path) or self.protects(path) or _fold(path) == ".env"

    def protects(self, path: str) -> bool:
        return _within(path, self._protected) or _within(path, self._apart)

    def names_a_secret(self, path: str, is_folder: bool) -> bool:
        """Whether the path's own name is one of a secret that no `!` line sends, whatever folder it is in."""
        name = _fold(path.rpartition("/")[2])
        return has_secret_name(name, is_folder) and not self._lifts(SECRET, path, is_folder)

    def withholds(self, path: str, start: bytes) -> bool:
        """Whether a file that begins with `start` holds credentials that no `!` line sends."""
        parts = path.split("/")
        if not holds_credentials(parts[-1], start) or self._lifts(SECRET, path, False):
            return False
        for depth, name in enumerate(parts[:-1], start=1):
            if has_secret_name(_fold(name), True) and self._lifts(SECRET, "/".join(parts[:depth]), True):
                return False  # Who sends `.aws` means the keys in it.
        self._held_back.add(path)
        return True

    def take_held_back(self) -> list[str]:
        """The credentials met since the last call, but for those that the user ignores or does not have."""
        met, self._held_back = self._held_back, set()
        return [path for path in list(met) if os.path.lexists(f"{self._root}/{path}")]

    def forget_folders(self) -> None:
        """Look again at which folders are virtual environments."""
        self._folders = {"": None}

    def _own_reason(self, path: str, name: str, is_folder: bool) -> str | None:
        if name.startswith(DRAFT_PREFIX) or _within(path, self._apart):
            return APART
        ignored = self._patterns.ignores(path, is_folder)
        default = self._default_reason(path, name, is_folder)
        if default is None:
            return IGNORED if ignored else None
        if self._lifts(default, path, is_folder):
            return None
        if default == SECRET and not ignored:
            self._held_back.add(path)
        return default

    def _lifts(self, reason: str, path: str, is_folder: bool) -> bool:
        """Whether a `!` line names `path`, which is left out by default for `reason`."""
        if not self.negates or (not self._trusted and reason in (SECRET, CONTROL)):
            return False
        if reason not in self._lifting:
            self._lifting[reason] = Patterns(
                line
                for line in self._lines
                if not line.lstrip().startswith("!") or _names_default(line, reason)
            )
        return self._lifting[reason].ignores(path, is_folder) is False

    def _default_reason(self, path: str, name: str, is_folder: bool) -> str | None:
        if is_folder and any(os.path.lexists(f"{self._root}/{path}/{mark}") for mark in _ENVIRONMENT_MARKS):
            return _BY_NAME.get(name, ENVIRONMENT)
        return _reason_by_name(name, is_folder)
