"""The content-addressed store of snapshots, and the moving of state between it and sandboxes."""

from fabric_kernel.snapshots.carrier import StateCarrier
from fabric_kernel.snapshots.differences import diff
from fabric_kernel.snapshots.exchange import FORMATS, export_snapshot, import_snapshot
from fabric_kernel.snapshots.manifest import FileEntry, Manifest, Summary
from fabric_kernel.snapshots.shapes import check_name
from fabric_kernel.snapshots.store import Store
from fabric_kernel.snapshots.writer import ChunkWriter

__all__ = [
    "FORMATS",
    "ChunkWriter",
    "FileEntry",
    "Manifest",
    "StateCarrier",
    "Store",
    "Summary",
    "check_name",
    "diff",
    "export_snapshot",
    "import_snapshot",
]
