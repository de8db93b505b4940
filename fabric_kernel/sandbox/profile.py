"""The user's own settings for IPython and matplotlib, which a sandbox can't read where they are."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from fabric_kernel.common.files.credentials import holds_credentials
from fabric_kernel.common.requests import profile as profile_requests
from fabric_kernel.config.target import Target
from fabric_kernel.link import Link
from fabric_kernel.packages.host_python import is_planted_link
from fabric_kernel.reporter import Reporter, printable

_OF_IPYTHON = (
    *("profile_default/startup/*.py", "profile_default/startup/*.ipy"),
    *("profile_default/ipython_config.*", "profile_default/ipython_kernel_config.*"),
)
_OF_MATPLOTLIB = ("matplotlibrc", "stylelib/*.mplstyle")
_MAX_FILE_BYTES = 1 << 20


async def apply_profile(
    link: Link, target: Target, root: Path, reporter: Reporter, *, for_notebook: bool
) -> None:
    """Only a notebook gets the user's files: a program's sandbox may run anybody's code."""
    files = _read_settings(root, reporter) if for_notebook and target.provider != "subprocess" else {}
    log_in = target.provider == "ssh"
    if (files or log_in) and (problem := await link.call(profile_requests.apply, files=files, log_in=log_in)):
        reporter.notice(
            f"The login files on {target.label} were not used: {printable(problem[:200])}. "
            "Give cells their variables with --env."
        )


def _read_settings(root: Path, reporter: Reporter) -> dict[str, str]:
    home = Path(os.path.expanduser("~"))
    config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    usual = config / "matplotlib" if sys.platform == "linux" else home / ".matplotlib"
    paths: dict[str, Path] = {}
    for name, folder, patterns in (
        ("ipython", os.environ.get("IPYTHONDIR") or home / ".ipython", _OF_IPYTHON),
        ("matplotlib", os.environ.get("MPLCONFIGDIR") or usual, _OF_MATPLOTLIB),
    ):
        found = (path for pattern in patterns for path in Path(folder).glob(pattern))
        paths |= {f"{name}/{path.relative_to(folder).as_posix()}": path for path in found}
    if chosen := os.environ.get("MATPLOTLIBRC"):
        paths["matplotlib/matplotlibrc"] = (
            Path(chosen, "matplotlibrc") if os.path.isdir(chosen) else Path(chosen)
        )
    files = {}
    for name, path in paths.items():
        if not (os.path.isfile(path) and os.access(path, os.R_OK)) or is_planted_link(path.absolute(), root):
            continue
        if path.stat().st_size > _MAX_FILE_BYTES:
            reporter.notice(f"{path} of your profile is not used in the sandbox: it is over 1 MB. Split it.")
        elif holds_credentials(path.name, content := path.read_bytes()):
            reporter.notice(
                f"{path} of your profile is not used in the sandbox, because it seems to hold a secret. "
                "Move the secret to a file of its own, and pass it with --env."
            )
        else:
            files[name] = content.decode(errors="surrogateescape")
    return files
