"""`subprocess`: a process on this computer, with no isolation."""

from __future__ import annotations

import os

from fabric_kernel.providers.contract import Request
from fabric_kernel.providers.kept import KeptProvider, harmless_environment

_OF_THE_USER = (
    *("HOME", "USER", "LOGNAME", "SHELL", "TMPDIR", "DISPLAY", "WAYLAND_DISPLAY", "XAUTHORITY"),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "IPYTHONDIR", "FABRIC_HOME"),
    *("PYTHONPATH", "CONDA_PREFIX", "JAVA_HOME", "CUDA_HOME", "CUDA_VISIBLE_DEVICES"),
)


class SubprocessProvider(KeptProvider):
    name = "subprocess"
    summary = "a process on this computer, not isolated"
    isolated = False

    def launcher(self, request: Request) -> tuple[list[str], dict[str, str]]:
        return [], harmless_environment() | {
            name: os.environ[name] for name in _OF_THE_USER if name in os.environ
        }
