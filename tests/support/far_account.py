"""The account behind the tests' SSH server, which shares nothing with the one that runs the tests."""

import contextlib
import getpass
import os
import pwd
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from tests.support.needs import CACHE, missing, need_program

USER = "fabric-tests"
# Not under /tmp, so that a test finds the server's files at the paths that the server knows.
FOLDERS = "/var/tmp"
REPOSITORY = Path(__file__).parents[2]


@contextlib.contextmanager
def visible_folder():
    """A temporary folder that a server can see, for what must exist before the server starts."""
    with tempfile.TemporaryDirectory(dir=FOLDERS) as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def far_python():
    if not (CACHE / "far-python" / "installed").exists():
        missing("The SSH server's Python")
    return CACHE / "far-python" / "bin" / "python"


def far_account():
    """Another user, who is not root. Only root can log one in, so anyone else gets their own account."""
    if os.geteuid() != 0:
        return pwd.getpwnam(getpass.getuser())
    with FileLock(Path(tempfile.gettempdir(), f"{USER}.lock")):
        if USER not in (account.pw_name for account in pwd.getpwall()):
            add = [need_program("useradd"), "-M", "-d", "/", "-s", "/bin/sh", "-p", "*", USER]
            subprocess.run(add, check=True)
    return pwd.getpwnam(USER)


def hiding_this_computer(folder):
    """The start of a command that sees `folder/tmp` as /tmp, and not our home, checkout or packages.

    It still sees the interpreters and wheels that `scripts/test` installs for servers.
    """
    if os.geteuid() != 0:
        return []
    (folder / "tmp").mkdir()
    (folder / "tmp").chmod(0o1777)
    kept = {folder / f"kept-{number}": path for number, path in enumerate((CACHE, sys.base_prefix))}
    hidden = {Path(pwd.getpwuid(0).pw_dir), REPOSITORY, Path(sys.prefix)}
    steps = []
    for aside, path in kept.items():
        steps += [["mkdir", "-p", aside], ["mount", "--bind", path, aside]]
    steps += [
        ["mount", "-t", "tmpfs", "-o", "mode=755", "none", path] for path in sorted(hidden, reverse=True)
    ]
    steps.append(["mount", "--bind", folder / "tmp", "/tmp"])
    for aside, path in kept.items():
        steps += [["mkdir", "-p", path], ["mount", "--move", aside, path]]
    script = " && ".join(shlex.join(map(str, step)) for step in steps)
    return [
        need_program("unshare"),
        "--mount",
        "sh",
        "-c",
        f'cd / && umask 022 && {script} && exec "$@"',
        "-",
    ]
