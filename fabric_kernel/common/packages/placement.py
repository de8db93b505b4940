"""Moves fetched distributions into a layer, as pip would have left them."""

from __future__ import annotations

import contextlib
import csv
import errno
import filecmp
import glob
import json
import os
import re
import shutil
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator

from fabric_kernel.common.packages.archive import info_folder, record
from fabric_kernel.common.packages.distribution import OUTSIDE, Distribution, File
from fabric_kernel.common.packages.inventory import distributions_in

# The layer is first on PATH. Its own path may hold a space, which a `#!` line can't.
_SHEBANG = "#!/usr/bin/env python\n"
_SCRATCH = ".staging-"
_ABANDONED_AFTER = 24 * 3600


def new_scratch(folder: str) -> str:
    """A folder to gather distributions in. Those that a killed process left there are removed."""
    os.makedirs(folder, exist_ok=True)
    for old in glob.glob(os.path.join(glob.escape(folder), f"{_SCRATCH}*")):
        with contextlib.suppress(OSError):
            if time.time() - os.lstat(old).st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(old)
    return tempfile.mkdtemp(prefix=_SCRATCH, dir=folder)


def place_in_layer(distributions: Iterable[Distribution], site: str, requested: Collection[str]) -> None:
    """Replaces what the layer has of the same names. Sandboxes that share the layer take turns."""
    with _turn(site):
        present = list(distributions_in(site))
        for distribution in distributions:
            olds = [old for old in present if old.name == distribution.name and old.site == site]
            files, is_requested = distribution.files(), distribution.name in requested
            if [old.version for old in olds] == [distribution.version] and _are_in_place(files, site):
                # Another sandbox came first, and may be importing it.
                if is_requested:
                    open(os.path.join(olds[0].info, "REQUESTED"), "w").close()
                continue
            for old in olds:
                _remove(old)
            _place(files, site, _scripts(distribution.scripts), is_requested, os.replace)


def remove_from_layer(distributions: Iterable[Distribution], site: str) -> None:
    with _turn(site):
        for distribution in distributions:
            _remove(distribution)


def link_in_layer(project: str, site: str, name: str, version: str, scripts: dict[str, str]) -> None:
    """Write what `pip install -e` would for a pure project, whose code is in its `src` or at its top."""
    stem, sources = name.replace("-", "_"), os.path.join(project, "src")
    info = f"{stem}-{version}.dist-info"
    origin = {"url": f"file://{urllib.parse.quote(project)}", "dir_info": {"editable": True}}
    commands = "".join(f"{command} = {call}\n" for command, call in scripts.items())
    made = _scripts(scripts) | {
        f"_{stem}.pth": f"{sources if os.path.isdir(sources) else project}\n",
        f"{info}/direct_url.json": json.dumps(origin),
        f"{info}/entry_points.txt": f"[console_scripts]\n{commands}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
    }
    remove_from_layer([old for old in distributions_in(site) if old.name == name and old.site == site], site)
    with _turn(site):
        _place([], site, made, requested=True, transfer=os.replace)


def place_in_base(distributions: Iterable[Distribution], draft: str, *, copy: bool = False) -> None:
    """A base holds only modules. With `copy`, the distributions stay whole where they are."""
    os.makedirs(draft, exist_ok=True)
    for distribution in distributions:
        files = [file for file in distribution.files() if not file.name.startswith(OUTSIDE)]
        _place(files, draft, {}, requested=False, transfer=shutil.copy if copy else os.replace)


def publish_base(draft: str, base: str) -> None:
    """A base appears whole or not at all. Of two that are built at once, the first is kept."""
    try:
        os.rename(draft, base)
    except OSError:
        if not os.path.isdir(base):
            raise


def _place(
    files: list[File],
    site: str,
    made: dict[str, str],
    requested: bool,
    transfer: Callable[[str, str], object],
) -> None:
    if not (info := info_folder([*files, *(File(name, "") for name in made)])):
        return  # It has no record of its files.
    made = made | {f"{info}/INSTALLER": "fabric\n"} | ({f"{info}/REQUESTED": ""} if requested else {})
    made[f"{info}/RECORD"] = record([*files, *(File(name, "") for name in (*made, f"{info}/RECORD"))])
    draft = f"{info}.part"

    def destination(name: str) -> str:
        return _destination(site, draft + name[len(info) :] if name.startswith(f"{info}/") else name)

    for name, text in made.items():
        with open(path := destination(name), "w", encoding="utf-8") as output:
            output.write(text)
        if name.startswith(OUTSIDE):
            os.chmod(path, 0o755)
    for file in sorted(files, key=_importable_last):
        # Two distributions may list one file, such as a namespace's `__init__.py`.
        with contextlib.suppress(FileNotFoundError):
            if file.name.startswith(f"{OUTSIDE}bin/"):
                _repoint(file.path)
            transfer(file.path, destination(file.name))
    # Only now does it count as installed.
    shutil.rmtree(os.path.join(site, info), ignore_errors=True)
    os.rename(os.path.join(site, draft), os.path.join(site, info))


