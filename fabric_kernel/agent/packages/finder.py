"""Shows a Python process the packages that the host has on offer, and has each installed at its first use.

Every Python of a layer runs a copy of this file as it starts, so it imports little, and nothing of Fabric's.
As a script, it stands in for a command of a package that is not installed yet.
"""

from __future__ import annotations

import marshal
import os
import site
import sys
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python.
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.metadata import Distribution, DistributionFinder
    from typing import Any

    from fabric_kernel.common.requests.packages import Change

OFFER_VARIABLE = "FABRIC_OFFER"
"""Names the folder that holds the catalog, and the stand-ins for commands."""
CATALOG = "catalog"
_RUNS_THE_KERNEL = {"IPython", "ipykernel", "comm", "jupyter_client", "jupyter_core", "tornado", "traitlets"}
_read_path_files: set[str] = set()


def start_in_child() -> None:
    """Runs from the layer's `.pth` file. The kernel waits to be told, and pip must see only what is there."""
    program = sys.orig_argv[1:]
    if ("-m", "pip") in zip(program, program[1:], strict=False):  # noqa: RUF007
        del os.environ[OFFER_VARIABLE]
    elif not "".join(program[:1]).endswith(os.path.join("", "agent", "kernel", "launch.py")):
        note_path_files()
        start()


def start() -> None:
    """Stand just before the search of `sys.path`, where a data folder could pass for a package."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ != OfferFinder.__name__]
    try:
        finder = OfferFinder(os.path.join(os.environ[OFFER_VARIABLE], CATALOG))
    except FileNotFoundError:
        return  # The offer has just ended.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)


def note_path_files() -> list[str]:
    """The layer's `.pth` files that are new since the last call."""
    new = {name for name in os.listdir(_layer_site()) if name.endswith(".pth")} - _read_path_files
    _read_path_files.update(new)
    return sorted(new)


def adopt(change: Change | None) -> list[str]:
    """Make the next import find what was installed. Returns the names whose old version stays loaded."""
    stale = []
    for name, modules in change["modules"].items() if change else ():
        prefixes = tuple(f"{module}." for module in modules)
        loaded = [module for module in list(sys.modules) if f"{module}.".startswith(prefixes)]
        is_native = change is not None and name in change["native"]
        if loaded and (is_native or _RUNS_THE_KERNEL.intersection(modules) or _is_importing(loaded)):
            stale.append(name)
        else:
            for module in loaded:
                sys.modules.pop(module, None)
    _obey_new_path_files()
    invalidate_caches()
    return stale


