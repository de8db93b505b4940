"""The kernelspecs of `kernelspecs/`, with this interpreter's absolute path."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

PROVIDERS = {"e2b": "E2B", "daytona": "Daytona", "exe": "exe.dev"}
"""Those that have a kernelspec of their own, and what it calls them."""


def name_for(provider: str | None) -> str:
    return f"fabric-{provider}" if provider else "fabric"


def spec_for(provider: str | None, python: str) -> dict[str, Any]:
    return {
        "argv": [python, "-P", "-m", "fabric_kernel.kernel", "-f", "{connection_file}"],
        "display_name": f"Fabric ({PROVIDERS[provider]})" if provider else "Fabric",
        "language": "python",
        "interrupt_mode": "message",
        "metadata": {"debugger": True, "supported_encryption": "curve"},
        **({"env": {"FABRIC_PROVIDER": provider}} if provider else {}),
    }


def install(provider: str | None, prefix: str | None) -> str:
    """For this user unless there is a `prefix`. Returns the folder."""
    from jupyter_client.kernelspec import KernelSpecManager

    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "spec")  # The temporary folder's own mode would keep other users out.
        source.mkdir()
        (source / "kernel.json").write_text(json.dumps(spec_for(provider, sys.executable), indent=2) + "\n")
        manager = KernelSpecManager()
        manager.log.disabled = True
        return manager.install_kernel_spec(str(source), name_for(provider), user=not prefix, prefix=prefix)


def problem() -> str | None:
    """Why Jupyter could not start the `fabric` kernel."""
    from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

    try:
        python = Path(KernelSpecManager().get_kernel_spec("fabric").argv[0])
    except (NoSuchKernel, ValueError, IndexError):
        return "Jupyter finds no Fabric kernel. Run `fabric setup`."
    if python.is_absolute() and not python.exists():
        return f"The Fabric kernel starts {python}, which is gone. Run `fabric setup`."
    return None
