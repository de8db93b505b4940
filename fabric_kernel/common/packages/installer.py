"""Runs uv or pip to fetch distributions into a folder of their own, or pip to install into a layer."""

from __future__ import annotations

import asyncio
import contextlib
import glob
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from fabric_kernel.common.packages import pip_settings
from fabric_kernel.common.packages.distribution import Distribution
from fabric_kernel.common.packages.inventory import distributions_in

_WHEELS_ONLY = ("--only-binary", ":all:")
_SITES = ("lib*/*/*-packages", "local/lib*/*/*-packages", "Lib/site-packages")
# A machine without a network should say so in seconds.
_IMPATIENT = {"PIP_RETRIES": "1", "PIP_TIMEOUT": "10", "UV_HTTP_RETRIES": "1"}
_PLAIN = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_NO_INPUT": "1", "NO_COLOR": "1"}


class InstallError(Exception):
    """Holds what the installer said, without the logins in its URLs."""


def fetched_into(prefix: str) -> list[Distribution]:
    """A wheel can list any path as its own, so files outside `prefix` are left out."""
    found = (path for pattern in _SITES for path in glob.glob(os.path.join(glob.escape(prefix), pattern)))
    sites = dict.fromkeys(map(os.path.realpath, found))
    return [distribution for site in sites for distribution in distributions_in(site, root=prefix)]


class Installer:
    def __init__(
        self,
        python: str,
        env: Mapping[str, str],
        uv: str | None,
        pip: Sequence[str] = (),
        flags: Sequence[str] = (),
        prefix: str = sys.prefix,
    ) -> None:
        """Uses `uv` with `flags` if there is one, else `python` with the arguments in `pip`.

        `prefix` is the environment whose `pip.conf` counts.
        """
        self._uv = bool(uv)
        self._env = {**_IMPATIENT, **(pip_settings.for_uv(env, prefix) if uv else {}), **env, **_PLAIN}
        self._has_no_source = not uv and pip_settings.has_no_source(env, prefix)
        if uv:
            self._command, self._flags = [uv, "pip"], ["--quiet", "--python", python, *flags]
            if pip_settings.is_on(self._env.get("UV_NO_INDEX")):
                self._flags.append("--no-index")
        else:
            self._command, self._flags = [python, *pip], ["--disable-pip-version-check"]

    async def fetch(
        self, requirements: Sequence[str], prefix: str, *, dependencies: bool = False, build: bool = False
    ) -> list[Distribution]:
        """Only wheels, whose code does not run, unless `build` is set."""
        if self._has_no_source:
            raise InstallError("no package index is set")  # pip would take a second to say so.
        flags = [*([] if dependencies else ["--no-deps"]), *([] if build else _WHEELS_ONLY)]
        if not self._uv:
            flags += ["--quiet", "--ignore-installed", "--no-compile", "--no-warn-script-location"]
        await self._run("install", "--prefix", prefix, *flags, *requirements)
        return fetched_into(prefix)

    async def install(self, arguments: Sequence[str], folder: str) -> None:
        """Install into the environment itself. Only for a sandbox: this runs the packages' build code."""
        await self._run("install", "--quiet", *arguments, folder=folder)

    async def versions(self, name: str, near: str) -> list[str]:
        """Versions with a wheel for this platform: at least the nearest on each side of `near`."""
        public = near.partition("+")[0]
        if self._uv:
            sides = [
                self._resolve(f"{name}<={public}", "highest"),
                self._resolve(f"{name}>{public}", "lowest"),
            ]
            return [version for side in await asyncio.gather(*sides) for version in side]
        with contextlib.suppress(InstallError):
            said = await self._run("index", "versions", *_WHEELS_ONLY, name)
            return "".join(re.findall(r"Available versions: (.*)", said)).replace(",", " ").split()
        return []

    async def _resolve(self, requirement: str, resolution: str) -> list[str]:
        with contextlib.suppress(InstallError):
            flags = ["--no-deps", "--no-header", "--resolution", resolution, *_WHEELS_ONLY]
            return re.findall(
                r"^[\w.-]+==(\S+)", await self._run("compile", *flags, "-", text=requirement), re.M
            )
        return []

    async def _run(self, *arguments: str, text: str = "", folder: str = os.sep) -> str:
        flags = [flag for flag in self._flags if (arguments[0], flag) != ("compile", "--quiet")]
        try:
            # By default not in a workspace, where uv and Python would obey files that a sandbox wrote.
            child = subprocess.Popen(
                [*self._command, *arguments, *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self._env,
                cwd=os.path.abspath(folder),
            )
        except OSError as error:
            raise InstallError(f"{self._command[0]} can't run: {error.strerror}") from error
        try:
            said = (await asyncio.to_thread(child.communicate, text.encode()))[0].decode(errors="replace")
        finally:
            child.kill()
        if child.returncode:
            raise InstallError(re.sub(r"://[^/\s]*@", "://", said)[-4000:])
        return said
