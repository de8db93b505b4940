"""Private workspaces: folders under `FABRIC_HOME` that last as long as a sandbox's record names them."""

from __future__ import annotations

import os
from pathlib import Path

from fabric_kernel.config.home import fabric_home, home_folder

FOLDER = "scratch"


def new_scratch() -> Path:
    return home_folder(FOLDER, os.urandom(6).hex())


def is_scratch(workspace: str | Path) -> bool:
    return Path(workspace).parent == fabric_home() / FOLDER
