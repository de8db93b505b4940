"""Inside the kernel: sees newly installed packages, and asks for one when a cell first needs it."""

from __future__ import annotations

import importlib
import json
import site
import socket
import sys
import sysconfig
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Any

from fabric_kernel.agent.packages.requests import socket_path
from fabric_kernel.common.requests import packages as packages_requests

if TYPE_CHECKING:
    from collections.abc import Sequence

    from fabric_kernel.common.shell.context import Context

_RUNS_THE_KERNEL = {"IPython", "ipykernel", "comm", "jupyter_client", "jupyter_core", "tornado", "traitlets"}


@packages_requests.refresh.handler
def refresh(context: Context, change: dict[str, Any]) -> list[str]:
    return _adopt(change)


def _adopt(change: dict[str, Any]) -> list[str]:
    stale = []
    for name, modules in change["modules"].items():
        prefixes = tuple(f"{module}." for module in modules)
        loaded = [module for module in list(sys.modules) if f"{module}.".startswith(prefixes)]
        if loaded and (name in change["native"] or _RUNS_THE_KERNEL.intersection(modules)):
            stale.append(name)  # Compiled code can't be unloaded.
        else:
            for module in loaded:
                sys.modules.pop(module, None)
    for name in change["path_files"]:
        site.addpackage(sysconfig.get_path("purelib"), name, set())
    importlib.invalidate_caches()
    return stale


@packages_requests.offer.handler
def offer(context: Context, modules: dict[str, list[str]]) -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, OfferFinder)]
    sys.meta_path.append(OfferFinder(modules, socket_path(context.layout)))


class OfferFinder:
    """Stands last, so it hears only of modules that nothing else could find."""

    def __init__(self, modules: dict[str, list[str]], address: str) -> None:
        self._modules, self._address = modules, address
        self._tops = {module.partition(".")[0] for module in modules}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._tops or not self._providers(name):
            return None
        from fabric_kernel.agent.packages.need import importer_of, is_needed

        importer, whole_name = importer_of(sys._getframe(1), name)
        if importer is None or not is_needed(importer):
            return None
        # `import google.cloud.storage` looks for `google` first, which many distributions share.
        while not (names := self._providers(whole_name)):
            whole_name = whole_name.rpartition(".")[0] or name
        if not (change := self._ask(names)):
            return None
        _adopt(change)
        return PathFinder.find_spec(name, path)

    def _providers(self, name: str) -> list[str]:
        under = (names for module, names in self._modules.items() if f"{module}.".startswith(f"{name}."))
        return sorted({provider for names in under for provider in names})

    def _ask(self, names: list[str]) -> dict[str, Any] | None:
        with socket.socket(socket.AF_UNIX) as agent:
            try:
                agent.settimeout(None)
                agent.connect(self._address)
                agent.sendall(json.dumps(names).encode() + b"\n")
                return json.loads(b"".join(iter(lambda: agent.recv(1 << 16), b"")))
            except (OSError, ValueError):
                return None
