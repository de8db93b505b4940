"""The command that fixes a cell which failed on a path that only the host has."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from pathlib import Path

from fabric_kernel.common.files.rules import IGNORE_FILE, IGNORED, SECRET, Rules
from fabric_kernel.errors import ConfigError
from fabric_kernel.workspace.workspace import Workspace

_MISSING = re.compile(
    r"no such file|not found|not exist|non-existent|no files found|(?:cannot|can't|unable to) open", re.I
)
_PATH = re.compile(
    r"""'([^'\n]+)'|"([^"\n]+)"|^(.+?)(?: not found|: No such file)|File (.+?) does not exist|: ([^:\n]+)$""",
    re.M,
)
_SANDBOX_HOME = re.compile(r"^/(?:root|home/[^/]+)/")


def host_only_hint(workspace: Workspace, error_text: str, sandbox_workspace: str = "") -> str | None:
    """How to bring in a missing path that exists on the host. Show it to the user, never to a sandbox."""
    text = error_text[:2000]
    if not _MISSING.search(text):
        return None
    for match in list(_PATH.finditer(text))[:8]:
        typed = next(group for group in match.groups() if group).strip("'\"")
        # On Windows, even looking at a network path would reach out to that machine.
        if not typed.isprintable() or typed.startswith(("//", "\\")):
            continue
        if sandbox_workspace and typed.startswith(sandbox_workspace + "/"):
            typed = os.path.relpath(workspace.root / typed[len(sandbox_workspace) + 1 :], workspace.folder)
        with contextlib.suppress(ConfigError, OSError, ValueError):
            for spelling in dict.fromkeys((typed, _SANDBOX_HOME.sub("~/", typed))):
                if hint := _hint(workspace, spelling):
                    return hint
    return None


def _hint(workspace: Workspace, typed: str) -> str | None:
    path = os.path.abspath(workspace.folder / os.path.expanduser(typed))
    real = os.path.realpath(path)
    if not os.path.exists(real):
        return _missing_folder(workspace, typed, os.path.dirname(path))
    is_folder = os.path.isdir(real)
    # A folder goes into its parent: named as the destination, it would end up inside itself on a second run.
    place = (os.path.dirname(typed.rstrip("/")) or ".") + "/" if is_folder else typed
    inside = workspace.inside(real)
    if inside is None:
        # The sandbox wrote the error's text, and must not get the user to hand over keys.
        if _is_private(Path(real)) or workspace.root.is_relative_to(real):
            return None
        source = typed if workspace.inside(path) is None else real
        place = place if os.path.basename(real) == os.path.basename(path) else typed
        return f"{typed} is on this computer, outside the workspace. To copy it: {_upload(source, place)}"
    rules = workspace.rules()
    reason = rules.why_not_sent(inside, is_folder)
    if os.path.isabs(typed):
        relative = os.path.relpath(real, workspace.folder)
        if reason is None:
            return f"{typed} is a path on this computer. Write {relative!r}, which works on every target."
    if reason is None or rules.protects(inside):
        return None
    lasting = (
        f"take it out of {IGNORE_FILE}" if reason == IGNORED else f"add a `!` line for it to {IGNORE_FILE}"
    )
    return f"{typed} was not sent, because it is {reason}. Run {_upload(typed, place)}, or {lasting}."


def _missing_folder(workspace: Workspace, typed: str, folder: str) -> str | None:
    inside = workspace.inside(os.path.realpath(folder))
    if not inside or not os.path.isdir(folder) or workspace.rules().why_not_sent(inside, True) != IGNORED:
        return None
    name = os.path.dirname(typed)
    return (
        f"{name} is {IGNORED}, so it was not sent. To write there, first run `!mkdir -p {shlex.quote(name)}`."
    )


def _is_private(path: Path) -> bool:
    relative = path.relative_to(path.anchor)
    hidden = any(part.startswith(".") for part in relative.parts) or relative.parts[:1] in (
        ("etc",),
        ("proc",),
    )
    return hidden or Rules(path.anchor).why_not_sent(relative.as_posix()) == SECRET


def _upload(source: str, destination: str) -> str:
    return f"`%fabric upload {shlex.quote(source)} {shlex.quote(destination)}`"
