"""Reads the project's git repository: what a mirror needs, and no file's contents, hook or login.

An isolated sandbox may have made the `.git`, so nothing that it configures is run, and it may not lead to
another repository.
"""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from fabric_kernel.common.requests.git import Outline

_MAX_COMMITS = 5000
_INERT = {"core.fsmonitor": "false", "core.hooksPath": os.devnull, "core.untrackedCache": "false"}
_READ_ONLY = {
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_ALLOW_PROTOCOL": "none",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
}
_SHARED_SETTING = re.compile(r"core\.(autocrlf|eol|filemode|quotepath)|branch\..+\.merge|remote\..+\.fetch")
_URL = re.compile(r"(?P<scheme>\w+://)?(?:(?P<user>[^/]*)@)?(?P<rest>[\w.-]+[:/][^?#@]*)(?:[?#].*)?")


class GitError(Exception):
    """Says why the repository can't be read."""


class Reading(NamedTuple):
    outline: Outline
    entries: bytes
    """The index, as `git ls-files -sz` prints it."""
    objects: list[str]
    """Commits, tags and the current trees."""


class GitRepository:
    def __init__(self, top: Path, workspace: Path) -> None:
        """`top` holds the `.git`, and is the workspace or a folder above it."""
        self._workspace = workspace
        self._prefix = "" if top == workspace else f"{workspace.relative_to(top).as_posix()}/"
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        self._env |= _READ_ONLY | {"GIT_DIR": str(top / ".git"), "GIT_WORK_TREE": str(top)}
        self._overrides = dict(_INERT)
        folders = self._text("rev-parse", "--absolute-git-dir", "--git-common-dir").splitlines()
        self._own, self._common = ((workspace / folder).resolve() for folder in folders)
        self._top = top

    def stamp(self) -> list[tuple[int, int]]:
        """Changes with a commit, a checkout, a tag or the index, and takes microseconds."""
        own = (self._own / name for name in ("HEAD", "index", "logs/HEAD"))
        shared = (self._common / name for name in ("packed-refs", "refs/tags", "refs/heads", "FETCH_HEAD"))
        return [
            (facts.st_mtime_ns, facts.st_ino)
            for facts in map(os.stat, filter(os.path.exists, (*own, *shared)))
        ]

    def read(self) -> Reading | None:
        """None while no commit holds the workspace."""
        config = [item.partition("\n")[::2] for item in self._text("config", "--list", "-z").split("\0")[:-1]]
        self._check_is_its_own(dict(config))
        self._disarm_filters([name for name, _ in config])
        if not (tree := self._text("rev-parse", "-q", "--verify", f"HEAD:{self._prefix}", may_fail=True)):
            return None
        head, whole_tree, short = self._text("rev-parse", "HEAD", "HEAD^{tree}", "--short", "HEAD").split()
        branch = self._text("symbolic-ref", "-q", "HEAD", may_fail=True)
        upstream = self._text("rev-parse", "--symbolic-full-name", "@{upstream}", may_fail=True)
        refs = {branch: head} if branch else {}
        if upstream.startswith("refs/"):
            refs[upstream] = self._text("rev-parse", upstream)
        history = self._text(
            "rev-list", "--parents", f"--max-count={_MAX_COMMITS}", head, *refs.values(), "--"
        )
        parents = {head: ["unlisted"]} | {line.split()[0]: line.split()[1:] for line in history.splitlines()}
        refs = {name: commit for name, commit in refs.items() if commit in parents} | self._tags(parents)
        trees = self._text("ls-tree", "-r", "-d", "--full-tree", tree).splitlines()
        objects = [
            *parents,
            *refs.values(),
            tree,
            *(line.split()[2] for line in trees if " tree " in line[:12]),
        ]
        if self._prefix:
            refs[f"refs/replace/{whole_tree}"] = tree  # The mirror's top is the workspace.
        cut = {commit for commit, before in parents.items() if not all(each in parents for each in before)}
        status = self._status()
        settings = [
            *_base_settings(head, len(short)),
            *_shared_settings(config),
            # Finding an inexact rename takes the contents of the removed file.
            ("status.renames", str(not any(letters[0] == "D" for letters in status.values()))),
        ]
        outline = Outline(
            head=f"ref: {branch}" if branch else head,
            refs=refs,
            shallow=sorted(cut | (parents.keys() & self._file("shallow").split())),
            settings=settings,
            excludes=f"{self._own_excludes()}\n{self._file('info/exclude')}",
            attributes=self._file("info/attributes"),
            changed={path: letters[1] for path, letters in status.items() if letters[1] != " "},
        )
        return Reading(outline, self._run("ls-files", "-sz"), list(dict.fromkeys(objects)))

    def pack(self, objects: list[str]) -> bytes:
        """Exactly these objects, and none that they refer to."""
        return self._run("pack-objects", "-q", "--stdout", given="".join(f"{each}\n" for each in objects))

    def _tags(self, commits: dict[str, list[str]]) -> dict[str, str]:
        listed = self._text("for-each-ref", "--format=%(refname) %(objectname) %(*objectname)", "refs/tags")
        return {words[0]: words[1] for words in map(str.split, listed.splitlines()) if words[-1] in commits}

    def _status(self) -> dict[str, str]:
        flags = ("--porcelain", "-z", "--untracked-files=no", "--no-renames", "--ignore-submodules=all")
        entries = os.fsdecode(self._run("status", *flags, ".")).split("\0")[:-1]
        return {entry[3:].removeprefix(self._prefix): entry[:2] for entry in entries}

    def _check_is_its_own(self, config: dict[str, str]) -> None:
        dot_git = self._top / ".git"
        if self._own != dot_git:
            # The folder of a worktree or a submodule points back, which a sandbox can't arrange.
            back = (_text_of(self._own / "gitdir").strip(), f"{config.get('core.worktree', os.devnull)}/.git")
            is_known = any(os.path.normpath(self._own / path) == str(dot_git) for path in back)
            if not is_known or self._own.is_relative_to(self._workspace):
                raise GitError("its .git leads to a repository that does not know this folder")
        if not self._own.is_relative_to(self._common) or self._file("objects/info/alternates").strip():
            raise GitError("it borrows from another repository")
        for parent, folders, files in os.walk(self._common):
            if parent == str(self._common):
                folders[:] = set(folders) - {"hooks", "lfs", "annex", "modules"}
            if any(os.path.islink(os.path.join(parent, name)) for name in (*folders, *files)):
                raise GitError("its .git holds symbolic links")

    def _disarm_filters(self, names: list[str]) -> None:
        for name in names:
            if name.startswith("filter."):
                if "=" in name:
                    raise GitError("the name of one of its filters holds a '='")
                self._overrides[name] = "false" if name.endswith(".required") else ""

    def _own_excludes(self) -> str:
        """The user's, and never a file that the repository names."""
        named = self._text("config", "--global", "--path", "core.excludesFile", may_fail=True)
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        return _text_of(Path(named or f"{config}/git/ignore"))

    def _file(self, name: str) -> str:
        return _text_of(self._common / name)

    def _text(self, *arguments: str, may_fail: bool = False) -> str:
        return os.fsdecode(self._run(*arguments, may_fail=may_fail)).strip("\n")

    def _run(self, *arguments: str, given: str = "", may_fail: bool = False) -> bytes:
        overrides = [word for name, value in self._overrides.items() for word in ("-c", f"{name}={value}")]
        command = ["git", *overrides, *arguments]
        done = subprocess.run(
            command, input=given.encode(), capture_output=True, cwd=self._workspace, env=self._env
        )
        if done.returncode and not may_fail:
            raise GitError(f"git {arguments[0]} said: {done.stderr.decode(errors='replace').strip()[-200:]}")
        return b"" if done.returncode else done.stdout


def _text_of(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _base_settings(head: str, abbreviation: int) -> list[tuple[str, str]]:
    is_sha256 = len(head) == 64
    return [
        ("core.repositoryformatversion", str(int(is_sha256))),
        *([("extensions.objectformat", "sha256")] if is_sha256 else []),
        ("core.abbrev", str(abbreviation)),
        ("core.hooksPath", ".git/hooks"),
        ("core.fsync", "none"),
        ("gc.auto", "0"),
        ("maintenance.auto", "false"),
    ]


def _shared_settings(config: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """What decides the output of `git status`, and each remote's address without its login."""
    settings = []
    for name, value in config:
        if "@" in name:
            continue  # A remote may be named by its URL.
        if _SHARED_SETTING.fullmatch(name) or (
            re.fullmatch(r"branch\..+\.remote", name) and ":" not in value
        ):
            settings.append((name, value))
        elif re.fullmatch(r"remote\..+\.url", name) and (url := _URL.fullmatch(value)):
            user = "git@" if url["user"] == "git" else ""
            settings.append((name, f"{url['scheme'] or ''}{user}{url['rest']}"))
    return settings
