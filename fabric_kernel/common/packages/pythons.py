"""Finds the interpreter that `--python PATH|VERSION` names."""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.packages import interpreter

_USUAL_PLACES = (
    "~/.pyenv/versions/{}*/bin",
    "~/.local/share/uv/python/cpython-{}*/bin",
    "~/.local/bin",
    "/opt/homebrew/bin",
    "/opt/conda/bin",
    "/usr/local/bin",
)
_PROBE_SECONDS = 60
_FETCH_SECONDS = 600


def is_version(wanted: str) -> bool:
    return re.fullmatch(r"\d+(\.\d+){0,2}", wanted) is not None


def find_python(wanted: str, env: Mapping[str, str], uv: str | None, downloads: str) -> dict[str, Any]:
    """Describe that interpreter. A version that is not installed is fetched into `downloads`, if uv can."""
    if not is_version(wanted):
        return _at_path(wanted, env)
    if not wanted.startswith("3") or int([*wanted.split("."), "10"][1]) < 10:
        raise AgentError(f"Cells need Python 3.10 or newer, not {wanted}. Change --python.", "usage")
    if facts := _installed(wanted, env, downloads):
        return facts
    reason = "uv is not there to fetch it"
    if uv:
        reason = "uv could not fetch it"
        command = [uv, "python", "install", "--no-config", "--no-bin", "--install-dir", downloads, wanted]
        if _output(command, env, _FETCH_SECONDS) is not None and (
            facts := _installed(wanted, env, downloads)
        ):
            return facts
    raise AgentError(
        f"Python {wanted} is not installed, and {reason}. Install it, or give its path with --python PATH.",
        "not-found",
    )


def probe(python: str, env: Mapping[str, str]) -> dict[str, Any] | None:
    """None if that program is not a working Python."""
    try:
        facts = json.loads((_output([python, "-I", interpreter.__file__], env) or b"").splitlines()[-1])
    except (IndexError, ValueError):
        return None
    return facts if isinstance(facts, dict) and "version" in facts else None


def _at_path(wanted: str, env: Mapping[str, str]) -> dict[str, Any]:
    path = os.path.expanduser(wanted)
    if os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    if not (python := shutil.which(path, path=env.get("PATH"))):
        raise AgentError(f"There is no Python at {wanted}. Give --python a path or a version.", "not-found")
    facts = probe(python, env)
    if not facts or "sites" not in facts:
        found = f"is Python {facts['version']}" if facts else "does not run as a recent Python"
        raise AgentError(f"{wanted} {found}. Give --python a Python 3.10 or newer.", "usage")
    return facts


def _installed(wanted: str, env: Mapping[str, str], downloads: str) -> dict[str, Any] | None:
    for python in dict.fromkeys(_candidates(wanted, env, downloads)):
        facts = probe(python, env)
        if facts and "sites" in facts and interpreter.satisfies(facts["version"], wanted):
            return facts
    return None


def _candidates(wanted: str, env: Mapping[str, str], downloads: str) -> Iterator[str]:
    folders = os.get_exec_path(env)
    for place in (os.path.join(glob.escape(downloads), "cpython-{}*", "bin"), *_USUAL_PLACES):
        folders += sorted(glob.glob(os.path.expanduser(place).replace("{}", wanted)), reverse=True)
    for folder in filter(os.path.isabs, folders):
        if python := shutil.which("python" + ".".join(wanted.split(".")[:2]), path=folder):
            yield python
    if python := shutil.which("python3", path=env.get("PATH")):
        yield python


def _output(command: list[str], env: Mapping[str, str], seconds: float = _PROBE_SECONDS) -> bytes | None:
    try:
        return subprocess.check_output(
            command, env=env, cwd="/", stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=seconds
        )
    except (OSError, subprocess.SubprocessError):
        return None
