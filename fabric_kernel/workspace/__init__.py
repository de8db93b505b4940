"""Which files belong to a notebook, and how they stay in sync with each sandbox's copy.

This is imported as a kernel starts, so what only a transfer or a snapshot needs is imported on use.
"""

import importlib
from typing import TYPE_CHECKING

from fabric_kernel.workspace.copies import open_copy
from fabric_kernel.workspace.copy import Copy
from fabric_kernel.workspace.workspace import Workspace

if TYPE_CHECKING:
    from fabric_kernel.workspace.reports import CapturedFiles, RestoredFiles, SyncReport, TransferReport

__all__ = ["CapturedFiles", "Copy", "RestoredFiles", "SyncReport", "TransferReport", "Workspace", "open_copy"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("fabric_kernel.workspace.reports"), name)