def _importable_last(file: File) -> tuple[bool, int]:
    """Another process may import at any moment. It must find a package whole, or not find it."""
    folder, _, name = file.name.rpartition("/")
    return not folder or name.startswith("__init__."), -file.name.count("/")


def _are_in_place(files: list[File], site: str) -> bool:
    """Commands and metadata are left out, since placing rewrites them."""
    skipped = (f"{OUTSIDE}bin/", f"{info_folder(files)}/")
    try:
        return all(
            filecmp.cmp(file.path, os.path.join(site, _native(file.name)), shallow=False)
            for file in files
            if not file.name.startswith(skipped)
        )
    except OSError:
        return False


def _native(name: str) -> str:
    """On Windows an environment's packages lie one folder higher, and its commands are in `Scripts`."""
    if sys.platform != "win32":
        return name
    return name.replace(f"{OUTSIDE}bin/", f"{OUTSIDE}Scripts/", 1).replace(OUTSIDE, "../../", 1)


def _scripts(calls: dict[str, str]) -> dict[str, str]:
    if sys.platform != "win32":
        return {f"{OUTSIDE}bin/{name}": _script(call) for name, call in calls.items()}
    made = {}
    for name, call in calls.items():
        made[f"{OUTSIDE}bin/{name}-script.py"] = _script(call)
        made[f"{OUTSIDE}bin/{name}.cmd"] = f'@"%~dp0python.exe" "%~dp0{name}-script.py" %*\n'
    return made


def _destination(site: str, name: str) -> str:
    path = os.path.normpath(os.path.join(site, _native(name)))
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if os.path.islink(path):
        os.unlink(path)
    return path


def _script(call: str) -> str:
    module, _, function = call.partition(":")
    return (
        f"{_SHEBANG}import sys\nfrom {module} import {function.partition('.')[0]}\n"
        f"if __name__ == '__main__':\n    sys.exit({function}())\n"
    )


def _repoint(script: str) -> None:
    with open(script, "rb") as file:
        if not re.match(rb"#!.*python", file.readline(1000)):
            return
        rest = file.read()
    os.unlink(script)  # It may be a hard link into uv's cache.
    with open(os.open(script, os.O_WRONLY | os.O_CREAT, 0o755), "wb") as file:
        file.write(_SHEBANG.encode() + rest)


def _remove(distribution: Distribution) -> None:
    site = distribution.site
    prefix = os.path.normpath(os.path.join(site, _native(OUTSIDE)))
    rows = filter(None, csv.reader(distribution.read("RECORD").splitlines()))
    paths = [os.path.normpath(os.path.join(site, _native(row[0]))) for row in rows]
    shutil.rmtree(distribution.info, ignore_errors=True)
    for path in paths:
        folder, name = os.path.split(path)
        cached = glob.escape(os.path.join(folder, "__pycache__", name.removesuffix(".py"))) + ".*.pyc"
        for file in (path, *glob.glob(cached)) if path.startswith(prefix + os.sep) else ():
            with contextlib.suppress(OSError):
                os.unlink(file)
    # An empty folder would still import, as a namespace package.
    folders = {os.path.dirname(path) for path in paths if os.path.dirname(path).startswith(site + os.sep)}
    for folder in sorted(folders | {os.path.join(folder, "__pycache__") for folder in folders}, reverse=True):
        with contextlib.suppress(OSError):
            os.removedirs(folder)  # Stops at `site`, which holds the layer's own `.pth` file.


@contextlib.contextmanager
def _turn(site: str) -> Iterator[None]:
    # The file that uv locks, so `%uv pip install` takes its turn too.
    with open(os.path.normpath(os.path.join(site, _native(OUTSIDE), ".lock")), "a") as lock:
        if sys.platform == "win32":
            import msvcrt

            while True:
                try:
                    msvcrt.locking(lock.fileno(), msvcrt.LK_LOCK, 1)
                    break
                except OSError as error:
                    if error.errno != errno.EDEADLOCK:  # Its word for having waited ten seconds.
                        raise
            yield
            return
        import fcntl

        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):  # As on some clusters.
                raise
        yield
