"""Facts about an interpreter. Other interpreters run this file as a script, so it imports nothing of ours."""

from __future__ import annotations

import contextlib
import json
import os
import site
import sys
from typing import Any

OLDEST_IPYKERNEL = (6, 29)


def describe() -> dict[str, Any]:
    """Takes about a millisecond: it is on the way to every first cell."""
    sites = site_folders()
    names = [name.lower() for folder in sites for name in list_folder(folder)]
    has: list[str] = [name for name in ("xxhash", "pip") if name in names]
    if _ipykernel_version(names) >= OLDEST_IPYKERNEL:
        has.append("ipykernel")
    machine, release = _machine_and_release()
    return {
        "version": "{}.{}.{}".format(*sys.version_info),
        "implementation": sys.implementation.name,
        "threads": "t" if "t" in getattr(sys, "abiflags", "") else "",
        "system": sys.platform,
        "machine": machine,
        "libc": _libc(release),
        "executable": sys.executable,
        "real_executable": _real_executable(),
        "prefixes": [sys.prefix, sys.base_prefix, sys.base_exec_prefix],
        "sites": sites,
        "sources": _editable_sources(sites),
        "has": has,
        "pip_wheel": "" if "pip" in has else bundled_pip(),
    }


def satisfies(version: str, wanted: str) -> bool:
    """Whether `version`, such as 3.12.1, is what `--python 3.12` asks for."""
    return f"{version}.".startswith(f"{wanted}.")


def site_folders() -> list[str]:
    """With the user's own folder wherever a plain start would use it, even under `-I`."""
    folders = site.getsitepackages()
    if sys.base_prefix in site.PREFIXES and not os.environ.get("PYTHONNOUSERSITE"):
        folders.insert(0 if sys.prefix == sys.base_prefix else 1, site.getusersitepackages())
    folders = [folder for folder in dict.fromkeys(folders) if os.path.isdir(folder)]
    for folder in sys.path:
        if folder.endswith("-packages") and folder not in folders and _is_chained(folder, folders):
            folders.append(folder)
    return folders


def _is_chained(folder: str, sites: list[str]) -> bool:
    """Whether a `.pth` file lays this environment over another, as `uv run --with` does."""
    for file in _path_files(sites):
        with contextlib.suppress(OSError), open(file, encoding="utf-8", errors="surrogateescape") as opened:
            if folder in (text := opened.read()) or ascii(folder) in text or folder in path_lines(file):
                return True
    return False


def _path_files(sites: list[str]) -> list[str]:
    return [
        os.path.join(folder, name) for folder in sites for name in list_folder(folder) if name[-4:] == ".pth"
    ]


def list_folder(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def bundled_pip() -> str:
    """The wheel that `ensurepip` would install, or ""."""
    bundled = os.path.join(os.path.dirname(os.__file__), "ensurepip", "_bundled")
    for folder in (bundled, "/usr/share/python-wheels"):
        for name in sorted(list_folder(folder), reverse=True):
            if name.startswith("pip-") and name.endswith(".whl"):
                return os.path.join(folder, name)
    return ""


def path_lines(file: str) -> list[str]:
    """The folders that a `.pth` file adds."""
    with contextlib.suppress(OSError), open(file, encoding="utf-8", errors="surrogateescape") as lines:
        named = [line.rstrip() for line in lines if line.strip() and not line.startswith(("#", "import "))]
        return [os.path.normpath(os.path.join(os.path.dirname(file), name)) for name in named]
    return []


def _editable_sources(sites: list[str]) -> dict[str, list[str]]:
    """`folders` hold modules, and `modules` are single packages that an import hook points to."""
    modules: list[str] = []
    for finder in sys.meta_path:
        # The hooks of setuptools, and of the `editables` library that hatch and pdm use.
        mapping = getattr(sys.modules.get(finder.__module__), "MAPPING", getattr(finder, "_redirections", {}))
        if isinstance(mapping, dict):
            modules += (str(path).removesuffix(f"{os.sep}__init__.py") for path in mapping.values())
    folders = [folder for file in _path_files(sites) for folder in path_lines(file) if folder not in sites]
    return {"folders": folders, "modules": modules}


def _ipykernel_version(names: list[str]) -> tuple[int, ...]:
    for name in names:
        if name.startswith("ipykernel-") and name.endswith("-info"):
            return tuple(int(part) for part in name.split("-")[1].split(".")[:2] if part.isdigit())
    return ()


def _machine_and_release() -> tuple[str, str]:
    if sys.platform == "win32":  # That of this interpreter, which may be emulated.
        return "ARM64" if "(ARM64)" in sys.version else "AMD64" if sys.maxsize > 1 << 32 else "x86", ""
    system = os.uname()
    return system.machine, system.release


def _libc(release: str) -> str:
    if sys.platform == "darwin":
        return f"darwin{release.partition('.')[0]}"
    with contextlib.suppress(ValueError, OSError, AttributeError):
        if version := os.confstr("CS_GNU_LIBC_VERSION"):
            return "glibc" + ".".join(version.split()[-1].split(".")[:2])
    return "musl" if sys.platform == "linux" else "other"


def _real_executable() -> str:
    """The program behind any virtual environment, whether that holds a link to it or a copy."""
    real = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    if sys.prefix != sys.base_prefix and real.startswith(os.path.realpath(sys.prefix) + os.sep):
        return os.path.join(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    return real


if __name__ == "__main__":
    print(
        "\n" + json.dumps(describe() if sys.version_info >= (3, 10) else {"version": sys.version.split()[0]})
    )
