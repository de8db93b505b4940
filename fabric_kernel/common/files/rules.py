"""Which paths of a workspace are sent, and which come home."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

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
    **dict.fromkeys((".ssh", ".aws", ".gnupg", ".netrc", ".pypirc", ".npmrc", ".git-credentials"), SECRET),
    **dict.fromkeys((".venv", "node_modules", "site-packages", ".tox", ".nox", ".pixi"), ENVIRONMENT),
    **dict.fromkeys(("__pycache__", ".cache", ".ipynb_checkpoints", ".virtual_documents"), ENVIRONMENT),
    **dict.fromkeys((".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis", ".ds_store"), ENVIRONMENT),
}
_BY_SUFFIX = {
    "ipynb": NOTEBOOK,
    "pyc": ENVIRONMENT,
    **dict.fromkeys(("pem", "key", "p12", "pfx", "ppk"), SECRET),
}
_SECRET_PREFIXES = (".env", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_PRIVATE_KEY = re.compile(rb"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")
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
        self._root, self._trusted = root, trusted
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

    def withholds(self, path: str, start: bytes) -> bool:
        """Whether a file that begins like this is a private key which no `!` line brings back."""
        return bool(_PRIVATE_KEY.match(start, 0, 200)) and not (
            self._trusted and self._patterns.ignores(path, False) is False
        )

    def forget_folders(self) -> None:
        """Look again at which folders are virtual environments."""
        self._folders = {"": None}

    def _own_reason(self, path: str, name: str, is_folder: bool) -> str | None:
        if name.startswith(DRAFT_PREFIX) or _within(path, self._apart):
            return APART
        ignored = self._patterns.ignores(path, is_folder)
        default = self._default_reason(path, name, is_folder)
        if ignored is False and (self._trusted or default not in (SECRET, CONTROL)):
            return None
        return default or (IGNORED if ignored else None)

    def _default_reason(self, path: str, name: str, is_folder: bool) -> str | None:
        if name in _BY_NAME:
            return _BY_NAME[name]
        if is_folder and any(os.path.lexists(f"{self._root}/{path}/{mark}") for mark in _ENVIRONMENT_MARKS):
            return ENVIRONMENT
        if name.startswith(".jupyter_ystore.db"):  # JupyterLab's record of every edit to the notebooks.
            return NOTEBOOK
        if name.startswith(_SECRET_PREFIXES):
            return SECRET
        _, dot, suffix = name.rpartition(".")
        return _BY_SUFFIX.get(suffix) if dot and not is_folder else None
