"""The `profile` service: gives cells the user's own settings."""

from __future__ import annotations

import ast
import asyncio
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from typing import TYPE_CHECKING

from fabric_kernel.common.processes import kill_tree
from fabric_kernel.common.requests import profile as profile_requests
from fabric_kernel.common.wire.channel import Channel

if TYPE_CHECKING:
    from fabric_kernel.agent.server import Agent

_VARIABLES = {"ipython": "IPYTHONDIR", "matplotlib": "MPLCONFIGDIR"}
_LOGIN_SECONDS = 15
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD", "PS1", "PS2", "LC_CTYPE", "__CF_USER_TEXT_ENCODING")
_WRITE_ENVIRONMENT = "import os, sys; open(sys.argv[1], 'w').write(ascii(dict(os.environ)))"


class Service:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    @profile_requests.apply.handler
    async def apply(self, channel: Channel, files: dict[str, str], log_in: bool) -> str:
        exported, problem = (
            await asyncio.to_thread(_log_in, self._agent.layout.private) if log_in else ({}, "")
        )
        if files:
            folder = _store(files, self._agent.layout.layer)
            exported |= {_VARIABLES[name]: os.path.join(folder, name) for name in os.listdir(folder)}
        env = self._agent.env
        # What `--env` has set stays.
        env |= {name: value for name, value in exported.items() if env.get(name) == os.environ.get(name)}
        return problem


def _store(files: dict[str, str], layer: str) -> str:
    """Named after the contents, so that matplotlib's list of fonts lasts as long as the settings do."""
    digest = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:12]
    if not os.path.isdir(folder := os.path.join(layer, f"profile-{digest}")):
        os.makedirs(layer, exist_ok=True)
        draft = tempfile.mkdtemp(dir=layer)
        for name, text in files.items():
            os.makedirs(os.path.dirname(path := os.path.join(draft, name)), exist_ok=True)
            with open(path, "w", encoding="utf-8", errors="surrogateescape") as file:
                file.write(text)
        try:
            os.rename(draft, folder)
        except OSError:
            shutil.rmtree(draft)  # Another sandbox was first.
    return folder


def _log_in(scratch: str) -> tuple[dict[str, str], str]:
    """The variables that a login shell ends up with, and why it gave none."""
    shell = os.environ.get("SHELL") or "/bin/sh"
    with tempfile.NamedTemporaryFile("r", dir=scratch) as result:
        command = shlex.join([sys.executable, "-I", "-S", "-c", _WRITE_ENVIRONMENT, result.name])
        try:
            # Every shell takes a dash before its name for a login. Not all take `-l` with `-c`.
            child = subprocess.Popen(
                [f"-{os.path.basename(shell)}", "-c", command],
                executable=shell,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=os.path.expanduser("~"),
                start_new_session=True,
            )
            child.wait(_LOGIN_SECONDS)
        except OSError as error:
            return {}, f"{shell} can't run ({error.strerror})"
        except subprocess.TimeoutExpired:
            kill_tree(child.pid)
            child.wait()
            return {}, f"they took more than {_LOGIN_SECONDS} s"
        if not (text := result.read()):
            return {}, "they end the shell, or start another"
    exported = {name: value for name, value in ast.literal_eval(text).items() if name not in _OF_THE_SHELL}
    # Debian's /etc/profile replaces the PATH, which must not lose the folders that sshd gave.
    path, before = os.get_exec_path(exported), os.get_exec_path()
    lost = [folder for folder in before if folder not in path]
    at = next(
        (index for index, folder in enumerate(path) if folder in (*before, "/usr/local/bin")), len(path)
    )
    return exported | {"PATH": os.pathsep.join([*path[:at], *lost, *path[at:]])}, ""
