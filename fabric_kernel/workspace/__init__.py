"""Which files belong to a notebook, and how they stay level with each sandbox's copy."""

from fabric_kernel.workspace.copy import Copy, open_copy
from fabric_kernel.workspace.reports import CapturedFiles, RestoredFiles, SyncReport, TransferReport
from fabric_kernel.workspace.workspace import Workspace

__all__ = ["CapturedFiles", "Copy", "RestoredFiles", "SyncReport", "TransferReport", "Workspace", "open_copy"]
