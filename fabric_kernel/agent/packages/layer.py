"""The writable layer: a virtual environment that also sees the base layer and the interpreter's packages.

It is written by hand, since `venv` may be missing, and would take a hundred times as long.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import zlib
from typing import Any

from fabric_kernel.agent.packages.finder import CATALOG, OFFER_VARIABLE
from fabric_kernel.common.layout import WORKSPACE_VARIABLE, Layout

_FORMAT = 1
SCRIPTS = "Scripts" if sys.platform == "win32" else "bin"
_FINDER = "_fabric_offer"


def offer_folder(layout: Layout) -> str:
    return os.path.join(layout.private, "offer")


def _site_of(prefix: str, facts: dict[str, Any]) -> str:
    if sys.platform == "win32":
        return os.path.join(prefix, "Lib", "site-packages")
    name = "pypy" if facts["implementation"] == "pypy" else "python"
    minor = facts["version"].rpartition(".")[0]
    return os.path.join(prefix, "lib", f"{name}{minor}{facts['threads']}", "site-packages")


def launcher(python: str, arguments: str) -> str:
    """A shell script, because a `#!` line can't hold a space."""
    return f'#!/bin/sh\nexec {shlex.quote(python)} {arguments} "$@"\n'


class Layer:
    def __init__(self, folder: str, facts: dict[str, Any], base: str | None) -> None:
        """`base` is a folder of packages that stands between this layer and the interpreter's own."""
        identity = zlib.crc32(ascii([_FORMAT, facts["prefixes"][0], facts["machine"]]).encode())
        minor = facts["version"].rpartition(".")[0]
        self.facts = facts
        self.prefix = os.path.join(folder, f"{minor}{facts['threads']}-{identity:08x}")
        self.bin = os.path.join(self.prefix, SCRIPTS)
        self.python = os.path.join(self.bin, "python.exe" if sys.platform == "win32" else "python")
        self.site = _site_of(self.prefix, facts)
        self.finder = os.path.join(self.prefix, "fallback", f"{_FINDER}.py")
        self.base = base
        self.sites: list[str] = [self.site, *filter(None, [base]), *facts["sites"]]
        """Where distributions are, the uppermost first."""

    def make(self, uv: str | None) -> None:
        """Writes only what differs, each file at once, so that other sandboxes may do the same meanwhile."""
        real, version = self.facts["real_executable"], self.facts["version"]
        fallback = os.path.join(self.prefix, "fallback")
        for folder in (self.bin, self.site, fallback):
            os.makedirs(folder, exist_ok=True)
        settings = (
            f"home = {os.path.dirname(real)}\ninclude-system-site-packages = false\nversion = {version}\n"
        )
        write_file(os.path.join(self.prefix, "pyvenv.cfg"), settings)
        # Its name sorts last, so that editable installs in this layer come before what is beneath.
        write_file(os.path.join(self.site, "zz-fabric-layers.pth"), self._path_file(fallback))
        write_file(os.path.join(fallback, "pip-wheel"), self.facts["pip_wheel"])
        for name, module in (("pip", "fallback"), ("uv", "fallback"), (_FINDER, "finder")):
            with open(os.path.join(os.path.dirname(__file__), f"{module}.py"), "rb") as source:
                write_file(os.path.join(fallback, f"{name}.py"), source.read())
        if sys.platform == "win32":
            self._copy_programs()
        else:
            self._link_programs(uv)

    def _link_programs(self, uv: str | None) -> None:
        _link("lib", os.path.join(self.prefix, "lib64"))
        for name in ("python", "python3", f"python{self.facts['version'].rpartition('.')[0]}"):
            _link(self.facts["real_executable"], os.path.join(self.bin, name))
        if os.path.exists(pip_settings := os.path.join(self.facts["prefixes"][0], "pip.conf")):
            _link(pip_settings, os.path.join(self.prefix, "pip.conf"))
        for name in ("pip", "pip3"):
            write_file(os.path.join(self.bin, name), launcher(self.python, "-m pip"), 0o755)
        own_uv = os.path.join(self.bin, "uv")
        if uv and not os.path.exists(own_uv):
            _link(uv, own_uv)

    def _copy_programs(self) -> None:
        """Links need a privilege on Windows. `venv` has a small program that starts the real Python."""
        shipped = os.path.join(self.facts["prefixes"][1], "Lib", "venv", "scripts", "nt")
        names = (f"venvlauncher{self.facts['threads']}.exe", "python.exe")  # Python 3.13 renamed it.
        starters = [os.path.join(shipped, name) for name in names]
        copies = {self.python: next(filter(os.path.exists, starters), starters[0])}
        if os.path.exists(pip_settings := os.path.join(self.facts["prefixes"][0], "pip.ini")):
            copies[os.path.join(self.prefix, "pip.ini")] = pip_settings
        for path, original in copies.items():
            with open(original, "rb") as file:
                write_file(path, file.read())
        for name in ("pip", "pip3"):
            write_file(os.path.join(self.bin, f"{name}.cmd"), '@"%~dp0python.exe" -m pip %*\r\n')

    def environment(self, env: dict[str, str], layout: Layout) -> dict[str, str]:
        """What to change in `env` so that `python`, `pip` and `uv` mean this layer."""
        offer = offer_folder(layout)
        own = [self.bin, os.path.join(offer, "bin")]
        path = [folder for folder in os.get_exec_path(env) if folder not in own]
        beneath = os.path.dirname(self.facts["executable"])
        return {
            "PATH": os.pathsep.join([*own, *([] if beneath in path else [beneath]), *path]),
            "VIRTUAL_ENV": self.prefix,
            WORKSPACE_VARIABLE: layout.workspace,
            OFFER_VARIABLE: offer,
        }

    def read_note(self, name: str) -> str:
        """What `write_note` left under this name, or ""."""
        with contextlib.suppress(FileNotFoundError), open(os.path.join(self.prefix, name)) as file:
            return file.read()
        return ""

    def write_note(self, name: str, text: str) -> None:
        write_file(os.path.join(self.prefix, name), text)

    def _path_file(self, fallback: str) -> str:
        lines = [f"import site; site.addsitedir({folder!a})" for folder in self.sites[1:]]
        lines.append(f"import sys; {fallback!a} in sys.path or sys.path.append({fallback!a})")
        catalog = f"os.path.join(os.environ.get({OFFER_VARIABLE!a}, os.devnull), {CATALOG!a})"
        lines.append(f"import os; os.path.exists({catalog}) and __import__({_FINDER!a}).start_in_child()")
        return "\n".join(lines) + "\n"


def _draft(path: str) -> str:
    return f"{path}.{os.urandom(4).hex()}"


def write_file(path: str, text: str | bytes, mode: int = 0o644) -> None:
    """Replace the file at once, unless it already holds `text`."""
    content = os.fsencode(text)
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == content:
            return
    draft = _draft(path)
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as output:
        output.write(content)
    os.replace(draft, path)


def _link(target: str, path: str) -> None:
    try:
        os.symlink(target, path)
    except FileExistsError:
        if os.path.islink(path) and os.readlink(path) != target:
            os.symlink(target, draft := _draft(path))
            os.replace(draft, path)
