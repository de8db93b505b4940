"""Run notebook cells in a sandbox, and move them between machines with their state.

This file also travels to every sandbox with the agent, so it imports nothing until asked.
Nor `typing`: under `python -m`, a file of that name in the current folder would be run in its place.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from fabric_kernel.api import AsyncSandbox, Sandbox
    from fabric_kernel.common.state import register_reducer
    from fabric_kernel.errors import FabricError

__version__ = "0.2.0"
__all__ = ["AsyncSandbox", "FabricError", "Sandbox", "load_ipython_extension", "register_reducer"]

_HOMES = {
    "AsyncSandbox": "api",
    "FabricError": "errors",
    "Sandbox": "api",
    "register_reducer": "common.state",
}


def __getattr__(name: str) -> "Any":
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in (f"{__name__}.errors", f"{__name__}.api"):
            raise
        raise ImportError(
            f"{name} is for the host, and this code runs in a sandbox. Use the %fabric commands here, "
            "or run it on an ordinary Python kernel."
        ) from None


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]


def load_ipython_extension(shell: "Any") -> None:
    """`%load_ext fabric_kernel`. On the Fabric kernel it does nothing, so one notebook runs on both."""
    if not getattr(shell, "is_fabric_sandbox", False):
        importlib.import_module(f"{__name__}.extension").load(shell)


def unload_ipython_extension(shell: "Any") -> None:
    if not getattr(shell, "is_fabric_sandbox", False):
        importlib.import_module(f"{__name__}.extension").unload(shell)
