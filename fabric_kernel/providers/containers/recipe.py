"""What is installed over an image: Python where it lacks one, then the `--setup` commands."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fabric_kernel.config.mounts import is_within
from fabric_kernel.config.target import EnvVar, Mount, Target
from fabric_kernel.config.values import WORKSPACE

PREPARED_IMAGES = "localhost/fabric-prepared"

HAS_PYTHON = """\
has_python() {
  for name in python3 python python3.14 python3.13 python3.12 python3.11 python3.10; do
    "$name" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2> /dev/null && return
  done
  return 1
}
"""

INSTALL_PYTHON = f"""{HAS_PYTHON}
has_python && exit
have() {{ command -v "$1" > /dev/null; }}
if have apt-get; then
  apt-get update && apt-get install -y --no-install-recommends python3 python3-pip ca-certificates libstdc++6
elif have apk; then apk add --no-cache python3 py3-pip libstdc++
elif have pacman; then pacman -Syu --noconfirm --needed python python-pip
elif have zypper; then zypper --non-interactive install python311 python311-pip
elif manager=$(command -v dnf || command -v microdnf || command -v tdnf || command -v yum); then
  "$manager" install -y python3.12 python3.12-pip || "$manager" install -y python3 python3-pip
else echo 'it has no package manager that Fabric knows'; exit 1
fi || exit
has_python || {{ echo 'its package manager has only an older one'; exit 1; }}
"""

_INSTALLER = re.compile(
    r"\s*(\w+=\S*\s+)*"
    r"(apt|apt-get|apk|dnf|microdnf|yum|pacman|zypper|pip3?|python3? -m pip|uv pip|conda|(micro)?mamba)"
    r"\s[^<>]*"
)
_PROJECT_FILES = (
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "requirements*.txt",
    "constraints*.txt",
    "environment.y*ml",
    "package.json",
    "*.lock",
    "*-lock.*",
    "Makefile",
)
_HASHED_BYTES = 8 << 20


@dataclass(frozen=True)
class Recipe:
    commands: tuple[str, ...]
    env: tuple[EnvVar, ...]
    python: bool
    """Whether to install Python if the image has none."""
    workspace: tuple[Mount, ...]
    """The mounts under /workspace if the commands may use them, else none."""

    @classmethod
    def of(cls, target: Target, needs_python: bool, mounts: Sequence[Mount]) -> Recipe:
        """Plain installs by a package manager see nothing of the host, so all workspaces share them."""
        commands, brings_python = target.setup, "/" in (target.python or "")
        workspace = tuple(mount for mount in mounts if is_within(mount.destination, WORKSPACE))
        steps = [step for command in commands for step in re.split(r"&&|[;|\n]+|\$\(|`", command)]
        plain = all(_INSTALLER.fullmatch(step) for step in steps if step.strip())
        if plain and not any(_named_paths(commands, workspace)):
            workspace = ()
        return cls(commands, target.env, needs_python and not brings_python, workspace)

    def image_name(self, *circumstances: str) -> str:
        """Changes with the commands, the files that they name, and the project files beside those."""
        named = set(_named_paths(self.commands, self.workspace))
        folders = {path if path.is_dir() else path.parent for path in named}
        folders |= {Path(mount.source) for mount in self.workspace if mount.destination == WORKSPACE}
        files = named.union(*(folder.glob(pattern) for folder in folders for pattern in _PROJECT_FILES))
        inputs = [(str(path), _fingerprint(path)) for path in sorted(files) if path.is_file()]
        env = [(variable.name, variable.value) for variable in self.env if self.commands]
        parts = [*circumstances, self.commands, env, self.python, sorted(map(str, folders)), inputs]
        return f"{PREPARED_IMAGES}:{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]}"

    def exports(self, forwarded: Mapping[str, str]) -> str:
        """A script that sets the variables for the installers."""
        values = {"DEBIAN_FRONTEND": "noninteractive", "PIP_BREAK_SYSTEM_PACKAGES": "1"}
        values |= {variable.name: variable.value or "" for variable in self.env} | dict(forwarded)
        # A shell can't hold other names.
        names = [name for name in values if name.isascii() and name.isidentifier()]
        return "".join(f"export {name}={shlex.quote(values[name])}\n" for name in names)

    @property
    def forwarded_names(self) -> list[str]:
        return [variable.name for variable in self.env if variable.value is None]


def _named_paths(commands: Sequence[str], workspace: Sequence[Mount]) -> Iterator[Path]:
    """Where on the host the workspace's files and folders are that the commands name."""
    for word in (word for command in commands for word in _words(command)):
        inside = PurePosixPath(WORKSPACE, word)
        mounts = [mount for mount in workspace if inside.is_relative_to(mount.destination)]
        if mounts and word and ".." not in inside.parts:
            path = Path(mounts[-1].source, inside.relative_to(mounts[-1].destination))
            if os.path.exists(path):
                yield path
            elif "*" in word:
                yield from path.parent.glob(re.sub(r"\*+", "*", path.name))


def _words(command: str) -> list[str]:
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:
        words = command.split()
    # As in `--requirement=a.txt`, `-ra.txt` and `.[dev]`.
    return [re.sub(r"^--[\w-]+=|^-[rce]|\[.*\]$", "", word) for word in words]


def _fingerprint(path: Path) -> str:
    try:
        facts = path.stat()
        if facts.st_size > _HASHED_BYTES:
            return f"{facts.st_size} {facts.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return "unreadable"