class OfferFinder:
    def __init__(self, file: str) -> None:
        with open(file, "rb") as stored:
            catalog = marshal.loads(stored.read())
        self._file, self._address = file, catalog["address"]
        self._password: bytes = catalog.get("password", b"")
        self._modules: dict[str, list[str]] = catalog["modules"]
        self._namespaces: set[str] = catalog["namespaces"]
        self._metadata: dict[str, dict[str, str]] = catalog["metadata"]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._modules and name not in self._namespaces:
            return None
        _obey_new_path_files()  # Another process may have had it installed.
        found = self._find_installed(name, path)
        # Tab completion looks into the modules that a cell names, and must not wait for a download.
        is_completing = sys._getframe(1).f_globals.get("__name__", "").startswith("jedi.")
        if (found and found.loader) or is_completing or not os.path.exists(self._file):
            return found
        if name in self._modules:
            return _OfferedSpec(name, path, self)
        if found is None:
            # Many distributions share a namespace such as `google`, so importing it installs none.
            found = ModuleSpec(name, None, is_package=True)
            found.submodule_search_locations = [os.path.join(_layer_site(), *name.split("."))]
        return found

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        """For `importlib.metadata`. Versions, requirements and entry points need no installation."""
        if (context and context.path is not sys.path) or not os.path.exists(self._file):
            return
        names = (
            self._metadata.keys() & {_canonical(context.name)} if context and context.name else self._metadata
        )
        installed = _installed_names() if names else set()
        for name in names:
            if name not in installed:
                yield _offered_distribution(name, self._metadata[name], self, bool(context and context.name))

    def install_module(self, name: str, path: Sequence[str] | None) -> ModuleSpec:
        problem = self.install(self._modules[name])
        if found := self._find_installed(name, path):
            return found
        raise ModuleNotFoundError(f"No module named {name!r}" + (problem and f". {problem}"), name=name)

    def install(self, names: list[str]) -> str:
        """Wait for the host to install these distributions. Returns why it could not, or ""."""
        import json
        import socket

        with socket.socket(socket.AF_INET if self._password else socket.AF_UNIX) as agent:
            try:
                agent.settimeout(None)
                agent.connect(self._address)
                agent.sendall(self._password + json.dumps(names).encode() + b"\n")
                grant = json.loads(b"".join(iter(lambda: agent.recv(1 << 16), b"")))
            except (OSError, ValueError):
                return "The computer that has the package is not connected. Try again when it is."
        adopt(grant["change"])
        return grant["problem"]

    def _find_installed(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if self in sys.meta_path else [PathFinder]
        specs = (finder.find_spec(name, path) for finder in later if hasattr(finder, "find_spec"))
        return next(filter(None, specs), None)


class _OfferedSpec(ModuleSpec):
    """Tells `find_spec` that a module exists. Asked for more than its name, it becomes the installed one."""

    def __init__(self, name: str, path: Sequence[str] | None, finder: OfferFinder) -> None:
        self.name, self._path, self._finder = name, path, finder

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith(("__", "_ipython", "_repr")):
            raise AttributeError(attribute)
        installed = self._finder.install_module(self.name, self._path)
        self.__dict__, self.__class__ = installed.__dict__, ModuleSpec  # type: ignore[assignment]
        return getattr(installed, attribute)

    def __repr__(self) -> str:
        return f"ModuleSpec(name={self.name!r}, installed at its first use)"


def _offered_distribution(
    name: str, texts: dict[str, str], finder: OfferFinder, by_name: bool
) -> Distribution:
    from importlib.metadata import Distribution, distribution

    class Offered(Distribution):
        def read_text(self, filename: str) -> str | None:
            # Code that lists the files of every distribution must not install them all.
            if filename == "RECORD" and by_name and (installed := self._install()):
                return installed.read_text(filename)
            return texts.get(filename)

        def locate_file(self, path: Any) -> Any:
            from pathlib import Path

            installed = self._install() if by_name else None
            return installed.locate_file(path) if installed else Path(_layer_site(), path)

        def _install(self) -> Distribution | None:
            if not hasattr(self, "_installed"):
                finder.install([name])
                self._installed = distribution(name) if name in _installed_names() else None
            return self._installed

    return Offered()


def _installed_names() -> set[str]:
    names = set()
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")
        except OSError:
            continue
        infos = (entry.rpartition(".")[0] for entry in entries if entry.endswith((".dist-info", ".egg-info")))
        names |= {_canonical(info.partition("-")[0]) for info in infos}
    return names


def _canonical(name: str) -> str:
    return name.lower().replace("_", "-").replace(".", "-")


def _layer_site() -> str:
    return site.getsitepackages([sys.prefix])[sys.platform == "win32"]  # There the prefix comes first.


def _obey_new_path_files() -> None:
    for name in note_path_files():
        site.addpackage(_layer_site(), name, set())


def _is_importing(modules: list[str]) -> bool:
    specs = (getattr(sys.modules.get(module), "__spec__", None) for module in modules)
    return any(getattr(spec, "_initializing", False) for spec in specs)


def _run_command(folder: str, distribution: str, command: str, *arguments: str) -> None:
    program = os.path.join(sys.prefix, "bin", command)
    problem = "" if os.path.exists(program) else OfferFinder(f"{folder}/{CATALOG}").install([distribution])
    if not os.path.exists(program):
        print(f"{command}: command not found. {problem}", file=sys.stderr)
        sys.exit(127)
    os.execv(program, [program, *arguments])


if __name__ == "__main__":
    _run_command(*sys.argv[1:])
