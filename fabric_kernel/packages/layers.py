"""Where the package layers of one workspace and target are kept."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
from pathlib import Path

from fabric_kernel.config.home import home_folder, origin_of, write_atomically
from fabric_kernel.config.target import Target
from fabric_kernel.packages.host_python import choose_interpreter, home_sites

ON_HOST_PYTHON = ("subprocess", "bubblewrap")
_SITES = "*/Lib/site-packages" if os.name == "nt" else "*/lib/*/site-packages"


class Layers:
    def __init__(self, target: Target, workspace_root: Path) -> None:
        """`target` names the provider itself, as `bubblewrap`, and not `local`."""
        self._target, self.workspace = target, workspace_root
        self._interpreter: tuple[str, list[Path]] | None = None
        identity = ascii([str(workspace_root), target.provider, target.image]).encode()
        self.name = f"{target.provider}-{hashlib.sha256(identity).hexdigest()[:16]}"
        """Differs between providers, so `subprocess` never sees what an isolated sandbox wrote."""

    @property
    def base(self) -> Path:
        """Shared by all local sandboxes. Mount it read-only."""
        return home_folder("packages", "base")

    @property
    def writable(self) -> Path:
        """The host must never run, import or follow anything in it."""
        folder = home_folder("packages", "layers", self.name)
        with contextlib.suppress(OSError):  # For `gc`. Beside the layer, where no sandbox can write.
            note = json.dumps({"format": 1, "origin": origin_of(self.workspace)})
            write_atomically(folder.with_name(f"{self.name}.json"), note.encode())
        return folder

    @property
    def on_host_python(self) -> bool:
        """Whether cells run on an interpreter of this computer."""
        return self._target.provider in ON_HOST_PYTHON

    async def home_sites(self) -> list[str]:
        """The folders of this computer that cells import from and that the host may copy, uppermost first."""
        if not self.on_host_python:
            return []
        isolated = self._target.provider != "subprocess"
        python = (await self.host_interpreter())[0]
        own = [] if isolated else sorted(map(str, self.writable.glob(_SITES)))
        return own + await asyncio.to_thread(home_sites, python, self.workspace, isolated)

    async def host_interpreter(self) -> tuple[str, list[Path]]:
        """The interpreter for cells, and what a sandbox must see of this computer for it to work."""
        if self._interpreter is None:
            isolated = self._target.provider != "subprocess"
            self._interpreter = await choose_interpreter(self._target.python, self.workspace, isolated)
        return self._interpreter
