"""The interpreter of a sandbox that uses this computer's Python, and the paths that it needs."""

from __future__ import annotations

import asyncio
import functools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.packages import interpreter
from fabric_kernel.config.folders import is_home_or_above
from fabric_kernel.config.home import fabric_home
from fabric_kernel.errors import NotFoundError
from fabric_kernel.link.failures import translate

_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", ".git", ".env")
_MAX_LINKS = 16


@functools.cache
def uv_program() -> str | None:
    beside = os.path.join(os.path.dirname(sys.executable), "uv")
    if os.path.isfile(beside):
        return beside
    try:
        from uv import find_uv_bin

        return find_uv_bin()
    except (ImportError, FileNotFoundError):
        return shutil.which("uv")


async def choose_interpreter(wanted: str | None, workspace: Path, isolated: bool) -> tuple[str, list[Path]]:
    facts = interpreter.describe()
    if not wanted or interpreter.satisfies(facts["version"], wanted):
        python, needs = sys.executable, list(_needs(facts))
    else:
        python, needs = await asyncio.to_thread(_other, wanted, workspace, isolated)
    needs += map(Path, filter(None, [uv_program(), *_wheel_folders()]))
    return python, _safe_to_show(needs, workspace)


def home_sites(python: str, workspace: Path, isolated: bool) -> list[str]:
    """That interpreter's folders of packages, unless an isolated sandbox could have written them."""
    from fabric_kernel.common.packages.pythons import probe

    if python == sys.executable:
        return interpreter.site_folders()
    if isolated and _is_in(Path(python), workspace):
        return []
    return (probe(python, os.environ) or {}).get("sites", [])


def _other(wanted: str, workspace: Path, isolated: bool) -> tuple[str, list[Path]]:
    from fabric_kernel.common.packages.pythons import find_python

    def sandbox_could_write(path: str) -> bool:
        return isolated and _is_in(Path(path), workspace) and not Path(path).is_relative_to(sys.prefix)

    if "/" in wanted:
        wanted = os.path.abspath(workspace / os.path.expanduser(wanted))
        if sandbox_could_write(wanted):
            return _in_workspace(Path(wanted))
    path = os.pathsep.join(folder for folder in os.get_exec_path() if not sandbox_could_write(folder))
    try:
        facts = find_python(wanted, os.environ | {"PATH": path}, uv_program(), str(fabric_home() / "pythons"))
    except AgentError as error:
        raise translate(error) from None
    return facts["executable"], list(_needs(facts))


def _in_workspace(python: Path) -> tuple[str, list[Path]]:
    """A sandbox may have written this environment, so the host neither runs it nor obeys its files."""
    python = python / "bin" / "python" if python.is_dir() else python
    if not python.exists():
        raise NotFoundError(f"There is no Python at {python}. Give --python a path or a version.")
    installations = [prefix for prefix in _prefixes_behind(python) if any(prefix.glob("lib*/python3*/os.py"))]
    return str(python), [python.parent.parent, *installations]


def _needs(facts: dict[str, Any]) -> Iterator[Path]:
    yield from map(Path, (*facts["prefixes"], *facts["sites"]))
    yield from _links(Path(facts["executable"]))
    yield Path(facts["real_executable"]).parent.parent
    for module in facts["sources"]["modules"]:
        yield from (Path(module), Path(f"{module}.py"))
    for folder in map(Path, facts["sources"]["folders"]):
        if any(os.path.lexists(folder / mark) for mark in _PROJECT_MARKS):
            # The rest of a project is not code to import: it has keys, data and history.
            yield from filter(_is_module, map(folder.joinpath, interpreter.list_folder(str(folder))))
        else:
            yield folder


def _is_module(path: Path) -> bool:
    importable = path.suffix in (".py", ".so", ".egg-info") or os.path.exists(path / "__init__.py")
    return importable and not path.is_symlink()


def _links(path: Path) -> Iterator[Path]:
    for _ in range(_MAX_LINKS):
        yield path
        if not path.is_symlink():
            return
        path = Path(os.path.normpath(path.parent / path.readlink()))


def _prefixes_behind(python: Path) -> list[Path]:
    return [hop.parent.parent for hop in (*_links(python), python.resolve())]


def _wheel_folders() -> list[str]:
    named = f"{os.environ.get('PIP_FIND_LINKS', '')} {os.environ.get('UV_FIND_LINKS', '')}"
    return [folder for folder in named.replace(",", " ").split() if os.path.isabs(folder)]


def _is_in(path: Path, folder: Path) -> bool:
    return any(hop.is_relative_to(folder) for hop in (path, path.parent.resolve(), path.resolve()))


def _safe_to_show(paths: list[Path], workspace: Path) -> list[Path]:
    """Outermost paths only, none that holds the home, and no link that a sandbox could have planted."""
    shown: list[Path] = []
    for path in sorted(set(paths)):
        if any(path.is_relative_to(outer) for outer in (Path("/usr"), Path("/bin"), *shown)):
            continue
        real = Path(os.path.realpath(path))
        planted = is_planted_link(path, workspace) and str(path) != sys.prefix
        if real.exists() and not is_home_or_above(real) and not planted:
            shown.append(path)
    return shown


def is_planted_link(path: Path, workspace: Path) -> bool:
    """Whether a path in the workspace leads out of it, through a link that a sandbox may have made."""
    return path.is_relative_to(workspace) and not Path(os.path.realpath(path)).is_relative_to(workspace)
