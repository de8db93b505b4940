"""MLflow stores an experiment's folder as an absolute path, which elsewhere must still mean the project."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

FOLDER = "mlruns"


def in_workspace(stored: str, workspace: str) -> str:
    """Where a folder of artifacts is now, if the project that held it is not on this machine."""
    parts = Path(stored).parts
    if not Path(stored).is_absolute() or FOLDER not in parts:
        return stored
    end = parts.index(FOLDER)
    if Path(*parts[:end]).exists():
        return stored
    folders = (Path(workspace, *parts[start : end + 1]) for start in range(1, end + 1))
    return str(next(filter(Path.is_dir, folders), Path.cwd() / FOLDER).joinpath(*parts[end + 1 :]))


def follow_the_workspace(workspace: str) -> None:
    """Does nothing until MLflow is imported, or a second time."""
    kind = getattr(
        sys.modules.get("mlflow.store.artifact.local_artifact_repo"), "LocalArtifactRepository", None
    )
    if kind is None or hasattr(kind.__init__, "__wrapped__"):
        return
    initialize = kind.__init__

    @functools.wraps(initialize)
    def initialize_here(repository: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(repository, *arguments, **keywords)
        repository._artifact_dir = in_workspace(repository._artifact_dir, workspace)

    kind.__init__ = initialize_here
